"""The files that come with a model, in a folder or on the Hugging Face hub, and its class names."""

import re
from pathlib import Path
from typing import Any

import msgspec

from inferstream.errors import SetupError
from inferstream.schemas.model_config import ModelConfig
from inferstream.schemas.names import unknown

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(?<!\.txt)(?<!\.json)(?<!\.yaml)(?<!\.yml)")


class ModelFiles:
    """The place that the configuration's `key` names: the file `main` itself, its folder, or a model on the hub."""

    def __init__(self, key: str, location: str, main: str) -> None:
        self._key, self._location = key, str(location)
        path = Path(location)
        self._folder = path if path.is_dir() else path.parent if path.exists() else None
        if not self._folder and not _HUB_NAME.fullmatch(self._location):
            raise SetupError(f"{key}: {location} is neither a file, a folder nor a hub model's owner/name")
        found = path if path.is_file() else self.find(main)
        if not found:
            raise SetupError(f"{key}: {location} has no {main}")
        self.main = found

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

        try:
            # What is cached is kept, so that a restart changes no result.
            cached = try_to_load_from_cache(self._location, name) or hf_hub_download(self._location, name)
        except Exception as error:  # Its HTTP client's errors share no base class with its own.
            # A mirror's 404 lacks the header by which the client knows a missing file.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if isinstance(error, RemoteEntryNotFoundError) or (isinstance(error, EntryNotFoundError) and status == 404):
                return None
            reason = str(error).strip().partition("\n")[0]
            raise SetupError(
                f"{self._key}: {self._location} is no file or folder, and the hub did not give its {name}: {reason}"
            ) from error
        return Path(cached) if isinstance(cached, str) else None

    def text(self, path: Path) -> str:
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise SetupError(f"{self._key}: cannot read {path} as UTF-8 text: {error}") from error

    def parse(self, path: Path | None, schema: Any = dict[str, Any]) -> Any:
        """Reads JSON or YAML. A file that is not there counts as empty."""
        if path is None:
            return schema()
        try:
            decode = msgspec.yaml.decode if path.suffix.lower() in (".yaml", ".yml") else msgspec.json.decode
            return decode(self.text(path), type=schema)
        except msgspec.DecodeError as error:
            raise SetupError(f"{self._key}: cannot read {path}: {error}") from error

    def json(self, name: str, schema: Any = dict[str, Any]) -> Any:
        return self.parse(self.find(name), schema)


class Labels:
    """The names of a model's classes. Without any, a class is called by its index."""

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
