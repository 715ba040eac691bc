"""The base of the modules, whose buffers hold exact data rather than floats to compute with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from quantplan.runtime.errors import InvalidProblemError

_WIDE = torch.float32, torch.float64


@contextmanager
def making_state() -> Iterator[None]:
    """Tensors made within can be trained through later, even if the caller is under `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def as_state(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if it has that type, safetensors can save it and autograd can keep it; or else such a copy."""
    with making_state():
        return tensor.to(dtype, copy=tensor.is_inference()).contiguous()


class KeepsBuffers(nn.Module):
    """A module whose buffers follow it to another device, but never to another type."""

    _transient: ClassVar[tuple[str, ...]] = ()  # attributes that copies and pickles leave behind

    def _metadata_buffers(self) -> dict[str, Tensor]:
        """The small buffers that say what state the module is in, as a new module has them. They are never garbage."""
        return {}

    def _kept(self) -> dict[str, Tensor]:
        """The tensors whose types are fixed."""
        return dict(self.named_buffers(recurse=False))

    def _buffer_type(self, name: str, own: Tensor) -> torch.dtype:
        """What a buffer should be, even if a loader has left it narrower."""
        return torch.float32 if is_narrow(own) else own.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        names = {id(buffer): name for name, buffer in self._kept().items()}

        def apply(tensor: Tensor) -> Tensor:
            if id(tensor) not in names:
                return fn(tensor)
            with making_state():
                result = fn(tensor)
                if result is tensor:
                    return tensor
                if (initial := self._metadata_buffers().get(names[id(tensor)])) is not None:  # `to_empty` would lose it
                    return (initial if tensor.is_meta else tensor).to(result.device)
                return result if result.dtype == tensor.dtype else tensor.to(result.device)

        applied: Self = super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return applied

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Only wide floats take another type, and `assign=True` leaves each buffer as a copy would."""
        fitted = {}
        for name, own in self._kept().items():
            if isinstance(given := state.get(prefix + name), Tensor):
                dtype = self._buffer_type(name, own)
                if given.dtype != dtype and not (given.is_floating_point() and dtype in _WIDE):
                    raise InvalidProblemError(f"{prefix}{name}: expected {dtype}, got {given.dtype}")
                fitted[prefix + name] = as_state(given, dtype)
        super()._load_from_state_dict({**state, **fitted}, prefix, *others)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in self._transient}


def is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def refuse_rounded(name: str, tensor: Tensor, dtype: torch.dtype = torch.float32) -> None:
    """For a buffer of that type, which a loader may have set itself."""
    if tensor.dtype != dtype and not (tensor.dtype in _WIDE and dtype.is_floating_point and dtype.itemsize > 1):
        raise InvalidProblemError(
            f"{name}: expected {dtype}, got {tensor.dtype}, which has lost its values: "
            "load with no dtype, and then call .to(dtype); or under mixed precision, use shardable(floats=False)"
        )
