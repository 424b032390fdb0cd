"""Hashing files, and replacing them so that a reader sees the old content or the new."""

import hashlib
import os
from pathlib import Path


def sha256(*files: Path) -> str:
    """The hash of the files' contents, one after another."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()


def flush(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())


def replace_file(file: Path, content: bytes) -> None:
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
