"""Decoding every GGUF format."""

from collections.abc import Iterator
from functools import cache
from math import prod

import numpy as np
import torch

import quantplan as qp
from benchmarks.case import CPU_SHAPE, GPU_SHAPE, Case, Tensors, torch_type
from quantplan.reference.gguf import decode, plausible_blocks

PERIOD = 1021  # blocks before the data repeats: the `gguf` package takes seconds to check a whole tensor


@cache
def _pattern(format: qp.GgufBlockFormat) -> np.ndarray:
    return plausible_blocks(np.random.default_rng(0), format, PERIOD)


def _repeated(pattern: np.ndarray, blocks: int, device: torch.device | str) -> torch.Tensor:
    return torch.from_numpy(pattern).to(device).view(PERIOD, -1).repeat(blocks // PERIOD + 1, 1)[:blocks]


def random_blocks(format: qp.GgufBlockFormat, weights: int, device: str) -> torch.Tensor:
    return _repeated(_pattern(format), weights // format.block_size, device)


def decoded(format: qp.GgufBlockFormat, blocks: torch.Tensor) -> torch.Tensor:
    """The f32 weights of what `random_blocks` gave."""
    return _repeated(decode(format, _pattern(format)), len(blocks), blocks.device)


def case(format: qp.GgufBlockFormat, element: str, shape: tuple[int, int], target: float, **more: object) -> Case:
    desc = qp.GgufDequantizeDescriptor(format=format, element=element, shape=shape)

    def inputs(plan: qp.Plan) -> Tensors:
        return {"input": random_blocks(format, prod(shape), plan.device)}

    def formula(input: torch.Tensor) -> Tensors:
        return {"output": decoded(format, input).to(torch_type(desc.element))}

    return Case(f"{format} to {element}", desc, formula, target, inputs=inputs, compiled=False, eager=False, **more)


def _is_intricate(format: qp.GgufBlockFormat) -> bool:
    return format.startswith(("IQ", "TQ"))


def gpu_cases() -> Iterator[Case]:
    for element in ("bf16", "f32"):
        for format in qp.GgufBlockFormat:
            yield case(format, element, GPU_SHAPE, 0.75 if _is_intricate(format) else 0.85)


def cpu_cases() -> Iterator[Case]:
    for format in qp.GgufBlockFormat:
        target = 4 if _is_intricate(format) else 1.5
        peer = "NumPy" if format in ("Q8_1", "Q8_K") else "gguf"
        yield case(format, "f32", CPU_SHAPE, target, peers={peer: lambda input, f=format: decode(f, input.numpy())})
        for element in ("bf16", "f16"):
            yield case(format, element, CPU_SHAPE, target)
