"""Downloads, kept under the user's cache folder."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from filelock import FileLock
from uv import find_uv_bin

from inferstream.local.process import Process

_UV = find_uv_bin()  # here, because before Python 3.12 two threads cannot be the first to use sysconfig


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
    with TemporaryDirectory() as scratch:
        name = f"`uv {' '.join(map(str, arguments))}`"
        job = Process(name, [_UV, *arguments], Path(scratch, "uv.log"), directory=cache_root())
        return job.finish(timeout=3600)
