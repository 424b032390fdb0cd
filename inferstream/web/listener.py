"""The listening socket. It is opened apart from the server, so that several processes can share it."""

import logging
import socket

from inferstream.errors import SetupError
from inferstream.schemas.web_config import WebConfig

log = logging.getLogger(__name__)

DEFAULT_PORT = 6066


def listen(config: WebConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    for port in (DEFAULT_PORT, 0) if config.port is None else (config.port,):
        try:
            return socket.create_server((config.host, port), family=family, backlog=1024)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
    raise SetupError(f"web: cannot listen on {config.host}:{port} ({reason}); set another `host` or `port`")


def announce(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Status at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
