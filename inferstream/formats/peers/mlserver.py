"""MLServer's Kafka format: the model in a header, and Open Inference Protocol JSON in the value."""

import uuid
from contextlib import suppress

from inferstream.config.sources import MlserverConfig
from inferstream.config.tables import Config
from inferstream.formats.base import Reading, Replies, convertible_value, read_each
from inferstream.formats.native import NativeReplies
from inferstream.formats.peers.open_inference import read_json, write_json
from inferstream.formats.records import Records
from inferstream.schemas.batch import Headers, Outcomes, Row
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import quote, unknown

_TRACE_HEADERS = ("traceparent", "tracestate")
"""The only headers that are passed on. MLServer passes on none."""


class MlserverFormat(NativeReplies):
    """MLServer drops a request that fails. Here it gets our own error event, on a topic of its own."""

    can_refer = False

    def __init__(self, config: Config, settings: MlserverConfig) -> None:
        super().__init__(config)
        self.name, self._settings, self.reply_topic = "mlserver", settings, settings.errors
        self.topics = {settings.output, settings.errors, config.topics.dead_letters}
        self._headers = {model: self._cloud_event(model) for model in config.tensor_models}
        self._version_names = {
            (model, str(number)): name for model, names in settings.versions.items() for name, number in names.items()
        }

    @property
    def models(self) -> set[str]:
        return set(self._headers)

    def read(self, records: Records) -> Reading:
        return read_each(records, Row(), self._fill)

    def write(self, outcomes: Outcomes) -> Replies:
        requests = outcomes.requests
        versions = map(self._version_names.get, zip(requests.models, outcomes.versions, strict=True), outcomes.versions)
        values = list(map(write_json, requests.ids, requests.models, versions, outcomes.outputs))
        headers = list(map(self._reply_headers, requests.ids, requests.models, requests.headers))
        return Replies([self._settings.output] * len(values), values, requests.keys, requests.reply_partitions, headers)

    def _fill(self, request: Row, records: Records, row: int) -> bool:
        limits = self.config.limits
        try:
            try:
                read_json(request, convertible_value(records.values[row], limits), limits)
            finally:
                self._read_headers(request)  # Their faults come first.
        finally:
            _name(request, records.default_id(row))
        return True

    def _read_headers(self, request: Row) -> None:
        headers = dict(request.headers or ())
        request.headers = [(name, headers[name]) for name in _TRACE_HEADERS if name in headers]
        model, version = _text(headers.get("mlserver-model")), _text(headers.get("mlserver-version"))
        if not model:
            raise Rejected("malformed_request", "the header mlserver-model is missing")
        request.name = model
        if model not in self._headers:
            raise Rejected("unknown_model", unknown("tensor model", model, self._headers))
        request.model = model
        if version:
            request.version = self._settings.versions.get(model, {}).get(version, version)
        method = _text(headers.get("mlserver-method"))
        if method not in ("", "infer"):
            raise Rejected("malformed_request", f"the header mlserver-method must be 'infer', not {quote(method)}")

    def _reply_headers(self, id: str | int, model: str, traces: Headers | None) -> Headers:
        encoded = str(id).encode()
        return [*self._headers[model], ("Ce-Id", encoded), ("Ce-Requestid", encoded), *(traces or ())]

    def _cloud_event(self, model: str) -> Headers:
        server, namespace = self._settings.server_name, self._settings.namespace
        headers = {
            "Ce-Specversion": "0.3",
            "Ce-Source": ".".join(filter(None, ["io.seldon.serving.deployment", server, namespace])),
            "Ce-Type": "io.seldon.serving.inference.response",
            "Ce-Modelid": model,
            "Ce-Inferenceservicename": server,
            "Ce-Endpoint": model,
            "Ce-Namespace": namespace,
        }
        return [(name, text.encode()) for name, text in headers.items() if text]


def _name(request: Row, place: str) -> None:
    """The id is the key, else the one in the value, else a UUID. That one is the same at each reading."""
    with suppress(UnicodeDecodeError):
        request.id = request.key.decode() if request.key else request.id
    request.id = id = str(request.id or uuid.uuid5(uuid.NAMESPACE_URL, place))
    request.key = request.key or id.encode()
    request.size += 3 * len(id.encode())


def _text(header: bytes | None) -> str:
    return header.decode(errors="replace") if header else ""
