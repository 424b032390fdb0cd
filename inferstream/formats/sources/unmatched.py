"""Finds a source's misspelt paths, where no error would: the id has a default, and `keep` and `missing` allow gaps."""

import logging
from typing import Any

from inferstream.config.sources import SourceConfig
from inferstream.formats.sources.event_fields import Fields

log = logging.getLogger(__name__)

_SAMPLE = 100
"""How many events may lack a feature that has a stand-in before that is news."""


class UnmatchedPaths:
    """Is shown a source's first events, and warns once of each path that none of them has."""

    def __init__(self, name: str, source: SourceConfig, fields: Fields) -> None:
        self._name, self._fields, self._seen = name, fields, 0
        keys = {"input": list(source.stand_ins), "keep": source.keep, "id": [source.id] if source.id else []}
        self.paths = {path: key for key, paths in keys.items() for path in paths}
        """Those that are still looked for, each with the key that names it."""

    def see(self, event: Any) -> None:
        self._seen += 1
        self.paths = {path: key for path, key in self.paths.items() if not self._fields.has(event, path)}
        if self._seen == _SAMPLE:
            self.report()

    def report(self) -> None:
        due = {path: key for path, key in self.paths.items() if self._seen >= (_SAMPLE if key == "input" else 1)}
        for path, key in due.items():
            message = "sources.%s.%s: the path %r has matched no event, of %d so far; is it optional, or misspelt?"
            log.warning(message, self._name, key, path, self._seen)
            del self.paths[path]
