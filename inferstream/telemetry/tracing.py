"""Carries a sampled request's W3C trace through its batch, into Triton and on to its reply.

    caller -> process MODEL -> batch -> encode, infer -> Triton's own spans, decode
                   `-> the reply's `traceparent`

A span has one parent, so a batch belongs to the trace of its first sampled request, and is linked with the others.
Only a caller starts a trace: a request without a sampled `traceparent` is never touched.
"""

import logging
import os
import time
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING, Any

from inferstream.errors import SetupError
from inferstream.schemas.batch import Headers, Outcomes, Requests, Row
from inferstream.schemas.columns import Rows

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

_PARENT, _STATE = "traceparent", "tracestate"
_SAMPLED = frozenset(b"13579bdf")
"""How a `traceparent` ends when the lowest bit of its flags is set."""
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

_provider: Any = None
_tracer: Any = None
_propagator: Any = None


def start() -> None:
    """Turns tracing on if OpenTelemetry's environment variables name a collector or an exporter."""
    global _provider, _tracer, _propagator, trace
    name = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    if _provider or name == "none" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP:
            raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL: expected {' or '.join(_OTLP)}, not {protocol!r}")
        name = _OTLP[protocol]
    if not (exporters := entry_points(group="opentelemetry_traces_exporter", name=name)):
        # A cluster may give these variables to every pod, so this is no reason to stop.
        return log.warning("No traces are sent, for lack of the exporter %s; install inferstream[tracing]", name)

    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    defaults = Resource.create({"service.name": "inferstream", "service.version": version("inferstream")})
    _provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    _provider.add_span_processor(BatchSpanProcessor(exporters[name].load()()))
    _propagator, _tracer = TraceContextTextMapPropagator(), _provider.get_tracer("inferstream")


def stop() -> None:
    """Sends the spans that are left."""
    global _provider, _tracer
    if provider := _provider:
        _provider = _tracer = None
        provider.shutdown()


class BatchTrace:
    """The spans of one call to a model. Times are those of `time.perf_counter`."""

    def __init__(self, requests: Requests, spans: "dict[int, Span]", size: int, began: float, encoded: float) -> None:
        """`spans` are those of the sampled requests, by row."""
        self._headers, self._spans, self._tracer = requests.headers, spans, _tracer
        first, *others = spans.values()
        self._batch = _tracer.start_span(
            "batch",
            trace.set_span_in_context(first),
            attributes={"messaging.batch.message_count": size},
            links=[trace.Link(span.get_span_context()) for span in others],
            start_time=_nanoseconds(began),
        )
        for span in others:
            span.add_link(self._batch.get_span_context())
        self._stage("encode", began).end(_nanoseconds(encoded))
        self._call = self._stage("infer", encoded, kind=trace.SpanKind.CLIENT)
        self.metadata = tuple(_carrier(self._call).items())
        """What the call to Triton must carry."""

    def end(self, inferred: float | None, version: str) -> dict[int, Headers]:
        """Returns the headers for the sampled requests' replies.

        `inferred` is when Triton answered, or None if the batch failed. Its requests may then be tried again.
        """
        if inferred is None:
            self._call.set_status(trace.StatusCode.ERROR)
            self._call.end()
        else:
            self._call.end(_nanoseconds(inferred))
            self._stage("decode", inferred).end()
        self._batch.end()
        headers = {}
        for row, span in self._spans.items():
            if inferred is not None:
                parent = _carrier(span)[_PARENT].encode()
                headers[row] = [(name, parent if name == _PARENT else old) for name, old in self._headers[row] or ()]
                span.set_attribute("inferstream.model.version", version)
            span.end()
        return headers

    def _stage(self, name: str, began: float, **options: Any) -> Any:
        context = trace.set_span_in_context(self._batch)
        return self._tracer.start_span(name, context, start_time=_nanoseconds(began), **options)


def begin(requests: Requests, rows: Rows, began: float, encoded: float) -> BatchTrace | None:
    """The trace of `rows`, which are about to go to Triton, or None if none of them is sampled."""
    spans = _request_spans(requests, rows, "process", began) if _tracer else None
    return BatchTrace(requests, spans, len(rows), began, encoded) if spans else None


def failed(errors: Outcomes) -> None:
    """Marks the traces of requests that got an error event. Its message, which may quote the input, is left out."""
    spans = _request_spans(errors.requests, range(len(errors)), "fail", time.perf_counter()) if _tracer else {}
    for row, span in spans.items():
        failure = errors.failures[row]
        assert failure
        span.set_attribute("error.type", failure.code)
        span.set_status(trace.StatusCode.ERROR, failure.code)
        span.end()


def _request_spans(requests: Requests, rows: Rows, operation: str, began: float) -> "dict[int, Span]":
    sampled = {
        row: requests[row]
        for row in rows
        for name, value in requests.headers[row] or ()
        if name == _PARENT and value and value[-1] in _SAMPLED
    }
    spans = {}
    for row, request in sampled.items():
        if context := _context_of(request):
            name = f"{operation} {request.model}".strip()
            spans[row] = _tracer.start_span(name, context, *_describe(request), (), _nanoseconds(began))
    return {row: span for row, span in spans.items() if span.is_recording()}


def _context_of(request: Row) -> "Context":
    """It is empty if the header is malformed."""
    carrier = {
        name: value.decode("latin-1") for name, value in request.headers or () if value and name in (_PARENT, _STATE)
    }
    context: Context = _propagator.extract(carrier)
    return context


def _describe(request: Row) -> tuple[Any, dict[str, Any]]:
    record = request.record
    if record is None:
        return trace.SpanKind.SERVER, {"inferstream.model": request.model}
    return trace.SpanKind.CONSUMER, {
        "inferstream.model": request.model,
        "messaging.system": "kafka",
        "messaging.operation.type": "process",
        "messaging.destination.name": record.topic(),
        "messaging.destination.partition.id": str(record.partition()),
        "messaging.kafka.offset": record.offset(),
    }


def _carrier(span: "Span") -> dict[str, str]:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier


def _nanoseconds(moment: float) -> int:
    return time.time_ns() - int((time.perf_counter() - moment) * 1e9)


def _otlp_setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")
