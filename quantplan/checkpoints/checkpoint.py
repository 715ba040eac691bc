"""What an engine needs of a checkpoint, whatever its files are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from quantplan.torch import PackedLinear


class Checkpoint(ABC):
    """It reads a tensor only when asked for it, and then onto `device`. A *key* is a tensor's name in its files."""

    config: dict[str, Any]  # as in a `config.json`, but with no `quantization_config`
    generation_config: dict[str, Any] | None
    method: str | None  # its `quant_method`
    quantization: Mapping[str, Any] = MappingProxyType({})  # its `quantization_config`
    names: dict[str, str]  # for each key, what transformers calls that tensor
    dtype: torch.dtype  # of the model, unless another is asked for
    device: torch.device

    @property
    def unused(self) -> list[str]:
        """The config's keys and the ends of tensors' names by which another engine would quantize more than we do.

        They are scales for 4-bit activations or for the cache, say. It is complete once the layers have been read.
        """
        return []

    @abstractmethod
    def is_packed(self, keys: Mapping[str, str]) -> bool:
        """Tell whether one module is, given its keys by the ends of their names, such as `weight`."""

    @abstractmethod
    def tensor(self, key: str) -> Tensor: ...

    def unread(self, key: str) -> Any:
        """Return a stand-in for an engine that may join the tensor to others, pass over it or report it."""
        return torch.empty(0, device="meta")

    @abstractmethod
    def layer(self, prefix: str, name: str) -> PackedLinear:
        """Read the layer whose keys start with `prefix`. The model has it as `name`."""

    def decoded(self, keys: Mapping[str, str], name: str) -> dict[str, Tensor]:
        """Return the `weight` and any `bias` of a packed module that the model holds dense, such as a router."""
        return {end: self.tensor(key) for end, key in keys.items()}

    @abstractmethod
    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        """Read an MoE's experts, by the names that `PackedExperts` has for them. `keys` are as for `is_packed`."""
