"""Callers' data, made fit to show."""

import json
from typing import Any

from msgspec.msgpack import Ext


def for_json(value: Any) -> Any:
    """What was decoded from MessagePack, with text for the keys and extension types that JSON lacks."""
    if isinstance(value, dict):
        return {key if isinstance(key, str | bytes) else str(key): for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(for_json, value))
    return {"extension": value.code, "data": bytes(value.data)} if isinstance(value, Ext) else value


def printable(text: str) -> str:
    """Text that can neither steer a terminal nor start a line. Its escapes are JSON's, so JSON stays JSON."""
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
