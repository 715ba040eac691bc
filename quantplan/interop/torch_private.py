"""The private helpers of torch that we use. Each saves only host time, and has a public way to fall back on."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

GUARDS = "_C._dynamo.guards.TensorGuards"
EMPTY = "_C._dynamo.guards._empty_strided_cuda"
STREAM = "_C._cuda_getCurrentRawStream"


def _helper(path: str) -> Any:
    try:
        return attrgetter(path)(sys.modules["torch"])
    except AttributeError:
        return None


def same_forms(*tensors: Any) -> Callable[..., bool] | None:
    """A test that as many other tensors have these ones' types, shapes, dtypes, devices and strides."""
    guards = _helper(GUARDS)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def stream_getter() -> Callable[[int], int]:
    """From a GPU's index to the handle of its current stream."""
    return _helper(STREAM) or (lambda index: sys.modules["torch"].cuda.current_stream(index).cuda_stream)


def allocator(shape: tuple[int, ...], dtype: Any, device: str) -> Callable[[], Any]:
    torch, empty = sys.modules["torch"], _helper(EMPTY)
    anywhere = partial(torch.empty, shape, dtype=dtype, device=(place := torch.device(device)))
    if device == "cpu" or not empty:
        return anywhere
    # What torch's compiler allocates with takes half the time, but only serves the current GPU.
    here = partial(empty, shape, torch.empty(shape, device="meta").stride(), dtype)
    if torch.cuda.device_count() == 1:
        return here
    return lambda: here() if torch.cuda.current_device() == place.index else anywhere()
