"""What `load` needs of a checkpoint, whatever its files are."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.packed import PackedLinear

HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


class Repository(NamedTuple):
    """A folder or a hub name, and the options with which transformers fetches its files."""

    name: str
    options: Mapping[str, Any]

    def file(self, name: str) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InvalidProblemError(f"{name}: expected a file within {self.name}")
        if self.name.startswith((".", "/")) and not Path(self.name).exists():  # no hub name starts so
            raise MissingFileError(f"{name}: expected this file in {self.name}, got no such folder")
        try:
            found = cached_file(self.name, name, **self.options)
        except (OSError, ValueError) as error:
            raise MissingFileError(f"{name}: expected this file in {self.name}: {error}") from error
        if found is None:  # as for a folder's config
            raise MissingFileError(f"{name}: expected this file in {self.name}, got none")
        return Path(found)

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a file that need not be there."""
        try:
            path = self.file(name)
        except MissingFileError:
            return None
        try:
            return dict(json.loads(path.read_text("utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise InvalidProblemError(f"{path}: expected a JSON object: {error}") from None


class MissingFileError(InvalidProblemError): ...


class Checkpoint(ABC):
    """It reads a tensor only when asked for it, and then onto `device`. A *key* is a tensor's name in its files."""

    config: Any  # with no `quantization_config`
    generation_config: Any
    method: str | None  # its `quant_method`
    dtype: torch.dtype  # of the model, unless another is asked for
    device: torch.device

    @abstractmethod
    def keys(self, model: Any) -> dict[str, str]:
        """Each key, and its name in `model`, as far as that has the module that it belongs to."""

    @abstractmethod
    def is_packed(self, keys: Mapping[str, str]) -> bool:
        """Of one module, given its keys by the ends of their names, such as `weight`."""

    @abstractmethod
    def tensor(self, key: str) -> Tensor: ...

    def unread(self, key: str) -> Any:
        """For `from_pretrained`, which may join it to others, pass over it or report it."""
        return torch.empty(0, device="meta")

    @abstractmethod
    def layer(self, prefix: str, name: str) -> PackedLinear:
        """From the keys that start with `prefix`. The model has it as `name`."""

    @abstractmethod
    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        """Of a mixture, by the names that `PackedExperts` has for them. `keys` are as for `is_packed`."""
