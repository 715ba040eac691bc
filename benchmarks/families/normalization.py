"""RMS normalization, with a residual added before it and quantization after it."""

from collections.abc import Iterator

import torch

import quantplan as qp
from benchmarks.case import CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors
from benchmarks.families import dynamic


def case(label: str, element: str, quantized: str, shape: tuple[int, int], target: float | None) -> Case:
    fields = {"element": element, "quantized": quantized, "shape": shape, **dynamic.BLOCKS[label]}
    desc = qp.RmsNormQuantizeDescriptor(with_residual=True, **fields)
    quantize = dynamic.formula(desc)

    def formula(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Tensors:
        h = (total := input + residual).float()
        return {"residual_output": total, **quantize(h * (h.square().mean(-1, True) + desc.eps).rsqrt() * weight)}

    name, margins = f"RmsNormQuantize {element} {quantized}, {label}", {"any": 1.0} if target else {}
    return Case(name, desc, formula, target, margins, agrees=dynamic.nearly_equal)


def gpu_cases() -> Iterator[Case]:
    for element in ("bf16", "f32"):
        for label, quantized in (("row", "s8"), ("row", "fp8e4m3"), ("group 128", "fp8e4m3")):
            yield case(label, element, quantized, GPU_SHAPE, FULL)


def cpu_cases() -> Iterator[Case]:
    yield from (case("row", element, "s8", CPU_SHAPE, None) for element in ("f32", "bf16"))
