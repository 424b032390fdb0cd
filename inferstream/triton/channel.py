"""The gRPC channel to one Triton server."""

import ssl
from pathlib import Path

import grpc

from inferstream.config.triton import TritonConfig, TritonTls

LARGEST_MESSAGE = 2**31 - 1
_OPTIONS = {
    # gRPC's own limit of 4 MiB is less than one large image.
    "grpc.max_send_message_length": LARGEST_MESSAGE,
    # Left alone, the wait before reconnecting grows to two minutes.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, how long connecting may take
    "grpc.max_reconnect_backoff_ms": 1000,
    # A channel that replaces a hung one must not be given the same connection.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
}


def open_channel(url: str, config: TritonConfig, largest_answer: int) -> grpc.Channel:
    """Raises `SetupError` if the files for TLS cannot be used."""
    options: list[tuple[str, int | str]] = list(_OPTIONS.items())
    options.append(("grpc.max_receive_message_length", min(largest_answer, LARGEST_MESSAGE)))
    if tls := config.tls_in_use:
        options += [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return grpc.secure_channel(url, _credentials(tls), options)
    return grpc.insecure_channel(url, options)


def _credentials(tls: TritonTls) -> grpc.ChannelCredentials:
    tls.context()  # With a bad file, gRPC would only fail each call.
    ca = tls.ca or ssl.get_default_verify_paths().cafile  # gRPC's own list lacks what an operator adds to the system's.
    files = ca, tls.key or tls.certificate, tls.certificate
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
