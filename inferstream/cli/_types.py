"""Types for the options and arguments of commands."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

import click

T = TypeVar("T")


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Shows the message of a ValueError. By itself, click only repeats the value."""

    @wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert
