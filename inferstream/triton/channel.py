"""The gRPC channel to one Triton server."""

import grpc

from inferstream.schemas.triton_config import TritonConfig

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
    return grpc.insecure_channel(url, list(_OPTIONS.items()))
