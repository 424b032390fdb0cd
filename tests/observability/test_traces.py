"""A worker and a real Triton send their spans to a collector of ours."""

import re
import threading
import uuid
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from inferstream.local.triton import Triton
from tests.docs import blocks
from tests.harness import wait_for, write_model
from tests.observability.kit import DOUBLE, request

CALLER = "00f067aa0ba902b7"


def read_export(body):
    """Triton sends JSON, in which ids are hexadecimal where protobuf's own JSON has base64."""
    if not body.startswith(b"{"):
        return ExportTraceServiceRequest.FromString(body)
    text = re.sub(rb'(?<=Id":")\w+', lambda found: b64encode(bytes.fromhex(found[0].decode())), body)
    return json_format.Parse(text, ExportTraceServiceRequest(), ignore_unknown_fields=True)


@pytest.fixture(scope="module")
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            for source in read_export(self.rfile.read(int(self.headers["Content-Length"]))).resource_spans:
                service = next(a.value.string_value for a in source.resource.attributes if a.key == "service.name")
                spans.extend((service, span) for scope in source.scope_spans for span in scope.spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_): ...

    def find(trace, name):
        return wait_for(lambda: [(s, span) for s, span in spans if span.trace_id.hex() == trace and span.name == name])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", spans=spans, find=find)
        server.shutdown()


@pytest.fixture(scope="module")
def service(deploy_for_module, collector, tmp_path_factory):
    models = tmp_path_factory.mktemp("traced")
    write_model(models, "double", *DOUBLE)
    arguments = blocks("monitoring.md", "sh")[0].replace("http://collector:4318", collector.url).split()
    with Triton(models, arguments=[*arguments, "--trace-config=opentelemetry,bsp_schedule_delay=50"]) as triton:
        service = deploy_for_module(server=triton, models={"double": {}})
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "scoring"}
        service.start(environment=environment | {"OTEL_BSP_SCHEDULE_DELAY": "50"})
        yield service


def headers(trace, flags="01"):
    return [("traceparent", f"00-{trace}-{CALLER}-{flags}".encode()), ("tracestate", b"vendor=1"), ("tenant", b"a")]


def test_a_trace_continues_through_the_batch_into_triton_and_on_to_the_reply(service, collector):
    trace = uuid.uuid4().hex
    reply = service.ask(request("double"), headers=headers(trace))
    parent, chain = CALLER, {}
    for name in "process double", "batch", "infer", "InferRequest":
        ((chain[name], span),) = collector.find(trace, name)
        assert span.parent_span_id.hex() == parent
        assert span.start_time_unix_nano <= span.end_time_unix_nano
        parent = span.span_id.hex()
    assert list(chain.values()) == ["scoring"] * 3 + ["triton-inference-server"]
    ((_, own),) = collector.find(trace, "process double")
    assert reply.headers == [("traceparent", f"00-{trace}-{own.span_id.hex()}-01".encode()), *headers(trace)[1:]]


def test_requests_that_share_a_batch_keep_their_own_traces_and_link_to_it(service, collector):
    traces, before = [uuid.uuid4().hex for _ in range(40)], len(service.replies())
    for trace in traces:
        service.send(request("double", id=trace), headers=headers(trace))
    for reply in service.replies(before + 40)[before:]:
        assert reply.header("traceparent").split(b"-")[1].decode() == reply["id"]
    spans = [collector.find(trace, "process double")[0][1] for trace in traces]
    links = [link for span in spans for link in span.links]
    assert links
    for link in links:
        assert collector.find(link.trace_id.hex(), "batch")[0][1].span_id == link.span_id


def test_only_sampled_requests_leave_spans_and_an_error_leaves_only_its_code(service, collector):
    unsampled, failing = uuid.uuid4().hex, uuid.uuid4().hex
    known = {span.trace_id.hex() for _, span in collector.spans}
    for sent in [], headers(unsampled, "00"), headers("0" * 32), [("traceparent", b"\xff\x001")]:
        assert service.ask(request("double"), headers=sent).headers == sent
    service.ask(request("double", ["private", 1]), headers=headers(failing))
    ((_, span),) = collector.find(failing, "fail double")
    assert span.status.message == "invalid_input"
    assert "private" not in str(span)
    assert {span.trace_id.hex() for _, span in collector.spans} - known == {failing}
