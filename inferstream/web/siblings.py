"""What the processes of `--processes N` share, so that any of them can answer for all."""

import socket
from pathlib import Path
from typing import NamedTuple


class Sibling(NamedTuple):
    """One of those processes."""

    number: int
    """From 1 to `total`. A process that is started again keeps it."""
    total: int
    folder: Path
    listener: socket.socket
    is_restart: bool = False

    @property
    def report_file(self) -> Path:
        return self.folder / f"{self.number}.report"

    @property
    def others_reports(self) -> list[Path]:
        return [self._replace(number=n).report_file for n in range(1, self.total + 1) if n != self.number]

    @property
    def mistake_file(self) -> Path:
        return self.folder / f"{self.number}.mistake"
