"""One model's folder in a Triton repository: numbered versions, each with a manifest, and one `config.pbtxt`.

All served versions share that file, so each must accept whatever the ones before it accept, and the file states the
limits of the oldest. A version's folder never changes once it is in place.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from inferstream.engines.files import flush, replace_file, sha256
from inferstream.engines.interface import Interface
from inferstream.engines.pbtxt import configure, fits
from inferstream.engines.recipe import Serving
from inferstream.errors import SetupError, one_line

MANIFEST, CONFIG, LABELS = "manifest.json", "config.pbtxt", "labels.txt"

State = Literal["ok", "damaged", "no manifest"]


class Origin(msgspec.Struct, frozen=True):
    """All that decides a build's result. A model is not built again while this stays the same."""

    source_sha256: str
    builder: str
    gpu: str | None
    recipe: dict[str, Any]
    code: dict[str, str]
    """SHA-256 of the plugin libraries, or of the script that serves a CPU model."""
    half_revision: int = 0
    """For `fp16`, the revision of the conversion."""


class Manifest(msgspec.Struct, frozen=True):
    sha256: str
    """Of the plan, or of the served ONNX file followed by its external weights."""
    source: str
    origin: Origin
    interface: Interface
    files: dict[str, str]
    task: dict[str, Any] = {}
    """What the source's metadata says about its use, as keys of the model's table."""


class Finding(msgspec.Struct, frozen=True):
    model: str
    version: int
    state: State
    sha256: str | None
    problems: list[str]


class Entry:
    """Reads a model's folder. Change it only while holding `locked`."""

    def __init__(self, repository: Path, name: str) -> None:
        self.name = name
        self.path = repository / name

    def versions(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("*/") if re.fullmatch("0|[1-9][0-9]*", path.name))

    def served(self) -> list[int]:
        """The versions that Triton loads under the present configuration."""
        policy, versions = self.config().version_policy, self.versions()
        if policy.HasField("specific"):
            return [version for version in versions if version in policy.specific.versions]
        return versions if policy.HasField("all") else versions[-(policy.latest.num_versions or 1) :]

    def config(self) -> Any:
        path = self.path / CONFIG
        try:
            return text_format.Parse(path.read_bytes() if path.exists() else "", pb.ModelConfig())
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read {path}: {one_line(error)}; correct or delete it") from error

    def manifest(self, version: int) -> Manifest | None:
        try:
            return msgspec.json.decode((self.path / str(version) / MANIFEST).read_bytes(), type=Manifest)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def damage(self, version: int, manifest: Manifest) -> list[str]:
        """How a version's files differ from its manifest."""
        files = {self.path / str(version) / name: digest for name, digest in manifest.files.items()}
        return [
            f"{file.name} has changed" if file.exists() else f"{file.name} is missing"
            for file, digest in files.items()
            if not file.is_file() or sha256(file) != digest
        ]

    def check_beside(self, versions: list[int], interface: Interface, labels_sha256: str | None) -> None:
        """Refuse a model that would break one of these versions, or the callers that move on from it."""
        for version in versions:
            if (earlier := self.manifest(version)) is None:
                reason: str | None = "it has no readable manifest, so what it needs is unknown"
            elif earlier.files.get(LABELS, labels_sha256) != labels_sha256:
                reason = "the labels would change"
            else:
                reason = interface.shortfall(earlier.interface)
            if reason:
                raise SetupError(
                    f"this build cannot be served beside version {version} of {self.name}: {reason}; "
                    "give it another --name, or stop serving the earlier versions with --keep 1"
                )

    def add(self, folder: Path, beside: list[int], serving: Serving) -> int:
        """Serve the files in `folder` as the next version. On failure nothing has changed."""
        # A number that the policy still names may be pinned somewhere, even if its folder is gone.
        version = max([0, *self.versions(), *self.config().version_policy.specific.versions]) + 1
        staging, final = self.path / ".staging", self.path / str(version)
        created = final if self.path.exists() else self.path
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            for file in folder.iterdir():
                flush(shutil.copyfile(file, staging / file.name))
            staging.rename(final)
            self.serve([*beside, version], serving)
        except BaseException:
            if version not in self.config().version_policy.specific.versions:
                shutil.rmtree(staging, ignore_errors=True)
                shutil.rmtree(created, ignore_errors=True)
            raise
        return version

    def serve(self, versions: list[int], serving: Serving) -> None:
        """Each of the versions has a manifest: `check_beside` admits no other."""
        manifests = {version: manifest for version in versions if (manifest := self.manifest(version))}
        oldest = manifests[versions[0]]
        before = self.config()
        config = self.config() if before.backend == oldest.interface.backend else pb.ModelConfig()
        configure(config, self.name, oldest.interface, {v: m.sha256 for v, m in manifests.items()}, serving)
        if config != before:
            text = text_format.MessageToString(config, use_short_repeated_primitives=True)
            replace_file(self.path / CONFIG, text.encode())

    def findings(self) -> Iterator[Finding]:
        config, versions, served = self.config(), self.versions(), self.served()
        for version in sorted({*versions, *config.version_policy.specific.versions}):
            manifest = self.manifest(version)
            if version not in versions:
                problems = [f"{CONFIG} names it, but its folder is missing"]
            elif manifest:
                problems = self.damage(version, manifest)
                if version in served and not fits(config, manifest.interface, version, manifest.sha256):
                    problems.append(f"{CONFIG} does not fit it")
            else:
                problems = [f"{MANIFEST} is damaged"] if (self.path / str(version) / MANIFEST).exists() else []
            state: State = "damaged" if problems else "ok" if manifest else "no manifest"
            yield Finding(self.name, version, state, manifest.sha256 if manifest else None, problems)


def verify(repository: Path) -> list[Finding]:
    """Check every version in a repository against its manifest."""
    try:
        models = sorted(path.name for path in repository.iterdir() if path.is_dir())
        findings = [finding for name in models for finding in Entry(repository, name).findings()]
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from error
    if all(finding.state == "no manifest" for finding in findings):
        raise SetupError(f"no model in {repository} has a manifest; name the --repository of an `engine build`")
    return findings


@contextmanager
def locked(repository: Path) -> Iterator[None]:
    """Make builds take turns at changing a repository, without leaving a lock file in it."""
    repository.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(repository, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
