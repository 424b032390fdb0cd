"""Files named by their SHA-256: `<root>/<first two digits>/<all 64>`. Nothing else under the root is touched."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from inferstream.errors import SetupError
from inferstream.schemas.names import quote
from inferstream.schemas.units import MiB

_CHUNK = 8 * MiB
_LAYOUT = re.compile(r"([0-9a-f]{2})/(\1[0-9a-f]{62})(\.[0-9a-f]{32}\.draft)?")
_DRAFT_SECONDS = 3600


class StoreError(SetupError):
    """The store could not do what was asked."""


class Missing(StoreError):
    """It has no such content."""


class Damaged(StoreError):
    """What it holds under a hash is something else."""


class Unreachable(StoreError):
    """It is down, full or closed to us. Trying again later may help."""


class Entry(NamedTuple):
    ref: str
    size: int
    modified: float
    """When it was last put, in Unix time."""


def ref_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def digest_of(ref: str) -> str:
    """The lower-case digits of a reference. Raises ValueError for any other text, which so never becomes a path."""
    if not re.fullmatch("sha256:[0-9a-fA-F]{64}", ref):
        raise ValueError(f"{quote(ref)} is not a reference: expected sha256: and 64 hexadecimal digits")
    return ref.removeprefix("sha256:").lower()


class Store:
    """Its methods block, may be called from any thread, and raise `StoreError`, or ValueError for a bad reference."""

    def __init__(self, url: str | Path, endpoint: str | None = None) -> None:
        """`url` is a folder or `s3://bucket/prefix`. `endpoint` is the address of an S3 server that is not Amazon's."""
        import fsspec  # type: ignore[import-untyped]

        self.url = str(url)
        scheme = self.url.partition("://")[0] if "://" in self.url else "file"
        if scheme not in ("file", "s3") or self.url.rstrip("/") in ("", "s3:"):
            raise SetupError("store.url: expected a folder or s3://bucket/prefix")
        if scheme == "s3" and "@" in self.url:  # Messages quote the URL.
            raise SetupError("store.url: give S3's credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")
        self._is_folder = scheme == "file"
        s3_options = {
            "endpoint_url": endpoint,
            "use_listings_cache": False,  # Others write to it.
            "config_kwargs": {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}},  # s3fs retries too.
        }
        try:
            self._files, root = fsspec.url_to_fs(self.url, **({} if self._is_folder else s3_options))
        except ImportError:
            raise SetupError("store.url: S3 needs more packages; install inferstream[s3]") from None
        self._root: str = root.rstrip("/")

    def put(self, content: bytes) -> str:
        """Stores `content` and returns its reference. Putting it again renews its age and mends a damaged copy."""
        ref = ref_of(content)
        with self._writing(ref) as copy:
            copy.write(content)
        return ref

    def put_file(self, path: str | Path) -> str:
        """`put` for a file of any size. Raises OSError if it cannot be opened."""
        with Path(path).open("rb") as file:
            if not file.seekable() or os.fstat(file.fileno()).st_size <= _CHUNK:
                return self.put(file.read())
            ref, digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", hashlib.sha256()
            file.seek(0)
            with self._writing(ref) as copy:
                for chunk in iter(partial(file.read, _CHUNK), b""):
                    digest.update(chunk)
                    copy.write(chunk)
                if digest.hexdigest() != digest_of(ref):
                    raise StoreError(f"{path} changed while it was being stored; put it again")
        return ref

    def size(self, ref: str) -> int:
        with self._reading(ref) as path:
            return int(self._files.size(path))

    def get(self, ref: str, size: int | None = None) -> bytes:
        """The content, checked against its hash. With `size`, no more than that many bytes are read."""
        with self._reading(ref) as path:
            content: bytes = b"" if size == 0 else self._files.cat_file(path, start=size and 0, end=size)
        _compare(ref, hashlib.sha256(content))
        return content

    def verify(self, ref: str) -> int:
        """Checks content against its hash without holding it in memory, and returns its size."""
        digest = hashlib.sha256()
        with self._reading(ref) as path, self._files.open(path, "rb", block_size=_CHUNK, cache_type="none") as file:
            for chunk in iter(partial(file.read, _CHUNK), b""):
                digest.update(chunk)
            size: int = file.tell()
        _compare(ref, digest)
        return size

    def entries(self) -> list[Entry]:
        return [entry for entry, _, is_draft in self._list() if not is_draft]

    def prune(self, older_than: float, *, dry_run: bool = False) -> Iterator[Entry]:
        """Removes and yields the content last put over `older_than` seconds ago, and clears away interrupted writes."""
        now = time.time()
        for entry, path, is_draft in self._list():
            before = now - (_DRAFT_SECONDS if is_draft else older_than)
            if entry.modified >= before:
                continue
            with suppress(Missing), self._reading(entry.ref):
                if _modified(self._files.info(path)) >= before:  # It was put again while the others were removed.
                    continue
                if not dry_run:
                    self._files.rm_file(path)
                if not is_draft:
                    yield entry

    @contextmanager
    def _writing(self, ref: str) -> Iterator[IO[bytes]]:
        """A file that readers see whole or not at all."""
        path = self._path(ref)
        with self._reaching(), _draft(path) if self._is_folder else _upload(self._files, path) as file:
            yield file

    def _list(self) -> list[tuple[Entry, str, bool]]:
        """Each of our files, with its path and whether it is a draft."""
        with self._reaching():
            found = self._files.find(self._root, detail=True)
        return [
            (Entry(f"sha256:{match[2]}", facts["size"], _modified(facts)), path, bool(match[3]))
            for path, facts in found.items()
            if (match := _LAYOUT.fullmatch(path.removeprefix(f"{self._root}/")))
        ]

    def _path(self, ref: str) -> str:
        digest = digest_of(ref)
        return f"{self._root}/{digest[:2]}/{digest}"

    @contextmanager
    def _reading(self, ref: str) -> Iterator[str]:
        path = self._path(ref)
        with self._reaching():
            try:
                yield path
            except (FileNotFoundError, IsADirectoryError):
                raise Missing(f"the store has no {ref}") from None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:  # S3's libraries raise many kinds, and only some are OSErrors.
            raise Unreachable(f"cannot use the store {self.url}: {str(error) or type(error).__name__}") from error


@contextmanager
def _draft(path: str) -> Iterator[IO[bytes]]:
    draft = Path(f"{path}.{os.urandom(16).hex()}.draft")
    if not draft.parent.is_dir():
        draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    # A request may refer to the new name at once, so it must outlast a power cut. Not every file system can say so.
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, folder := os.open(draft.parent, os.O_RDONLY))
        os.fsync(folder)


@contextmanager
def _upload(files: Any, path: str) -> Iterator[IO[bytes]]:
    upload = files.open(path, "wb", autocommit=False)
    try:
        with upload:
            yield upload
    except BaseException:
        upload.discard()
        raise
    upload.commit()


def _compare(ref: str, digest: Any) -> None:
    if digest.hexdigest() != digest_of(ref):
        raise Damaged(f"the store's copy of {ref} does not match its hash; put the content again")


def _modified(facts: dict[str, Any]) -> float:
    return float(facts["mtime"] if "mtime" in facts else facts["LastModified"].timestamp())
