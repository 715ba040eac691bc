"""Making and copying arrays in the framework that a call came from."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantplan.elements import TRAITS, ElementKind
from quantplan.errors import UnsupportedError
from quantplan.frameworks import framework_of
from quantplan.operands import Operand


class Arrays(NamedTuple):
    """Whatever these put on a GPU goes on the framework's current stream, as the plan's kernels do."""

    allocator: Callable[[Operand, str], Callable[[], Any]]  # takes the device
    dense: Callable[[Any, ElementKind | None], Any]  # the array itself, if it is dense and of that type already


def torch_type(element: ElementKind) -> Any:
    return getattr(sys.modules["torch"], TRAITS[element].dtype.name)


def _numpy_allocator(operand: Operand, device: str) -> Callable[[], Any]:
    return partial(np.empty, operand.shape, TRAITS[operand.element].dtype)


def _numpy_dense(array: Any, element: ElementKind | None) -> Any:
    with np.errstate(over="ignore"):
        return np.require(array, TRAITS[element].dtype if element else None, ["C", "A"])


def _torch_allocator(operand: Operand, device: str) -> Callable[[], Any]:
    torch, shape, dtype = sys.modules["torch"], operand.shape, torch_type(operand.element)
    anywhere = partial(torch.empty, shape, dtype=dtype, device=(place := torch.device(device)))
    if device == "cpu":
        return anywhere
    # What torch's compiler allocates with takes half the time, but only serves the current GPU.
    strides = torch.empty(shape, device="meta").stride()
    here = partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return here
    return lambda: here() if torch._C._cuda_getDevice() == place.index else anywhere()


def _torch_dense(tensor: Any, element: ElementKind | None) -> Any:
    return (tensor.to(torch_type(element)) if element else tensor).resolve_neg().contiguous()


def _cupy_allocator(operand: Operand, device: str) -> Callable[[], Any]:
    cupy, dtype = sys.modules["cupy"], TRAITS[operand.element].dtype
    index = int(device.removeprefix("cuda:"))

    def allocate() -> Any:
        with cupy.cuda.Device(index):
            try:
                return cupy.empty(operand.shape, dtype)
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


def arrays_of(kind: type) -> Arrays | None:
    framework = framework_of(kind)
    return _BY_NAME.get(framework.name) if framework else None
