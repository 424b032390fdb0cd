"""Topics in the configuration: their names, and where reading one starts."""

from datetime import UTC, date, datetime, time
from typing import Annotated

from msgspec import Meta

TOPIC_NAME = r"[A-Za-z0-9._-]{1,249}"
Topic = Annotated[str, Meta(pattern=f"^{TOPIC_NAME}$")]
Start = str | datetime | date


def read_start(start: Start) -> str | datetime:
    """Gives "earliest", "latest" or a time with its zone. A date is its first moment in UTC."""
    text = str(start).strip()
    if text.lower() in ("earliest", "latest"):
        return text.lower()
    try:
        if len(text) <= len("2027-01-31"):
            return datetime.combine(date.fromisoformat(text), time(), UTC)
        moment = datetime.fromisoformat(text)
    except ValueError:
        example = "2027-01-31T09:00:00Z"
        raise ValueError(f'`start` must be "earliest", "latest" or a time such as {example}, not {text!r}') from None
    if moment.tzinfo is None:
        raise ValueError(f"`start` has no time zone; write {moment.isoformat()}Z for UTC, or end it like +01:00")
    return moment
