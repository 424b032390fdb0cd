"""The names of a model's classes, from its table or from a file."""

from typing import Any

import msgspec

from inferstream.codecs.shared.model_files import ModelFiles
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.names import unknown


class Labels:
    """Without any names, a class is called by its index."""

    def __init__(self, config: ModelConfig, *, keep_spaces: bool = False) -> None:
        self.names: list[str] = []
        self.is_multi_label = False
        if isinstance(config.labels, list):
            self.names = config.labels
        elif config.labels:
            self._read(ModelFiles("labels", config.labels, "config.json"), keep_spaces)
            if not keep_spaces:
                self.names = [" ".join(name.split()) for name in self.names]
        if config.labels is not None and not self.names:
            raise SetupError("labels: there are none; list the class names, or leave the key out")
        self._indexes: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indexes.setdefault(name, []).append(index)

    def _read(self, files: ModelFiles, keep_spaces: bool) -> None:
        if files.main.suffix.lower() not in (".json", ".yaml", ".yml"):
            lines = files.text(files.main).split("\n")
            self.names = list(filter(None, lines if keep_spaces else map(str.strip, lines)))
            return
        names = files.parse(files.main, Any)
        if isinstance(names, dict):
            self.is_multi_label = names.get("problem_type") == "multi_label_classification"
            names = names.get("id2label") or names.get("names") or names
        try:
            table = msgspec.convert(names, list[str | int] | dict[int, str | int], str_keys=True)
            self.names = [str(table[index]) for index in range(len(table))]
        except (msgspec.ValidationError, KeyError):
            raise SetupError(
                f"labels: {files.main} must hold a list of names, or names by index from 0 without gaps, "
                "alone or under `id2label` or `names`"
            ) from None
        if "" in self.names and files.main.suffix.lower() != ".json":
            raise SetupError(f"labels: class {self.names.index('')} has no name in {files.main}")

    def check_count(self, classes: int) -> None:
        """A variable count, -1, passes."""
        if self.names and classes not in (-1, len(self.names)):
            raise SetupError(
                f"labels: there are {len(self.names)}, from {self.names[0]!r} to {self.names[-1]!r}, "
                f"but the model has {classes} classes; give one name for each"
            )

    def __getitem__(self, index: int) -> str:
        if index < 0 or index >= len(self.names) > 0:
            raise ValueError(f"the model gave class {index}, and there are {len(self.names)} labels")
        return self.names[index] if self.names else str(index)

    def indexes(self, classes: list[str | int]) -> list[int]:
        """The classes that a request names."""
        found = []
        for name in classes:
            if name in self._indexes:
                found += self._indexes[str(name)]
            elif str(name).isdecimal() and int(name) < (len(self.names) or 2**31):
                found.append(int(name))
            else:
                raise ValueError(f"params: {unknown('class', name, self.names)}")
        return found
