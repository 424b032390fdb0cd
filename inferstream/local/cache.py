"""Downloads, kept under the user's cache folder."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile

import platformdirs
from filelock import FileLock
from uv import find_uv_bin

from inferstream.local.process import Process


def cache_root() -> Path:
    return platformdirs.user_cache_path("inferstream", ensure_exists=True)


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder `name`, which `fill` fills once. Other processes wait for that, and an interrupted fill is redone."""
    folder = cache_root() / name
    complete = folder / ".complete"
    with FileLock(f"{folder}.lock"):
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def uv(*arguments: str | Path) -> str:
    """Run uv, away from any project in the working directory, and return its output."""
    with NamedTemporaryFile() as log:
        name = f"`uv {' '.join(map(str, arguments))}`"
        return Process(name, [find_uv_bin(), *arguments], Path(log.name), directory=cache_root()).finish(timeout=3600)
