"""Other libraries' streams, as the driver's handles."""

import sys
from numbers import Integral
from typing import Any

from quantplan.runtime.errors import InvalidProblemError


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch, CuPy, numba or cuda-core stream, or for a handle."""
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream).__module__ == "torch" and hasattr(stream, "stream_id") and stream.device.type == "cuda":
        parts = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return int(sys.modules["torch"].cuda.Stream(**parts).cuda_stream)  # `torch.accelerator`'s, for any device
    if type(stream).__module__.startswith("cupy") and hasattr(stream, "ptr"):
        return int(stream.ptr)
    is_handle = isinstance(stream, Integral) or type(stream).__name__ in ("CUstream", "cudaStream_t")
    if not is_handle or isinstance(stream, bool) or not 0 <= int(stream) < 2**64:
        raise InvalidProblemError(f"stream: expected a CUDA stream or its handle, got {stream!r}")
    return int(stream)
