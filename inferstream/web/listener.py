"""The listening socket. It is opened apart from the server, so that several processes can share it."""

import logging
import socket
from itertools import product

from inferstream.config.web import WebConfig
from inferstream.errors import SetupError

log = logging.getLogger(__name__)

DEFAULT_PORT = 6066


def reserve(config: WebConfig) -> socket.socket:
    """Takes the port. Connections to it are refused until `open_up`, rather than left to wait for a process to load."""
    is_v6 = ":" in config.host
    listener = socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET)
    if is_v6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
    # Reuse gets us past the closed connections of an earlier worker. But until we listen it lets others bind too.
    for port, reuses in product((DEFAULT_PORT, 0) if config.port is None else (config.port,), (False, True)):
        try:
            _allow_reuse(listener, reuses)
            listener.bind((config.host, port))
            _allow_reuse(listener, False)
            return listener
        except OSError as error:
            reason = error.strerror
    listener.close()
    raise SetupError(f"web: cannot listen on {config.host}:{port} ({reason}); set another `host` or `port`")


def open_up(listener: socket.socket) -> None:
    _allow_reuse(listener, True)
    listener.listen()


def announce(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Status at http://%s:%d/", f"[{host}]" if ":" in host else host, port)


def _allow_reuse(listener: socket.socket, is_allowed: bool) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_allowed)
