"""The files that come with a model, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml  # type: ignore[import-untyped]

from inferstream.errors import SetupError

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
        """Reads JSON, or YAML with each value as the text that is written. A file that is not there counts as empty."""
        if path is None:
            return schema()
        try:
            if path.suffix.lower() in (".yaml", ".yml"):
                return msgspec.convert(yaml.load(self.text(path), yaml.BaseLoader), schema)
            return msgspec.json.decode(self.text(path), type=schema)
        except (msgspec.DecodeError, yaml.YAMLError) as error:
            raise SetupError(f"{self._key}: cannot read {path}: {error}") from error

    def json(self, name: str, schema: Any = dict[str, Any]) -> Any:
        return self.parse(self.find(name), schema)
