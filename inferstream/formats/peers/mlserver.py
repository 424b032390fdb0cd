"""MLServer's Kafka format: the model in a header, and Open Inference Protocol JSON in the value."""

import uuid

from inferstream.formats.base import Reply, value_of
from inferstream.formats.blanks import blank_jobs, for_each
from inferstream.formats.headers import headers_of_each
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
        jobs = blank_jobs(records, headers_of_each(records))
        places = [job.request.id for job in jobs]
        for_each(jobs, self._read_headers)
        for_each(jobs, self._read_value)
        for job, place in zip(jobs, places, strict=True):
            _name(job, place)
        return jobs

    def result(self, job: Job) -> Reply:
        value = write_json(job, self._version_names.get((job.model, job.version), job.version))
        id = str(job.request.id).encode()
        headers = [*self._headers[job.model], ("Ce-Id", id), ("Ce-Requestid", id), *(job.headers or ())]
        return job.request.reply_to or self._settings.output, value, job.key, -1, headers

    def _read_headers(self, job: Job) -> None:
        headers = dict(job.headers or ())
        job.headers = [(name, headers[name]) for name in _TRACE_HEADERS if name in headers]
        if not (model := _text(headers.get("mlserver-model"))):
            raise Rejected("malformed_request", "the header mlserver-model is missing")
        job.request.model = model
        if model not in self._headers:
            raise Rejected("unknown_model", unknown("tensor model", model, self._headers))
        job.model = model
        if version := _text(headers.get("mlserver-version")):
            job.request.version = self._settings.versions.get(model, {}).get(version, version)
        if (method := headers.get("mlserver-method")) and method != b"infer":
            raise Rejected(
                "malformed_request", f"the header mlserver-method must be 'infer', not {quote(_text(method))}"
            )

    def _read_value(self, job: Job) -> None:
        job.request.id = None
        read_json(job, value_of(job.record, self.config.limits), self.config.limits)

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


def _name(job: Job, place: object) -> None:
    """The id is the key, else the one in the value, else a UUID. That one is the same at each reading."""
    try:
        id = job.key.decode() if job.key else job.request.id
    except UnicodeDecodeError:
        id = job.request.id
    job.request.id = id = str(id or uuid.uuid5(uuid.NAMESPACE_URL, str(place)))
    job.key = job.key or id.encode()
    job.size += 3 * len(id.encode())


def _text(header: bytes | None) -> str:
    return header.decode(errors="replace") if header else ""
