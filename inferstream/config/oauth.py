"""Tokens for logging in to Kafka, from the user's provider, as each of the two Kafka libraries asks for them."""

import logging
import re
import threading
import time
import traceback
from functools import cache
from typing import NamedTuple

from inferstream.config import plugins
from inferstream.errors import SetupError, one_line

log = logging.getLogger(__name__)

_UNSTATED_SECONDS = 60
"""How long a token is taken to last if its provider does not say."""


class Token(NamedTuple):
    value: str
    expires_at: float
    extensions: dict[str, str]


class Tokens:
    """The OAUTHBEARER tokens of one `token_provider`, shared by all clients. Any thread may call it."""

    def __init__(self, provider: str) -> None:
        self._name, self._provide = provider, plugins.load("kafka.sasl.token_provider", provider)
        self._lock = threading.Lock()
        self._token, self._renew_at = Token("", 0, {}), 0.0

    def current(self) -> Token:
        """Renews a token halfway through its life, so the provider may be down for a while."""
        with self._lock:
            if (now := time.time()) >= self._renew_at:
                try:
                    self._token = self._fetch()
                    self._renew_at = (now + self._token.expires_at) / 2
                except SetupError as error:
                    if now >= self._token.expires_at:
                        raise
                    log.warning("%s; the last token is used until it expires", error)
                    self._renew_at = now + 1
            return self._token

    def for_librdkafka(self, _: str) -> tuple[str, float, str, dict[str, str]]:
        """It asks again only just before the expiry that it is told, so that is when we mean to renew."""
        token = self.current()
        return token.value, max(self._renew_at, time.time() + 1), "", token.extensions

    # These two are what kafka-python asks of a provider.

    def token(self) -> str:
        return self.current().value

    def extensions(self) -> dict[str, str]:
        return self.current().extensions

    def _fetch(self) -> Token:
        try:
            given = self._provide()
        except Exception as error:  # Its words may hold the secret that it was using.
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise _fault(f"{self._name} raised {type(error).__name__} at {frame.filename}:{frame.lineno}") from None
        match given:
            case str(value):
                token = Token(value, time.time() + _UNSTATED_SECONDS, {})
            case [str(value), int(expiry) | float(expiry), *rest] if all(type(item) is dict for item in rest):
                # Amazon's signer counts in milliseconds.
                token = Token(value, expiry / 1000 if expiry > 1e11 else expiry, rest[0] if rest else {})
            case _:
                raise _fault(f"{self._name} must return a token, (token, expiry) or (token, expiry, extensions)")
        if not re.fullmatch(r"[!-~]+", token.value):
            raise _fault(f"{self._name} returned an empty token, or one with spaces or line breaks")
        if token.expires_at <= time.time():
            raise _fault(f"{self._name} returned an expiry that has passed; it must be a Unix time, not a duration")
        return token


@cache
def tokens_of(provider: str) -> Tokens:
    return Tokens(provider)


def _fault(text: str) -> SetupError:
    return SetupError(f"kafka.sasl.token_provider: {one_line(text)}")
