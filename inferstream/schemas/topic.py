"""Topics in the configuration: their names, and where reading one starts."""

from datetime import date, datetime
from typing import Annotated

from msgspec import Meta

from inferstream.schemas.times import parse_time

TOPIC_NAME = r"[A-Za-z0-9._-]{1,249}"
Topic = Annotated[str, Meta(pattern=f"^{TOPIC_NAME}$")]
Start = str | datetime | date


def read_start(start: Start, now: float = 2**32) -> str | int:
    """Gives "earliest", "latest" or a Unix time in ms. A time such as "2h" is counted back from `now`."""
    text = str(start).strip()
    try:
        return text.lower() if text.lower() in ("earliest", "latest") else parse_time(text, now)
    except ValueError as error:
        raise ValueError(f'`start` is "earliest", "latest" or a time, but {error}') from None
