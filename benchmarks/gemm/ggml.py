"""ggml's `mul_mat` on the CPU, on the blocks as a GGUF file has them. It rounds the activations to int8."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from weakref import finalize

import gguf
import torch

from benchmarks.gemm.operands import Packed
from benchmarks.timing import Calls
from quantplan.runtime.threads import thread_count

_CONTEXT_BYTES = 2**20  # for a graph, and the headers of its tensors
_INT8_ERROR = 2e-2


class _InitParams(ctypes.Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


_SIGNATURES = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "get_data": (c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@cache
def _load(folder: Path) -> SimpleNamespace:
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    ggml = SimpleNamespace(
        **{name: ctypes.CFUNCTYPE(*of)((f"ggml_{name}", library)) for name, of in _SIGNATURES.items()}
    )
    ggml.backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(ggml.backend, thread_count())
    return ggml


def calls(folder: Path | None, packed: Packed, m: int) -> Calls:
    if folder is None:
        raise FileNotFoundError("--ggml was not given")
    x, y = packed.dense.x[:m], packed.dense.y[:m]
    products = [_product(_load(folder), packed.format, x, planes["weight"], y) for planes in packed.copies]
    call, output = products[0]
    call()
    ctypes.memmove(y.data_ptr(), output, y.nbytes)
    packed.check(y, _INT8_ERROR)
    return [call for call, _ in products]


def _product(
    ggml: SimpleNamespace, format: str, x: torch.Tensor, blocks: torch.Tensor, y: torch.Tensor
) -> tuple[Callable[[], object], int]:
    """A call on its own copies of the operands, and the address of its result."""
    context = ggml.init(_InitParams(_CONTEXT_BYTES + x.nbytes + blocks.nbytes + y.nbytes, None, False))

    def holding(data: torch.Tensor, kind: str, rows: int) -> int:
        tensor = ggml.new_tensor_2d(context, gguf.GGMLQuantizationType[kind], x.shape[1], rows)
        ctypes.memmove(ggml.get_data(tensor), data.data_ptr(), data.nbytes)
        return tensor

    output = ggml.mul_mat(context, holding(blocks, format, y.shape[1]), holding(x, "F32", len(x)))
    graph = ggml.new_graph(context)
    ggml.build_forward_expand(graph, output)
    call = partial(ggml.backend_graph_compute, ggml.backend, graph)
    finalize(call, ggml.free, context)
    return call, ggml.get_data(output)
