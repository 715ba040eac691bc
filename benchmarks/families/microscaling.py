"""MXFP8, MXFP4 and NVFP4, beside torchao's casts."""

from collections.abc import Iterator
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize

import quantplan as qp
from benchmarks.case import CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, equal, torch_type

CODES = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
FORMATS = *CODES, "nvfp4"


def encode(format: str, x: torch.Tensor) -> Tensors:
    if format == "nvfp4":
        return dict(zip(("scale", "output"), nvfp4_quantize(x), strict=True))
    scale, codes = to_mx(x, CODES[format], 32)
    return {"scale": scale.view(torch.uint8), "output": codes}


def nearly_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """On a GPU, torch divides by 6 through the reciprocal, which now and then moves a scale and its codes."""
    return bool((actual.view(torch.uint8).flatten() != expected.view(torch.uint8).flatten()).float().mean() < 0.02)


def cases(
    shape: tuple[int, int], elements: tuple[str, ...], target: float, margins: dict[str, float]
) -> Iterator[Case]:
    for format in FORMATS:
        for element in elements:
            fields = {"format": format, "element": element, "shape": shape}
            yield quantize(qp.MxQuantizeDescriptor(**fields), target, margins)
            yield dequantize(qp.MxDequantizeDescriptor(**fields), target, margins)


def quantize(desc: Any, *targets: Any) -> Case:
    def formula(input: torch.Tensor) -> Tensors:
        return encode(desc.format, input.float() if desc.element == "f16" else input)

    agrees = nearly_equal if desc.format == "nvfp4" else equal
    return Case(f"MxQuantize {desc.element} {desc.format}", desc, formula, *targets, agrees=agrees)


def dequantize(desc: Any, *targets: Any) -> Case:
    dtype = torch_type(desc.element)

    def inputs(plan: qp.Plan) -> Tensors:
        stored = encode(desc.format, torch.randn(desc.shape, dtype=torch.bfloat16, device=plan.device))
        return {"input": stored["output"], "scale": stored["scale"]}

    def formula(input: torch.Tensor, scale: torch.Tensor) -> Tensors:
        if desc.format == "nvfp4":
            return {"output": NVFP4Tensor(input, scale, 16, dtype).dequantize(dtype)}
        return {"output": to_dtype(input, scale.view(torch.float8_e8m0fnu), CODES[desc.format], 32, dtype)}

    return Case(f"MxDequantize {desc.element} {desc.format}", desc, formula, *targets, inputs)


def gpu_cases() -> Iterator[Case]:
    return cases(GPU_SHAPE, ("bf16", "f32"), FULL, {"any": 1.03})


def cpu_cases() -> Iterator[Case]:
    return cases(CPU_SHAPE, ("f32", "bf16", "f16"), 1.5, {})
