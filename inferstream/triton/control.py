"""Model management on one Triton server. Each failure is a `SetupError` with its remedy."""

import time
from typing import Any, Self

from msgspec import Struct
from tritonclient.grpc import service_pb2

from inferstream.config.triton import TritonConfig
from inferstream.errors import SetupError, one_line
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature
from inferstream.triton.access import explain
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError, Unavailable

_QUICK_SECONDS, _LOAD_SECONDS = 10, 600


class ServerDown(SetupError):
    pass


class NoSuchModel(SetupError):
    pass


class ModelState(Struct, frozen=True):
    """One version of a model. A model that Triton has never loaded has one entry, without a version."""

    name: str
    version: int | None
    state: str
    reason: str


def loaded(states: list[ModelState]) -> list[int]:
    return [state.version or 0 for state in states if state.state == "READY"]


class Health(Struct, frozen=True):
    live: bool
    ready: bool
    version: str | None = None
    reason: str = ""


class Control:
    def __init__(self, url: str, config: TritonConfig) -> None:
        self.url, self._config = url, config
        self.endpoint = Endpoint(url, config)

    def health(self) -> Health:
        try:
            live = self._call("ServerLive", service_pb2.ServerLiveRequest()).live
            ready = self._call("ServerReady", service_pb2.ServerReadyRequest()).ready
            version = self._call("ServerMetadata", service_pb2.ServerMetadataRequest()).version
        except ServerDown as error:
            return Health(False, False, reason=str(error))
        return Health(live, ready, version, "" if ready else "it is starting or stopping, or a model failed to load")

    def index(self) -> list[ModelState]:
        models = self._call("RepositoryIndex", service_pb2.RepositoryIndexRequest()).models
        states = [
            ModelState(m.name, int(m.version) if m.version else None, m.state or "NOT_LOADED", one_line(m.reason))
            for m in models
        ]
        return sorted(states, key=lambda state: (state.name, state.version or 0))

    def versions(self, model: str) -> list[ModelState]:
        index = self.index()
        if states := [state for state in index if state.name == model]:
            return states
        raise NoSuchModel(f"Triton at {self.url} has no such model: {unknown('name', model, {s.name for s in index})}")

    def signature(self, model: str, version: int) -> Signature:
        try:
            return self.endpoint.signature(model, str(version))
        except TritonError as error:
            raise SetupError(f"Triton at {self.url} cannot describe {model}, version {version}: {error}") from error

    def load(self, model: str) -> list[ModelState]:
        """Loads a model, or takes up its new versions while the old ones keep answering. Returns when that is done."""
        self.versions(model)
        self._call("RepositoryModelLoad", service_pb2.RepositoryModelLoadRequest(model_name=model), _LOAD_SECONDS)
        return self.versions(model)

    def unload(self, model: str) -> list[ModelState]:
        """Returns when the calls under way have ended and the model is gone."""
        self.versions(model)  # Triton would report success for any name.
        self._call("RepositoryModelUnload", service_pb2.RepositoryModelUnloadRequest(model_name=model), _LOAD_SECONDS)
        deadline = time.monotonic() + _LOAD_SECONDS
        while True:
            states = [state for state in self.index() if state.name == model]
            if not any(state.state == "UNLOADING" for state in states) or time.monotonic() > deadline:
                return states
            time.sleep(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.endpoint.close()

    def _call(self, method: str, request: Any, timeout: float = _QUICK_SECONDS) -> Any:
        try:
            return self.endpoint.rpc(method, request, timeout)
        except TritonError as error:
            text = one_line(error)
            if refusal := explain(self.url, self._config, text):
                raise SetupError(refusal) from error
            # Triton gives this the status of an outage, and blames polling even where there is none.
            if "explicit model load / unload is not allowed" in text:
                raise SetupError(
                    f"explicit control is off in Triton at {self.url}; start it with --model-control-mode=explicit"
                ) from error
            if isinstance(error, Unavailable) and (method == "ServerLive" or not self._answers()):
                raise ServerDown(
                    f"Triton at {self.url} is down or unreachable; start it, or check its gRPC port ({text})"
                ) from error
            raise SetupError(f"Triton at {self.url} answered: {text}") from error

    def _answers(self) -> bool:
        """Tells a server that is down from one that refuses or is slow."""
        try:
            self.endpoint.rpc("ServerLive", service_pb2.ServerLiveRequest())
        except TritonError:
            return False
        return True
