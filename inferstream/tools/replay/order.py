"""What a replay is asked to do."""

import re
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from inferstream.config.models import ModelConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.names import unknown


class Order(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that all processes of one replay share, named and written as on the command line."""

    topic: tuple[str, ...] = ()
    source: tuple[str, ...] = ()
    partition: tuple[int, ...] = ()
    only: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
    from_offset: int | None = None
    until_offset: int | None = None
    model: str | None = None
    to: str | None = None

    def __str__(self) -> str:
        given = [(name.replace("_", "-"), getattr(self, name)) for name in self.__struct_fields__]
        options = [(name, item) for name, value in given for item in (value if type(value) is tuple else [value])]
        return " ".join(f"--{name} {item}" for name, item in options if item is not None) or "no options"


class Target(NamedTuple):
    """A model to run requests on, whichever they name."""

    lane: str
    table: str
    """Its name in the configuration."""
    model: ModelConfig

    @classmethod
    def parse(cls, text: str, config: Config, lane: str | None = None) -> "Target":
        """Reads `NAME[:VERSION]`."""
        versioned = None if text in config.models else re.fullmatch(r"(.+):([0-9]{1,18})", text)
        name = versioned[1] if versioned else text
        if name not in config.models:
            raise SetupError(f"{unknown('model', name, config.models)}; write NAME or NAME:3 for a [models.NAME] table")
        model = config.models[name]
        model = replace(model, triton_model=model.triton_model or name)
        return cls(lane or name, name, replace(model, version=int(versioned[2]), sha256=None) if versioned else model)
