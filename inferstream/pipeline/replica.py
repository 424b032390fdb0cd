"""One version of a model on one Triton server: its signature, its codec, and whether it is up."""

import random
import threading
import time
from contextlib import suppress
from functools import partial

from tritonclient.grpc import service_pb2

from inferstream.codecs import Codec, make_codec
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.pipeline.budget import Pool
from inferstream.pipeline.cache import ResultCache
from inferstream.pipeline.faults import Evidence, Fail, FaultIsolator, Health, Probe, Run, Setback, Wait
from inferstream.pipeline.results import Results
from inferstream.pipeline.runner import Runner
from inferstream.pipeline.slot import Slot
from inferstream.pipeline.witness import Witness
from inferstream.schemas.columns import Rows
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Signature
from inferstream.triton.endpoint import Endpoint, Target
from inferstream.triton.errors import TritonError, Unavailable

_TRUSTED_SECONDS = 2.0
"""How long a signature is used before Triton is asked for it again."""
_TRUSTED_TO_REJECT_SECONDS = 0.1

_one_dangerous_run = threading.Lock()  # across models, or one's crash would count against the other's request


class Replica:
    def __init__(
        self,
        name: str,
        config: ModelConfig,
        endpoint: Endpoint,
        limits: Limits,
        cache: ResultCache | None = None,
        witness: Witness | None = None,
    ) -> None:
        self.name, self.endpoint = name, endpoint
        self.problem: str | None = "not yet reached"
        """Why it cannot be called, or None if it can."""
        self.busy = 0
        self._config, self._limits, self._cache = config, limits, cache
        self._witness = witness or Witness(name, Pool(0))
        self._triton_name = config.triton_model or name
        self._version = "" if config.version is None else str(config.version)
        self._evidence = Evidence(limits.outage_grace, time.monotonic)
        self._runner: Runner | None = None
        self._loading = threading.Lock()

    @property
    def codec(self) -> Codec:
        """There is one from the first time that the replica is up."""
        assert self._runner
        return self._runner.codec

    def probe(self) -> None:
        """Raises `TritonError` unless the model is ready, and `SetupError` if its codec cannot serve it."""
        if not self.endpoint.is_ready(self._triton_name, self._version):
            version = f"version {self._version} of " if self._version else ""
            raise Unavailable(f"Triton has not loaded {version}{self._triton_name!r}")
        self._current_runner(0)
        if self._config.sha256:
            self.identify()

    def loaded_versions(self) -> list[str]:
        """Those of the whole model. Raises `TritonError` if there is none."""
        return list(
            self.endpoint.rpc("ModelMetadata", service_pb2.ModelMetadataRequest(name=self._triton_name)).versions
        )

    def identify(self) -> tuple[str, str | None]:
        """The version that answers, and the hash that its build left in the configuration that Triton has loaded.

        Raises `TritonError`, or `SetupError` if that hash is not the table's.
        """
        name, claimed = self._triton_name, self._config.sha256
        version = self._version or max(self.loaded_versions(), key=int)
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
            return not self.problem and self.endpoint.is_ready(self._triton_name, self._version)
        return False

    def health(self, slot: Slot) -> Health:
        """It makes a call, which may hang."""
        return self._runner.probe(slot) if self._runner and not self.problem else Health.DOWN

    def serve(self, results: Results, rows: Rows, slot: Slot) -> Wait | None:
        """Gives each of `rows` an outcome, unless it lacks content or `slot` is full. Or it says why some must wait."""
        is_pinned = self._config.sha256 and any(map(_is_by_hash, set(results.requests.names)))
        try:
            # Weights can be replaced at any moment, so the answers stand only if they were right before and after.
            if is_pinned:
                self.identify()
            wait = self._serve(results, rows, slot)
            if is_pinned:
                self.identify()
        except (SetupError, TritonError):
            if is_pinned:
                results.forget(rows)
            return Wait(Health.DOWN)
        return wait

    def _serve(self, results: Results, rows: Rows, slot: Slot) -> Wait | None:
        runner = self._current_runner(_TRUSTED_SECONDS)
        run = partial(self._follow_isolator, runner, results, slot)
        wait = self._cache.serve(runner, results, rows, run) if self._cache else run(rows)
        # These may be right for a model that has been loaded since, so they stand only if the signature is confirmed.
        rejected = {row: failure for row, failure in results.failures.items() if failure.code == "invalid_input"}
        if not rejected:
            return wait
        results.failures = {row: failure for row, failure in results.failures.items() if row not in rejected}
        current = self._current_runner(_TRUSTED_TO_REJECT_SECONDS)
        if current is not runner:
            return self._follow_isolator(current, results, slot, sorted(rejected)) or wait
        results.failures |= rejected
        return wait

    def _follow_isolator(self, runner: Runner, results: Results, slot: Slot, rows: Rows) -> Wait | None:
        steps = FaultIsolator(self._evidence, results.histories).serve(rows)
        result: list[Setback[int]] | Health | None = None
        while True:
            try:
                step, result = steps.send(result), None
            except StopIteration:
                return None
            match step:
                case Run() if slot.is_full:
                    return None
                case Run():
                    result = _run(step, runner, results, slot)
                case Probe():
                    result = runner.probe(slot)
                case Fail():
                    results.failures[step.row] = step.failure
                case Wait():
                    return step

    def _current_runner(self, max_age: float) -> Runner:
        if self._runner and time.monotonic() - self._runner.checked_at < max_age:
            return self._runner
        signature = self.endpoint.signature(self._triton_name, self._version)
        with self._loading:
            if self._runner and self._runner.target.signature == signature:
                self._runner.checked_at = time.monotonic()
            else:
                self._runner = self._make_runner(signature)
            return self._runner

    def _make_runner(self, signature: Signature) -> Runner:
        try:
            codec = make_codec(self._config, signature.within(self._config.bounds), self._limits)
        except SetupError as error:
            raise type(error)(f"models.{self.name}: {error}") from error
        wanted = {spec.name for spec in codec.model.outputs}
        outputs = tuple(spec for spec in signature.outputs if spec.name in wanted)
        target = Target(self._triton_name, self._version, signature, outputs, codec.class_counts, self._config.timeout)
        return Runner(self.name, self.endpoint, target, codec, self._witness, self._evidence.answered)


def _run(step: Run[int], runner: Runner, results: Results, slot: Slot) -> list[Setback[int]]:
    is_alone = step.is_dangerous and _one_dangerous_run.acquire(timeout=5)  # A model that hangs may not hold up others.
    try:
        began = time.monotonic()
        setbacks = runner.run(results, step.rows, slot)
    finally:
        if is_alone:
            _one_dangerous_run.release()
    if setbacks and len(step.rows) == 1:
        # Triton's batcher may have joined it with another caller's bad request. Tries in step would be joined again.
        time.sleep(random.uniform(0, min(time.monotonic() - began, 0.1)))
    return setbacks


def _is_by_hash(model: str | None) -> bool:
    return model is not None and model.startswith("sha256:")
