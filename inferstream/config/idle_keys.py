"""Refuses the keys of a table that would do nothing."""

from msgspec import Struct
from msgspec.structs import fields


def check_needed(table: Struct, needed: str, *keys: str) -> None:
    """Raises ValueError if one of `keys` is set while `needed` is not."""
    if getattr(table, needed):
        return
    for field in fields(table):
        if field.name in keys and getattr(table, field.name) not in (field.default, {}):
            raise ValueError(f"`{field.name}` does nothing without `{needed}`; set that, or remove it")
