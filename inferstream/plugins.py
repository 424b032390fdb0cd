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
        return runpy.run_path(module)[attribute] if module.endswith(".py") else resolve_name(name)
    except Exception as error:
        raise SetupError(f"{key}: cannot load {name}: {type(error).__name__}: {error}") from error
