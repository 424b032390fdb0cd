"""Downloads, kept under the user's cache folder."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock
from uv import find_uv_bin

from inferstream.errors import SetupError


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


def uv(*arguments: str | Path, stdin: str = "") -> str:
    """Run uv, away from any project in the working directory, and return its output."""
    result = subprocess.run(
        [find_uv_bin(), *arguments], input=stdin, cwd=cache_root(), capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise SetupError(f"`uv {' '.join(map(str, arguments))}` failed: {result.stderr.strip()}")
    return result.stdout
