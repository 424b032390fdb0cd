"""From an ONNX file to a version of a model in a Triton repository."""

from inferstream.engines.builder_options import BuilderOptions
from inferstream.engines.building import Built, Target, build
from inferstream.engines.recipe import ImageInput, Profile, Recipe, Serving, load_recipe
from inferstream.engines.repository import verify
from inferstream.engines.watcher import Watcher

__all__ = [
    "BuilderOptions",
    "Built",
    "ImageInput",
    "Profile",
    "Recipe",
    "Serving",
    "Target",
    "Watcher",
    "build",
    "load_recipe",
    "verify",
]
