"""One model on one Triton server: its versions, their signatures, and whether it is up."""

import threading
import time
from contextlib import suppress

from msgspec.structs import replace
from tritonclient.grpc import service_pb2

from inferstream.codecs import Codec, make_codec
from inferstream.errors import SetupError
from inferstream.pipeline.blame import Judge
from inferstream.pipeline.cache import ResultCache
from inferstream.pipeline.runner import Runner
from inferstream.schemas.columns import group
from inferstream.schemas.config import Limits
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.model_config import ModelConfig
from inferstream.schemas.names import quote
from inferstream.triton.endpoint import Endpoint, Target
from inferstream.triton.errors import TritonError, Unavailable

_TRUSTED_SECONDS = 2.0
"""How long a signature is used before Triton is asked for it again."""
_TRUSTED_TO_REJECT_SECONDS = 0.1


class Replica:
    def __init__(
        self, name: str, config: ModelConfig, endpoint: Endpoint, limits: Limits, cache: ResultCache | None = None
    ) -> None:
        self.name, self.endpoint = name, endpoint
        self.problem: str | None = "not yet reached"
        """Why it cannot be called, or None if it can."""
        self.busy = 0
        self._config, self._limits, self._cache = config, limits, cache
        self._triton_name = config.triton_model or name
        self._default_version = "" if config.version is None else str(config.version)
        self._judges: dict[str, Judge] = {}
        self._loading = threading.Lock()

    @property
    def codec(self) -> Codec:
        """The codec of the default version. There is one from the first time that the replica is up."""
        return self._judges[self._default_version].runner.codec

    def probe(self) -> None:
        """Raises `TritonError` unless the model is ready, and `SetupError` if its codec cannot serve it."""
        if not self.endpoint.is_ready(self._triton_name, self._default_version):
            version = f"version {self._default_version} of " if self._default_version else ""
            raise Unavailable(f"Triton has not loaded {version}{self._triton_name!r}")
        self._judge(self._default_version, 0)
        if self._config.sha256:
            self.identify()

    def identify(self) -> tuple[str, str | None]:
        """The version that answers by default, and the hash that its build left in the configuration Triton has loaded.

        Raises `TritonError`, or `SetupError` if that hash is not the table's.
        """
        name, version, claimed = self._triton_name, self._default_version, self._config.sha256
        if not version:
            loaded = self.endpoint.rpc("ModelMetadata", service_pb2.ModelMetadataRequest(name=name)).versions
            version = max(loaded, key=int)
        config = self.endpoint.rpc("ModelConfig", service_pb2.ModelConfigRequest(name=name, version=version)).config
        recorded = config.parameters[f"inferstream.sha256.{version}"].string_value or None
        if claimed and recorded not in (None, claimed):
            raise SetupError(
                f"models.{self.name}.sha256: version {version} of {name!r} in Triton has other weights, {recorded}; "
                "correct the hash or the version"
            )
        return version, recorded

    def is_ready(self) -> bool:
        with suppress(TritonError):
            return not self.problem and self.endpoint.is_ready(self._triton_name, self._default_version)
        return False

    def is_healthy(self) -> bool:
        """Whether it would answer a request now, which a sick server that reports ready would not."""
        return self.is_ready() and self._judges[self._default_version].works() is not False

    def serve(self, jobs: list[Job]) -> None:
        """Gives each job an outcome, unless it waits for content. Raises `TritonError` if some must be tried again."""
        for version, own in self._by_version(jobs).items():
            try:
                if self._config.sha256 and any(map(_is_by_hash, {job.request.model for job in own})):
                    self._serve_pinned(version, own)
                else:
                    self._serve(version, own)
            except Rejected as rejection:
                for job in own:
                    job.outcome = rejection.failure

    def _by_version(self, jobs: list[Job]) -> dict[str, list[Job]]:
        default = self._default_version
        return group(
            jobs, [default if job.request.version is None else str(job.request.version) or default for job in jobs]
        )

    def _serve_pinned(self, version: str, jobs: list[Job]) -> None:
        """Weights can be replaced at any moment, so the answers stand only if they were right before and after."""
        self._confirm_weights(jobs)
        try:
            self._serve(version, jobs)
        finally:
            self._confirm_weights(jobs)

    def _confirm_weights(self, jobs: list[Job]) -> None:
        try:
            self.identify()
        except (SetupError, TritonError) as error:
            for job in jobs:
                job.outcome = None
            raise Unavailable(str(error)) from None

    def _serve(self, version: str, jobs: list[Job]) -> None:
        judge = self._find(version, _TRUSTED_SECONDS)
        if self._cache:
            self._cache.serve(judge.runner, jobs, judge.serve)
        else:
            judge.serve(jobs)
        rejected = [job for job in jobs if type(job.outcome) is Failure and job.outcome.code == "invalid_input"]
        if not rejected:
            return None
        # They may be right for a model that has been loaded since.
        outcomes = [job.outcome for job in rejected]
        for job in rejected:
            job.outcome = None
        current = self._find(version, _TRUSTED_TO_REJECT_SECONDS)
        if current is not judge:
            return current.serve(rejected)
        for job, outcome in zip(rejected, outcomes, strict=True):
            job.outcome = outcome

    def _find(self, version: str, max_age: float) -> Judge:
        """The judge of `version`. That the default one cannot be served is an outage; that another cannot is not."""
        is_default = version == self._default_version
        missing = Rejected("unknown_model", f"model {self.name!r} has no version {quote(version)} loaded")
        if not (is_default or (version.isascii() and version.isdigit() and len(version) < 19)):
            raise missing
        try:
            return self._judge(version, max_age)
        except SetupError as error:
            raise (Unavailable(str(error)) if is_default else Rejected("unknown_model", str(error))) from None
        except TritonError:
            is_ready = self.endpoint.is_ready
            if not is_default and is_ready(self._triton_name) and not is_ready(self._triton_name, version):
                raise missing from None
            raise

    def _judge(self, version: str, max_age: float) -> Judge:
        judge = self._judges.get(version)
        if judge and time.monotonic() - judge.runner.checked_at < max_age:
            return judge
        signature = self.endpoint.signature(self._triton_name, version)
        with self._loading:
            judge = self._judges.get(version)
            if judge and judge.runner.target.signature == signature:
                judge.runner.checked_at = time.monotonic()
                return judge
            bounded = replace(signature, profiles=tuple(self._config.bounds) or signature.profiles)
            try:
                codec = make_codec(self._config, bounded, self._limits)
            except SetupError as error:
                raise type(error)(f"models.{self.name}: {error}") from error
            wanted = {spec.name for spec in codec.model.outputs}
            outputs = tuple(spec for spec in signature.outputs if spec.name in wanted)
            target = Target(self._triton_name, version, signature, outputs, codec.class_counts, self._config.timeout)
            judge = self._judges[version] = Judge(Runner(self.name, self.endpoint, target, codec))
            return judge


def _is_by_hash(model: str | None) -> bool:
    return model is not None and model.startswith("sha256:")
