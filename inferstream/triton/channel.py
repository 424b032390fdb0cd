"""The gRPC channel to one Triton server."""

import ssl
from pathlib import Path
from typing import Any

import grpc

from inferstream.schemas.triton_config import TritonConfig, TritonTls

_OPTIONS = {
    # gRPC's own limit of 4 MiB is less than one large image.
    "grpc.max_send_message_length": 2**31 - 1,
    "grpc.max_receive_message_length": 2**31 - 1,
    # Left alone, the wait before reconnecting grows to two minutes.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, how long connecting may take
    "grpc.max_reconnect_backoff_ms": 1000,
    # A channel that replaces a hung one must not be given the same connection.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
}


def open_channel(url: str, config: TritonConfig) -> grpc.Channel:
    """Raises `SetupError` if the files for TLS cannot be used."""
    options: list[tuple[str, int | str]] = list(_OPTIONS.items())
    if tls := config.tls_in_use:
        options += [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        channel = grpc.secure_channel(url, _credentials(tls), options)
    else:
        channel = grpc.insecure_channel(url, options)
    return grpc.intercept_channel(channel, _Headers(config)) if config.headers else channel


def _credentials(tls: TritonTls) -> grpc.ChannelCredentials:
    tls.context()  # With a bad file, gRPC would only fail each call.
    ca = tls.ca or ssl.get_default_verify_paths().cafile  # gRPC's own list lacks what an operator adds to the system's.
    files = ca, tls.key or tls.certificate, tls.certificate
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


class _Headers(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):  # type: ignore[misc]
    """Triton has no other kinds of call. Call credentials would do this only over TLS, and with a thread a call."""

    def __init__(self, config: TritonConfig) -> None:
        self._metadata = tuple((name.lower(), str(value)) for name, value in config.headers.items())

    def intercept_unary_unary(self, proceed: Any, details: Any, request: Any) -> Any:
        return proceed(details._replace(metadata=(*self._metadata, *(details.metadata or ()))), request)

    intercept_stream_stream = intercept_unary_unary
