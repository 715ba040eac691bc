"""The tensors of some safetensors files."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.runtime.forking import lazy

_TYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_PINNED_BYTES = 2**25  # at a time


def _uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, which torch fills on all cores where the driver would use one."""
    copy, count = torch.empty_like(tensor, device=device), _PINNED_BYTES // tensor.itemsize
    for target, source in zip(copy.view(-1).split(count), tensor.view(-1).split(count), strict=True):
        target.copy_(source.pin_memory(), non_blocking=True)
    return copy


class Shards(Mapping[str, Tensor]):
    """The tensors of several files, each read when it is asked for."""

    def __init__(self, paths: Iterable[Path | str], device: torch.device | str = "cpu") -> None:
        self.device, self._files = torch.device(device), dict[str, Any]()
        for path in paths:
            try:  # on the CPU, pages that were mapped would count as memory beside their copy
                file = safe_open(path, "pt", backend="pread" if self.device.type == "cpu" else "mmap")
            except SafetensorError as error:
                raise InvalidProblemError(
                    f"{path}: expected a whole safetensors file, got one cut short or damaged: {error}"
                ) from None
            if repeated := self._files.keys() & file.keys():
                raise InvalidProblemError(f"{min(repeated)}: expected this tensor once, got it again in {path}")
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor if self.device.type == "cpu" else _uploaded(tensor, self.device)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def under(self, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`, without a look at the others, of which an MoE has thousands."""
        keys: list[str] = self._sorted
        return keys[bisect_left(keys, prefix) : bisect_left(keys, f"{prefix}\U0010ffff")]

    @lazy
    def _sorted(self) -> list[str]:
        return sorted(self._files)

    def unread(self, key: str) -> Any:
        return self._files[key].get_slice(key)

    def like(self, key: str) -> Tensor:
        """A tensor of its shape and type, on the meta device."""
        stored = self.unread(key)
        if (dtype := _TYPES.get(stored.get_dtype())) is None:
            raise UnsupportedError(f"{key}: expected a type that torch has, got {stored.get_dtype()}")
        return torch.empty(stored.get_shape(), dtype=dtype, device="meta")
