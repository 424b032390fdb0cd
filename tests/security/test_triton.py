"""TLS, mutual TLS and headers reach the real server with every kind of call."""

from contextlib import closing

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from inferstream.config.loading import parse
from inferstream.config.triton import TritonConfig
from inferstream.errors import SetupError
from inferstream.local.process import HOST, free_port
from inferstream.local.triton import Triton
from inferstream.schemas.units import MiB
from inferstream.triton.access import check_access
from inferstream.triton.control import Control
from inferstream.triton.endpoint import Endpoint, Target
from inferstream.triton.errors import Unavailable
from tests.security.kit import KEY_HEADER, TRITON_KEY

TRACE = (("traceparent", f"00-{'1' * 32}-{'2' * 16}-01"),)


def target(endpoint, model):
    signature = endpoint.signature(model)
    return Target(model, "", signature, signature.outputs, {}, 10)


def check(table, folder):
    config = parse(table, TritonConfig, folder, "triton")
    with closing(Endpoint(config.url[0], config)) as endpoint:
        check_access(endpoint, config)


def test_every_kind_of_call_has_the_certificate_and_the_header(guarded_triton, certificates):
    config = parse(guarded_triton.settings, TritonConfig, certificates.folder)
    x = np.arange(100_000, dtype=np.float32)[None]
    with closing(Endpoint(guarded_triton.url, config, 4 * MiB)) as endpoint, endpoint.lease() as lease:
        check_access(endpoint, config)
        assert (endpoint.infer(target(endpoint, "double"), {"x": x}, lease, TRACE).outputs["y"] == x * 2).all()
        assert endpoint.rpc("SystemSharedMemoryStatus", service_pb2.SystemSharedMemoryStatusRequest()).regions
        (response,) = endpoint.stream(target(endpoint, "stream"), {"x": x}, TRACE)
        assert (response.outputs["y"] == x).all()
        lease.release()
    with Control(guarded_triton.url, config) as control:
        assert control.health().ready
        assert [model.name for model in control.index()] == ["double", "stream"]


def test_tls_alone_with_another_name(certificates, tmp_path):
    with Triton(tmp_path, arguments=certificates.for_triton()) as server:
        table = {"url": f"localhost:{server.port}", "tls": {"ca": "ca.pem", "server_name": HOST}}
        with Control(table["url"], parse(table, TritonConfig, certificates.folder)) as control:
            assert control.health().live
        server.kill()


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"headers": {}}, "triton.headers"),
        ({"headers": {KEY_HEADER: "not-the-key"}}, "triton.headers"),
        ({"tls": False}, "set `tls = true`"),
        ({"tls": True}, "triton.tls.ca"),
        ({"tls": {"ca": "ca.pem", "certificate": "client.both", "server_name": "other"}}, "a host name that it bears"),
        ({"tls": {"ca": "ca.pem"}}, "`certificate` and `key`"),
        ({"tls": {"ca": "ca.pem", "certificate": "stranger.both"}}, "`certificate` and `key`"),
        ({"tls": {"ca": "absent.pem"}}, "triton.tls.ca: cannot read"),
    ],
)
def test_a_refusal_is_one_line_with_its_remedy(guarded_triton, certificates, change, remedy):
    with pytest.raises(SetupError) as refusal:
        check(guarded_triton.settings | change, certificates.folder)
    assert remedy in str(refusal.value)
    assert not any(text in str(refusal.value) for text in ("\n", TRITON_KEY, "not-the-key"))


def test_tls_to_a_server_without_it_is_refused(triton, tmp_path):
    with pytest.raises(SetupError, match="set `tls = false`"):
        check({"url": triton.url, "tls": True}, tmp_path)


def test_a_server_that_is_down_refuses_nothing(guarded_triton, tmp_path):
    assert check(guarded_triton.settings | {"url": f"{HOST}:{free_port()}"}, tmp_path) is None


def test_a_call_with_headers_after_the_close_is_an_outage_and_no_crash():
    url = f"{HOST}:{free_port()}"
    endpoint = Endpoint(url, TritonConfig(url=[url], headers={KEY_HEADER: TRITON_KEY}))
    endpoint.close()
    with pytest.raises(Unavailable):
        endpoint.is_ready("double")
