"""Making and copying arrays in the framework that a call came from."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from quantplan.interop import torch_private
from quantplan.interop.arrays import framework_of, is_torch_tensor
from quantplan.interop.elements import TRAITS, ElementKind, dtype_name
from quantplan.runtime.errors import UnsupportedError


class Arrays(NamedTuple):
    """Whatever these put on a GPU goes on the framework's current stream, as the plan's kernels do."""

    allocator: Callable[[tuple[int, ...], ElementKind, str], Callable[[], Any]]  # takes the device
    dense: Callable[[Any, ElementKind | None], Any]  # the array itself, if it is dense and of that type already


def torch_type(element: ElementKind) -> Any:
    return getattr(sys.modules["torch"], TRAITS[element].dtype.name)


def _numpy_allocator(shape: tuple[int, ...], element: ElementKind, device: str) -> Callable[[], Any]:
    return partial(np.empty, shape, TRAITS[element].dtype)


def _numpy_dense(array: Any, element: ElementKind | None) -> Any:
    with np.errstate(over="ignore"):
        return np.require(array, TRAITS[element].dtype if element else None, ["C", "A"])


def _torch_allocator(shape: tuple[int, ...], element: ElementKind, device: str) -> Callable[[], Any]:
    return torch_private.allocator(shape, torch_type(element), device)


def _torch_dense(tensor: Any, element: ElementKind | None) -> Any:
    return (tensor.to(torch_type(element)) if element else tensor).resolve_neg().contiguous()


def _cupy_allocator(shape: tuple[int, ...], element: ElementKind, device: str) -> Callable[[], Any]:
    cupy, dtype = sys.modules["cupy"], TRAITS[element].dtype
    index = int(device.removeprefix("cuda:"))

    def allocate() -> Any:
        with cupy.cuda.Device(index):
            try:
                return cupy.empty(shape, dtype)
            except (TypeError, ValueError) as error:
                raise UnsupportedError(f"CuPy has no {dtype.name} arrays: run a plan on a TensorRef") from error

    return allocate


def _cupy_dense(array: Any, element: ElementKind | None) -> Any:
    with array.device:
        return array.astype(TRAITS[element].dtype if element else array.dtype, "C", copy=False)


_BY_NAME = {
    "NumPy": Arrays(_numpy_allocator, _numpy_dense),
    "torch": Arrays(_torch_allocator, _torch_dense),
    "CuPy": Arrays(_cupy_allocator, _cupy_dense),
}


def saturated(array: Any, element: ElementKind) -> Any:
    """Clamp any framework's integers to the range of `element`, so that converting them cannot wrap them into it."""
    if (limits := _limits(array.dtype, element)) is None:
        return array
    if is_torch_tensor(array) and not array.dtype.is_signed:  # torch clamps no unsigned type but uint8
        signed = array.long()
        return signed.where(signed >= 0, limits[1]).clamp(*limits)
    return array.clip(*limits)


@cache
def _limits(dtype: Any, element: ElementKind) -> tuple[int, int] | None:
    name, target = dtype_name(dtype), TRAITS[element].dtype
    if target.kind != "i" or name not in ("uint32", "int64", "uint64") or np.can_cast(name, target):
        return None
    return max(np.iinfo(name).min, np.iinfo(target).min), np.iinfo(target).max


def arrays_of(kind: type) -> Arrays | None:
    framework = framework_of(kind)
    return _BY_NAME.get(framework.name) if framework else None


def mark_written(arrays: list[Any]) -> None:
    """As after torch's own `out=`, autograd then refuses a backward pass that needed the old values."""
    if tensors := [*filter(is_torch_tensor, arrays)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
