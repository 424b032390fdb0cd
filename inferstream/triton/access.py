"""Tells a Triton that will not have us from one that is down. gRPC reports both as unavailable."""

import re

from tritonclient.grpc import service_pb2

from inferstream.config.connection_errors import triton_obstacle
from inferstream.config.triton import TritonConfig
from inferstream.errors import SetupError, one_line
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError, Unavailable

_DENIED = re.compile(r"(?i)is restricted|unauthenticated|unauthori[sz]ed|access denied|forbidden|status: 40[13]")


def check_access(endpoint: Endpoint, config: TritonConfig) -> None:
    """Raises `SetupError` if a certificate or a header is at fault, which waiting would not cure."""
    try:
        # Triton can restrict inference alone. A call that names no model runs nothing.
        endpoint.rpc("ModelInfer", service_pb2.ModelInferRequest(), 2)
    except Unavailable as error:
        if refusal := explain(endpoint.url, config, one_line(error)):
            raise SetupError(refusal) from None
    except TritonError:
        pass


def explain(url: str, config: TritonConfig, failure: str) -> str | None:
    """The cause and remedy of a failed call, unless it may be an outage."""
    if "failed to connect" not in failure:
        is_denied = _DENIED.search(failure)
        return f"Triton at {url} refused the call ({failure}); check `triton.headers`" if is_denied else None
    if "Connection refused" in failure or "/" in url:  # down, or no host and port
        return None
    found = triton_obstacle(config, url)
    return f"Triton at {url} {found.text}" if found and found.is_certain else None
