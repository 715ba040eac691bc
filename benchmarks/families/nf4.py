"""NF4, beside bitsandbytes where it is installed."""

from collections.abc import Iterator
from functools import cache

import torch

import quantplan as qp
from benchmarks.case import CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, random_inputs, torch_type
from quantplan.reference.nf4 import CODE_BOOK

try:
    import bitsandbytes
except ImportError:
    bitsandbytes = None

BLOCK = 64


@cache
def code_book(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(CODE_BOOK).to(device)


def decoded(codes: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
    indices = torch.stack([codes >> 4, codes & 15], -1).view(-1, BLOCK)
    return code_book(codes.device)[indices.int()] * absmax[:, None]


def quant_state(absmax: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype) -> object:
    return bitsandbytes.functional.QuantState(absmax, torch.Size(shape), code_book(absmax.device), BLOCK, "nf4", dtype)


def dequantize(element: str, shape: tuple[int, int], target: float) -> Case:
    desc = qp.Nf4DequantizeDescriptor(element=element, shape=shape)
    dtype = torch_type(desc.element)

    def formula(input: torch.Tensor, absmax: torch.Tensor) -> Tensors:
        return {"output": decoded(input, absmax).to(dtype)}

    def theirs(input: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
        return bitsandbytes.functional.dequantize_4bit(input.view(-1, 1), quant_state(absmax, shape, dtype))

    peers = {"bitsandbytes": theirs} if bitsandbytes else {}
    return Case(f"Nf4Dequantize to {element}", desc, formula, target, {}, random_inputs, peers, compiled=False)


def quantize(element: str, shape: tuple[int, int], target: float | None) -> Case:
    desc = qp.Nf4QuantizeDescriptor(element=element, shape=shape)

    def formula(input: torch.Tensor) -> Tensors:
        x, levels = input.view(-1, BLOCK).float(), code_book(input.device)
        absmax = x.abs().amax(1)
        codes = torch.bucketize(x * (1 / absmax[:, None]), (levels[:-1] + levels[1:]) / 2, out_int32=True)
        return {"absmax": absmax, "output": (codes[:, 0::2] << 4 | codes[:, 1::2]).to(torch.uint8)}

    def theirs(input: torch.Tensor) -> object:
        return torch.ops.bitsandbytes.quantize_4bit(input, BLOCK, "nf4", torch.uint8)

    peers = {"bitsandbytes": theirs} if bitsandbytes else {}
    how = {"peers": peers, "compiled": False, "uncaptured": ("bitsandbytes",)}
    return Case(f"Nf4Quantize from {element}", desc, formula, target, {"any": 1.03}, **how)


def gpu_cases() -> Iterator[Case]:
    for element in ("bf16", "f32"):
        yield dequantize(element, GPU_SHAPE, FULL)
        yield quantize(element, GPU_SHAPE, FULL)


def cpu_cases() -> Iterator[Case]:
    for element in ("f32", "bf16", "f16"):
        yield dequantize(element, CPU_SHAPE, 1.5)
        yield quantize(element, CPU_SHAPE, 1.5)
