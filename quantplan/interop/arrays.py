"""Each framework's arrays, read in place. No framework is imported: its objects bring it along."""

import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from quantplan.interop import torch_private
from quantplan.interop.elements import TRAITS, dtype_name
from quantplan.interop.tensor_ref import TensorRef
from quantplan.interop.torch_tensors import vet_memory
from quantplan.runtime import driver
from quantplan.runtime.errors import InvalidProblemError, QuantPlanError, UnsupportedError

HOST = -1
_DLPACK_HOST, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13
_DLPACK_DEFAULT_STREAM = 1  # DLPack has no stream 0


class Form(NamedTuple):
    """All that a plan checks of an array but its address. Readers make plain tuples like it, which is quicker."""

    shape: tuple[int, ...]
    dtype: str  # NumPy's name
    place: int | str  # a GPU's index, `HOST`, or the name of another device
    strides: tuple[float, ...] | None  # in elements; `None` if the array is known to be dense
    writable: bool


View: TypeAlias = tuple[int, tuple[Any, ...], object]  # the address, the form, and what keeps the memory alive


class Framework(NamedTuple):
    name: str
    view: Callable[[Any, int], View]  # takes the array and the stream that will use it
    current_stream: Callable[[Any], int] | None = None


class _DtypeNames(dict[Hashable, str]):
    def __missing__(self, dtype: Hashable) -> str:
        self[dtype] = dtype_name(dtype)
        return self[dtype]


_names = _DtypeNames()


def _in_elements(strides: tuple[int, ...] | None, dtype: np.dtype[Any]) -> tuple[float, ...] | None:
    return strides and tuple(stride / (dtype.itemsize or 1) for stride in strides)


def _view_numpy(array: Any, stream: int) -> View:
    flags = array.flags
    strides = None if flags.c_contiguous else _in_elements(array.strides, array.dtype)
    return array.ctypes.data, (array.shape, _names[array.dtype], HOST, strides, flags.writeable), array


def _view_masked(array: Any, stream: int) -> View:
    if np.ma.is_masked(array):
        raise UnsupportedError("a mask would be ignored: call filled(), or pass the array's data")
    return _view_numpy(array, stream)


def _view_torch(tensor: Any, stream: int) -> View:
    vet_memory(tensor)
    if tensor.is_neg():
        raise UnsupportedError("a lazily negated tensor has other values than its memory: call resolve_neg()")
    place = tensor.get_device() if tensor.is_cuda else HOST if tensor.is_cpu else str(tensor.device)
    strides = None if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), (tensor.shape, _names[tensor.dtype], place, strides, True), tensor


def _torch_stream(tensor: Any) -> int:
    return torch_private.stream_getter()(tensor.get_device()) if tensor.is_cuda else 0


def _view_cupy(array: Any, stream: int) -> View:
    strides = None if array.flags.c_contiguous else _in_elements(array.strides, array.dtype)
    return array.data.ptr, (array.shape, _names[array.dtype], array.data.device_id, strides, True), array


def _cupy_stream(array: Any) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr)


def _view_cuda_array(array: Any, stream: int) -> View:
    interface = array.__cuda_array_interface__
    address, read_only = interface["data"]
    if interface.get("mask") is not None:
        raise UnsupportedError("a mask would be ignored: pass an array that has none")
    dtype = np.dtype(getattr(array, "dtype", interface["typestr"]))
    place = driver.index_of(address) if address else driver.current_index()
    if address and interface.get("stream") is not None:
        driver.wait_for(interface["stream"], stream, place)
    form = interface["shape"], _names[dtype], place, _in_elements(interface.get("strides"), dtype), not read_only
    return address or 0, form, array


def _as_numpy(array: Any) -> Any:
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError):  # NumPy's DLPack has no bf16 or FP8, but `__array__` may give ml_dtypes'
        if not hasattr(array, "__array__"):
            raise
        return np.asarray(array, copy=False)


def _view_dlpack(array: Any, stream: int) -> View:
    kind, index = array.__dlpack_device__()
    if kind in (_DLPACK_HOST, _DLPACK_PINNED):
        return _view_numpy(_as_numpy(array), stream)
    if kind not in (_DLPACK_CUDA, _DLPACK_MANAGED):
        raise InvalidProblemError(f"expected an array on the CPU or a CUDA GPU, got one of DLPack device type {kind}")
    from cuda.core.utils import StridedMemoryView

    view = StridedMemoryView.from_dlpack(array, stream_ptr=stream or _DLPACK_DEFAULT_STREAM)
    immutable = view.readonly or type(array).__module__.startswith("jax")  # JAX's export does not say so itself
    return view.ptr, (view.shape, _names[view.dtype], index, view.strides, not immutable), view


def _view_ref(ref: TensorRef, stream: int) -> View:
    kind, _, index = ref.device.partition(":")
    place = int(index) if kind == "cuda" else HOST if kind == "cpu" else ref.device
    strides = ref.strides or ()  # never `None`, so that a closer look checks its byte length
    return ref.pointer, (ref.shape, _names[TRAITS[ref.element].dtype], place, strides, True), ref


def _find_framework(kind: type) -> Framework | None:
    """How to read objects of a type, or `None` if they are not arrays."""
    ancestry = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if issubclass(kind, TensorRef):
        return Framework("TensorRef", _view_ref)
    if issubclass(kind, np.ndarray):
        return Framework("NumPy", _view_masked if hasattr(kind, "mask") else _view_numpy)
    if "torch.Tensor" in ancestry:
        return Framework("torch", _view_torch, _torch_stream)
    if "cupy.ndarray" in ancestry:
        return Framework("CuPy", _view_cupy, _cupy_stream)
    if hasattr(kind, "__dlpack__") and not any(name.startswith("numba") for name in ancestry):
        return Framework("DLPack", _view_dlpack)
    return Framework("CUDA array", _view_cuda_array) if hasattr(kind, "__cuda_array_interface__") else None


framework_of: Callable[[type], Framework | None] = cache(_find_framework)


def shape_of(value: Any) -> tuple[int, ...]:
    """Empty for what is no array."""
    if (shape := getattr(value, "shape", None)) is None and (framework := framework_of(type(value))):
        shape = framework.view(value, 0)[1][0]
    return shape or ()


def is_torch_tensor(value: object) -> bool:
    framework = framework_of(type(value))
    return framework is not None and framework.name == "torch"


def refusal(name: str, array: object, error: Exception) -> QuantPlanError:
    """What to raise if reading the argument `name` failed."""
    if isinstance(error, QuantPlanError):
        return type(error)(f"{name}: {error}")
    return UnsupportedError(f"{name}: this {type(array).__name__} cannot be read in place: {error}")
