"""Loads the user's own code that the configuration names."""

import runpy
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from inferstream.errors import SetupError


def load(key: str, name: str) -> Any:
    """Loads `module:attribute` or `./file.py:attribute`, which the configuration has under `key`."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise SetupError(f"{key}: expected module:name or ./file.py:name, not {name!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # An installed command, unlike `python -m`, does not look there.
    try:
        if not module.endswith(".py"):
            return resolve_name(name)
        defined = runpy.run_path(module)
    except Exception as error:
        raise SetupError(f"{key}: cannot load {name}: {type(error).__name__}: {error}") from error
    if attribute not in defined:
        names = ", ".join(name for name, value in defined.items() if callable(value))
        raise SetupError(f"{key}: {module} has no {attribute!r}; it has {names or 'no class or function'}")
    return defined[attribute]
