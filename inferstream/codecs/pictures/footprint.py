"""The memory that each decoder will take, from a file's header."""

from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from inferstream.codecs.pictures.damage import colours_in_first_scan


def pixel_bytes(image: ImageFile) -> int:
    """What each pixel takes once Pillow has loaded it."""
    if image.format == "WEBP":  # Its decoder keeps two canvases.
        return 12
    return 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4


def passing_bytes(image: ImageFile, file: bytes) -> int:
    """What the decoder takes beside the pixels, while it runs."""
    pixels = image.width * image.height
    if isinstance(image, JpegImageFile):
        if "progressive" not in image.info and colours_in_first_scan(file) == image.layers:
            return 0
        # Until the last scan, it keeps two bytes for each sample of each colour.
        samples = [across * down for _, across, down, _ in image.layer]
        return 2 * pixels * sum(samples) // max(samples)
    if isinstance(image, TiffImageFile):
        turned_copy = pixels * pixel_bytes(image) if image.getexif().get(Tag.Orientation, 1) != 1 else 0
        return turned_copy + _strip_bytes(image)
    is_run_length = image.format == "BMP" and image.info["compression"] in (1, 2)
    return pixels * (4 if image.format == "WEBP" else 2 if is_run_length else 0)


def _strip_bytes(image: TiffImageFile) -> int:
    """libtiff unpacks a whole strip or tile at once, and a tile may be larger than its picture."""
    if not image.use_load_libtiff:
        return 0
    tags = image.tag_v2
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    rows = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip) or height, height)
    bits = int(tags.get(Tag.SamplesPerPixel, 1)) * int(max(tags.get(Tag.BitsPerSample, [1])))
    is_converted = tags.get(Tag.Compression) in (6, 7) or tags.get(Tag.PhotometricInterpretation) == 6  # JPEG, YCbCr
    return int(tags.get(Tag.TileWidth, width)) * int(rows) * (bits * (3 if is_converted else 1)) // 8
