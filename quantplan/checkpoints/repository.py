"""Finding a checkpoint's files, in a folder or on the hub."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from quantplan.runtime.errors import InvalidProblemError

HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"


class MissingFileError(InvalidProblemError): ...


class Repository(NamedTuple):
    """A folder or a hub name, and the `HUB_OPTIONS` with which its files are fetched."""

    name: str
    options: Mapping[str, Any]

    def file(self, name: str) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InvalidProblemError(f"{name}: expected a file within {self.name}")
        if (folder := Path(self.name)).is_dir() or self.name.startswith((".", "/")):  # no hub name starts so
            if (path := folder / (self.options.get("subfolder") or "") / name).is_file():
                return path
            got = "none" if folder.is_dir() else "no such folder"
            raise MissingFileError(f"{name}: expected this file in {self.name}, got {got}")
        try:
            return Path(hf_hub_download(self.name, name, **self.options))
        except (EntryNotFoundError, OSError, ValueError) as error:
            raise MissingFileError(f"{name}: expected this file in {self.name}: {error}") from error

    def json(self, name: str) -> dict[str, Any] | None:
        """Return the object in a file that need not be there."""
        try:
            path = self.file(name)
        except MissingFileError:
            return None
        try:
            return dict(json.loads(path.read_text("utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise InvalidProblemError(f"{path}: expected a JSON object: {error}") from None
