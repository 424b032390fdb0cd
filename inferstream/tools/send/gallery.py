"""The folder that `--draw` fills."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from inferstream.client import Result
from inferstream.errors import SetupError
from inferstream.schemas.outputs import Classification, GeneratedImages
from inferstream.tools.send.drawing import draw
from inferstream.tools.send.entries import Note


class Gallery:
    """Drawn and generated pictures. Their names end in `.drawn`, so no original is replaced."""

    def __init__(self, folder: Path, note: Note) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make the folder {folder}: {error.strerror}") from error
        self.count = 0
        self._folder, self._note = folder, note
        self._taken: set[str] = set()

    def add(self, result: Result, input: Any) -> None:
        stem = input.stem if isinstance(input, Path) else re.sub(r"[^\w-]+", "-", Path(str(result.id)).name)
        try:
            for file in _pictures(result.output, input):
                self._place(stem[:100], ".png" if file.startswith(b"\x89PNG") else ".jpg").write_bytes(file)
                self.count += 1
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            self._note(f"{result.id}: not drawn: {error}")

    def _place(self, stem: str, suffix: str) -> Path:
        name, number = f"{stem}.drawn{suffix}", 1
        while name.casefold() in self._taken:
            number += 1
            name = f"{stem}-{number}.drawn{suffix}"
        self._taken.add(name.casefold())
        return self._folder / name


def _pictures(output: Any, input: Any) -> list[bytes]:
    if isinstance(output, GeneratedImages):
        return output.images
    if isinstance(input, dict) and isinstance(text := input.get("image", input.get("image_base64")), str):
        input = io.BytesIO(base64.b64decode(text.rpartition(",")[2]))
    if not isinstance(input, Path | io.BytesIO) or not (isinstance(output, Classification) or hasattr(output, "image")):
        return []
    with Image.open(input) as original:
        kind = "JPEG" if original.format in ("JPEG", "MPO") else "PNG"
        draw(original, output).save(file := io.BytesIO(), kind, quality=92, compress_level=1)
    return [file.getvalue()]
