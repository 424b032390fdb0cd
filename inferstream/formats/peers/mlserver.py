"""MLServer's Kafka format: the model in a header, and Open Inference Protocol JSON in the value."""

import uuid
from contextlib import suppress

from inferstream.formats.base import Reply, blank_job, value_of
from inferstream.formats.native import NativeFormat
from inferstream.formats.peers.open_inference import read_json, write_json
from inferstream.schemas.config import Config
from inferstream.schemas.job import Headers, Job, Record
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import quote, unknown
from inferstream.schemas.source_config import MlserverConfig

_TRACE_HEADERS = ("traceparent", "tracestate")
"""The only headers that are passed on. MLServer passes on none."""


class MlserverFormat(NativeFormat):
    """MLServer drops a request that fails. Here it gets our own error event, on a topic of its own."""

    def __init__(self, config: Config, settings: MlserverConfig) -> None:
        super().__init__(config)
        self.name, self._settings, self._replies = "mlserver", settings, settings.errors
        self.topics = {settings.output, settings.errors, config.topics.dead_letters}
        self._headers = {model: self._cloud_event(model) for model in config.tensor_models}
        self._version_names = {
            (model, str(number)): name for model, names in settings.versions.items() for name, number in names.items()
        }

    @property
    def models(self) -> set[str]:
        return set(self._headers)

    def read(self, records: list[Record]) -> list[Job]:
        return list(map(self._read_request, records))

    def result(self, job: Job) -> Reply:
        value = write_json(job, self._version_names.get((job.model, job.version), job.version))
        id = str(job.request.id).encode()
        headers = [*self._headers[job.model], ("Ce-Id", id), ("Ce-Requestid", id), *(job.headers or ())]
        return job.request.reply_to or self._settings.output, value, job.key, -1, headers

    def _read_request(self, record: Record) -> Job:
        job = blank_job(record)
        request, place, headers = job.request, str(job.request.id), dict(job.headers or ())
        request.id, job.headers = None, [(name, headers[name]) for name in _TRACE_HEADERS if name in headers]
        # The value is read even if the headers are wrong, since an error event needs the id that is in it.
        try:
            self._choose_model(job, headers)
        except Rejected as rejection:
            job.outcome = job.outcome or rejection.failure
        try:
            read_json(job, value_of(record, self.config.limits))
        except Rejected as rejection:
            job.outcome = job.outcome or rejection.failure
        with suppress(UnicodeDecodeError):
            request.id = job.key.decode() if job.key else request.id
        # MLServer's UUID is random. This one is the same when the request is read again.
        request.id = request.id or str(uuid.uuid5(uuid.NAMESPACE_URL, place))
        job.key = job.key or str(request.id).encode()
        job.size += 3 * len(str(request.id).encode())
        return job

    def _choose_model(self, job: Job, headers: dict[str, bytes | None]) -> None:
        model, version, method = (
            (headers.get(name) or b"").decode(errors="replace")
            for name in ("mlserver-model", "mlserver-version", "mlserver-method")
        )
        if not model:
            raise Rejected("malformed_request", "the header mlserver-model is missing")
        job.request.model = model
        if model not in self._headers:
            raise Rejected("unknown_model", unknown("tensor model", model, self._headers))
        job.model = model
        if version:
            job.request.version = self._settings.versions.get(model, {}).get(version, version)
        if method not in ("", "infer"):
            raise Rejected("malformed_request", f"the header mlserver-method must be 'infer', not {quote(method)}")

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
