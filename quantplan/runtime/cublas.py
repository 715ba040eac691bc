"""A panel's product by cuBLAS."""

import threading
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from quantplan.runtime import driver
from quantplan.runtime.cache import once
from quantplan.runtime.errors import DriverError
from quantplan.runtime.launch import Call, Execute, Panel, Words

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
_LONGEST_F32_SUM = 1536  # cuBLAS may add f32 terms in one chain, whose error would otherwise grow with k
_FACTORS = np.array([0, 1], np.float32)
_ZERO, _ONE = _FACTORS.ctypes.data, _FACTORS[1:].ctypes.data


class _Handle(NamedTuple):
    pointer: int
    lock: threading.Lock  # a handle remembers its stream and its workspace


def _api() -> Any:
    from nvmath.bindings import cublas

    return cublas


@cache
def absence() -> str | None:
    """Why cuBLAS cannot be used, if it cannot."""
    try:
        _api().get_property(0)
    except (ImportError, OSError, RuntimeError) as error:
        return f"cuBLAS is not installed ({str(error).splitlines()[0]}): {driver.INSTALL}"
    return None


def multiply(panel: Panel, scratch_start: int, scratch_bytes: int) -> Call:
    """If there is a bias, the output holds it already. cuBLAS gets a part of the workspace, so it allocates nothing."""
    return Call(partial(_prepare, panel, scratch_start, scratch_bytes))


def _open(index: int) -> _Handle:
    api = _api()
    with driver.on_gpu(index):
        try:
            pointer = api.create()
            api.set_math_mode(pointer, api.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        except api.cuBLASError as error:
            raise DriverError(f"cublasCreate failed with {error}") from error
    return _Handle(pointer, threading.Lock())


def _prepare(panel: Panel, scratch_start: int, scratch_bytes: int, word_names: tuple[str, ...], index: int) -> Execute:
    api, (handle, lock), pick = _api(), once(("cublas", index), partial(_open, index)), panel.addresses(word_names)
    dtype, m, n, k, first, last, transposed = panel
    kind, size, is_f32 = _TYPES[dtype.name], dtype.itemsize, dtype == np.float32
    compute = api.ComputeType.COMPUTE_32F_PEDANTIC if is_f32 else api.ComputeType.COMPUTE_32F  # never tf32
    turned, as_is, algorithm = api.Operation.T, api.Operation.N, api.GemmAlgo.DEFAULT
    order, pitch, step = (as_is, last - first, last - first) if transposed else (turned, k, 1)  # of the panel
    longest = _LONGEST_F32_SUM if is_f32 else k

    def execute(words: Words, stream: int, owners: object) -> None:
        activation, bias, output, workspace, activation_padding, output_padding = pick(words)
        try:
            with lock:
                api.set_stream(handle, stream)
                api.set_workspace(handle, workspace + scratch_start, scratch_bytes)
                for column in range(0, k, longest):  # column-major, so this is the transposed product
                    shape = last - first, m, min(longest, k - column)
                    a, b = (
                        (workspace + column * step * size, kind, pitch),
                        (activation + column * size, kind, k + activation_padding),
                    )
                    c = _ONE if bias or column else _ZERO, output + first * size, kind, n + output_padding
                    api.gemm_ex_64(handle, order, as_is, *shape, _ONE, *a, *b, *c, compute, algorithm)
        except api.cuBLASError as error:
            raise DriverError(f"cublasGemmEx failed with {error}") from error

    return execute
