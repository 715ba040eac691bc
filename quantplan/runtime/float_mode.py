"""IEEE arithmetic on the host, whatever the thread's float mode. Kernels see to their own."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LEAST_NORMAL, _NUDGE = sys.float_info.min, sys.float_info.epsilon / 8
_ENVIRONMENT_BYTES = 64  # more than any `fenv_t`


def _is_default() -> bool:
    """Whether subnormals are kept, and rounding is to nearest."""
    return _LEAST_NORMAL / 2 > 0.0 and 1.0 + _NUDGE == 1.0 == 1.0 - _NUDGE


def in_default_mode(function: Callable[P, T]) -> Callable[P, T]:
    """For work that outlives the call or has a guarantee, which `torch.set_flush_denormal` must not reach."""

    @wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _is_default() or os.name != "posix":
            return function(*arguments, **keywords)
        libc, callers = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        libc.fegetenv(callers)
        try:
            libc.fesetenv(getattr(libc, "_FE_DFL_ENV", ctypes.c_void_p(-1)))  # as macOS has it, or else Linux
            return function(*arguments, **keywords)
        finally:
            libc.fesetenv(callers)

    return guarded
