"""From an ONNX file to an entry in a Triton model repository.

built = build(Path("resnet.onnx"), Path("models"), Recipe(max_batch=32, fp16=True))
"""

from inferstream.engines.building import Built, Target, build
from inferstream.engines.recipe import ImageInput, Profile, Recipe, Serving

__all__ = ["Built", "ImageInput", "Profile", "Recipe", "Serving", "Target", "build"]
