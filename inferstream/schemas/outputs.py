"""The `output` of each task's replies."""

from msgspec import Struct

from inferstream.schemas.tensor import Tensor


class Category(Struct, gc=False):
    category: str
    score: float


class Classification(Struct, omit_defaults=True, gc=False):
    """The most probable class, and the `top_k` most probable in order. `truncated` says that a text was cut."""

    category: str
    score: float
    top: list[Category]
    truncated: bool = False


class Embedding(Struct, omit_defaults=True, gc=False):
    """An FP32 vector. `truncated` says that a text was cut."""

    embedding: Tensor
    truncated: bool = False


class ImageSize(Struct, gc=False):
    """The size of the upright original, in whose pixels all coordinates are."""

    width: int
    height: int


class BoundingBox(Struct, gc=False):
    left: float
    top: float
    width: float
    height: float


class DetectedObject(Struct, gc=False):
    category: str
    score: float
    bounding_box: BoundingBox


class Detections(Struct, gc=False):
    objects: list[DetectedObject]
    image: ImageSize


class Keypoint(Struct, gc=False):
    """`v` is the model's confidence that the point is visible."""

    x: float
    y: float
    v: float


class Pose(Struct, gc=False):
    keypoints: list[Keypoint]
    score: float
    bounding_box: BoundingBox


class Poses(Struct, gc=False):
    objects: list[Pose]
    image: ImageSize


class TextLine(Struct, gc=False):
    """`score` is -1 from a model that gives none."""

    text: str
    score: float
    bounding_box: BoundingBox


class TextLines(Struct, gc=False):
    objects: list[TextLine]
    image: ImageSize


class Instance(Struct, gc=False):
    """`rle` covers the box: run lengths joined by commas, column by column, background first."""

    rle: str
    category: str
    score: float
    bounding_box: BoundingBox


class Instances(Struct, gc=False):
    objects: list[Instance]
    image: ImageSize


class Stuff(Struct, gc=False):
    """`rle` covers the whole image: run lengths joined by commas, column by column, background first."""

    rle: str
    category: str


class Stuffs(Struct, gc=False):
    stuffs: list[Stuff]
    image: ImageSize


class GeneratedText(Struct, gc=False):
    """The whole text or, in a partial reply, its next piece."""

    text: str


class GeneratedImages(Struct, gc=False):
    """Image files."""

    images: list[bytes]
