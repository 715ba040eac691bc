"""Finding a checkpoint's files, in a folder or on the hub."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from quantplan.runtime.errors import InvalidProblemError

HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token", "tqdm_class"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class MissingFileError(InvalidProblemError): ...


class Repository(NamedTuple):
    """A folder or a hub name, and the `HUB_OPTIONS` with which its files are fetched."""

    name: str
    options: Mapping[str, Any]

    def file(self, name: str) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InvalidProblemError(f"{name}: expected a file within {self.name}")
        if self._is_local:
            if (path := Path(self.name, self.options.get("subfolder") or "", name)).is_file():
                return path
            raise self.missing(name)
        try:
            return Path(hf_hub_download(self.name, name, **self.options))
        except EntryNotFoundError as error:
            raise self.missing(name) from error
        except (OSError, ValueError) as error:  # the file may well exist, so it must not be passed over
            cause = type(error).__name__
            raise InvalidProblemError(
                f"{self.name}: expected a folder, or a repository that the hub serves, got neither: {cause} for {name}"
            ) from error

    def missing(self, name: str) -> MissingFileError:
        if Path(self.name).is_dir():
            return MissingFileError(f"{name}: expected this file in {self.name}, got none")
        hub = "" if self._is_local else ", and no such file from the hub"
        return MissingFileError(f"{self.name}: expected a model with {name}, got no such folder{hub}")

    @property
    def _is_local(self) -> bool:
        return Path(self.name).exists() or not _HUB_NAME.fullmatch(self.name)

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
