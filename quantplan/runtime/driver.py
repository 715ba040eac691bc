"""The CUDA driver: its errors, the GPUs and their contexts."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

from quantplan.runtime.errors import DriverError, UnsupportedError

INSTALL = 'install quantplan with its "cu13" extra, or with "cu12" for a driver older than 580'
_API_VERSION = 12000
_FIRST_WITH_GREEN_CONTEXTS = 12040
_LEGACY_STREAM = 1  # the default stream, by the handle that means it whatever a program was compiled with


class Gpu(NamedTuple):
    context: Any  # the primary one, which torch, CuPy, JAX and numba use too
    sm: int
    sm_count: int
    shared_bytes: int  # that a CTA may ask for
    model: str


@cache
def api() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnsupportedError(f"CUDA support is not installed ({error}): {INSTALL}") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise UnsupportedError('no NVIDIA driver was found: install one, or select for device="cpu"') from error
    if status:
        raise UnsupportedError(f'no GPU is usable ({status.name}): check nvidia-smi, or select for device="cpu"')
    return driver


def call(name: str, *arguments: Any) -> Any:
    """The result of a driver function, if it has one."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def native(name: str, *, may_wait: bool) -> Callable[..., int]:
    """A driver function that takes only ctypes pointers. The bindings' conversions take as long as a launch."""
    prototype = ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE  # the first lets go of the GIL
    return prototype(ctypes.c_int)(int(call("cuGetProcAddress", name.encode(), _API_VERSION, 0)))


def failure(name: str, status: int) -> DriverError:
    error = api().CUresult(status).name
    forked = ": a process forked after CUDA was used cannot use it" * (error == "CUDA_ERROR_NOT_INITIALIZED")
    return DriverError(f"{name} failed with {error}{forked}")


@cache
def version() -> int:
    """Such as 12040, for CUDA 12.4."""
    return int(call("cuDriverGetVersion"))


@cache
def gpu(index: int) -> Gpu:
    count = call("cuDeviceGetCount")
    if index >= count:
        raise UnsupportedError(f"there is no cuda:{index}: this process sees {count} GPU{'s' * (count != 1)}")
    device, names = call("cuDeviceGet", index), api().CUdevice_attribute
    wanted = "COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR MULTIPROCESSOR_COUNT MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
    major, minor, sm_count, shared_bytes = (
        call("cuDeviceGetAttribute", getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), device) for name in wanted.split()
    )
    model = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    return Gpu(call("cuDevicePrimaryCtxRetain", device), 10 * major + minor, sm_count, shared_bytes, model)


def describe(index: int) -> str:
    device = call("cuDeviceGet", index)
    name, (major, rest) = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(), divmod(version(), 1000)
    memory = call("cuDeviceTotalMem", device) / 2**30
    return f"{name}, sm_{gpu(index).sm}, {memory:.0f} GiB, driver for CUDA {major}.{rest // 10}"


def current_index() -> int:
    """The calling thread's GPU. A thread that has not used one starts on the first."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def index_of(address: int) -> int:
    """The GPU that holds an address."""
    return int(call("cuPointerGetAttribute", api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


def has_green_context(index: int) -> bool:
    """Whether the current context is a green one of GPU `index`, in which work must then be queued.

    It shares the primary context's memory and modules, but has its own SMs and its own default stream.
    """
    return (
        version() >= _FIRST_WITH_GREEN_CONTEXTS
        and bool(int(call("cuCtxGetCurrent")))
        and int(call("cuCtxGetDevice")) == index
        and bool(int(call("cuStreamGetGreenCtx", api().CUstream(_LEGACY_STREAM))))
    )


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make a GPU's primary context current, then put back whatever was."""
    call("cuCtxPushCurrent", gpu(index).context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def wait_for(producer: int, stream: int, index: int) -> None:
    """Have a stream of GPU `index` wait for what is now queued on the stream `producer`. The host does not wait."""
    producer, stream = producer or _LEGACY_STREAM, stream or _LEGACY_STREAM
    if producer == stream:
        return
    with nullcontext() if has_green_context(index) else on_gpu(index):
        if _is_capturing(stream) and not _is_capturing(producer):  # a graph cannot depend on work outside it
            return
        event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            call("cuEventRecord", event, api().CUstream(producer))
            call("cuStreamWaitEvent", api().CUstream(stream), event, 0)
        finally:
            call("cuEventDestroy", event)


def _is_capturing(stream: int) -> bool:
    return stream != _LEGACY_STREAM and int(call("cuStreamIsCapturing", api().CUstream(stream))) != 0
