"""Computed scales, and quantization fused with a gated activation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, relu, silu

import quantplan as qp
from benchmarks.case import AWKWARD, CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, equal, random_inputs
from benchmarks.families.affine import KINDS, TOKEN, awkward_kinds, blocked, to_codes

ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh"), "relu": relu}
BLOCKS = {
    "row": TOKEN,
    **{label: fields for label, fields in KINDS.items() if label != "channel"},
    "column group 128": {"kind": "per_group", "axis": 0, "group_size": 128},
}


def divide(x: torch.Tensor, number: float) -> torch.Tensor:
    """Exactly, where `x / number` would multiply by the reciprocal."""
    return x / torch.full((), number, device=x.device)


def formula(desc: Any) -> Callable[..., Tensors]:
    data_shape, scale_shape = blocked(desc)
    axes = [axis for axis, extent in enumerate(scale_shape) if extent == 1 != data_shape[axis]]
    asymmetric = getattr(desc, "mode", None) == "asymmetric"

    def scales_of(x: torch.Tensor) -> Tensors:
        if not asymmetric:
            return {"scale": divide(x.abs().amax(axes, keepdim=True), desc.q_max or 448)}
        low, high = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
        scale = divide(high - low, desc.q_max - desc.q_min)
        return {"scale": scale, "zero_point": (desc.q_min - low / scale).round().int()}

    def compute(input: Any = None, gate: Any = None, up: Any = None, scale: Any = None) -> Tensors:
        x = input.float() if gate is None else ACTIVATIONS[desc.activation](gate.float()) * up.float()
        x = x.view(data_shape)
        scales = scales_of(x) if scale is None else {}
        if isinstance(desc, qp.ComputeScaleDescriptor):
            return scales
        steps = x / (scales["scale"] if scales else scale.view(scale_shape))
        return scales | {"output": to_codes(desc, steps, scales.get("zero_point", 0))}

    return compute


def nearly_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Two sound activations differ in their last bits, and so now and then by a code."""
    actual, expected = actual.float(), expected.float().view(actual.shape)
    return bool((~torch.isclose(actual, expected, rtol=1e-5, atol=0)).float().mean() < 1e-3)


def halves(plan: qp.Plan) -> Tensors:
    inputs = random_inputs(plan)
    return inputs | dict(zip(("gate", "up"), torch.cat([inputs["gate"], inputs["up"]], -1).chunk(2, -1), strict=True))


def case(op: str, label: str, element: str, quantized: str, target: float | None, fields: dict[str, Any]) -> Case:
    mode = {"mode": "asymmetric"} if quantized[0] == "u" else {}
    desc = getattr(qp, f"{op}Descriptor")(element=element, quantized=quantized, **mode, **fields)
    inputs, agrees = (halves, nearly_equal) if op == "GatedQuantize" else (random_inputs, equal)
    margins = {"any": 1.1 if target is None else 1.03} if target != 1.5 else {}
    return Case(f"{op} {element} {quantized}, {label}", desc, formula(desc), target, margins, inputs, agrees=agrees)


def gpu_cases() -> Iterator[Case]:
    whole = {label: {**fields, "shape": GPU_SHAPE} for label, fields in BLOCKS.items()}
    whole["column"] = awkward_kinds(GPU_SHAPE)["last-axis channel"]
    for element in ("bf16", "f32"):
        for label, fields in whole.items():
            yield case("DynamicQuantize", label, element, "fp8e4m3", FULL, fields)
        for label, quantized in (("row", "s8"), ("tensor", "s8"), ("row", "u8"), ("group 128", "u4")):
            yield case("DynamicQuantize", label, element, quantized, FULL, whole[label])
        for label in ("row", "tensor", "column"):
            yield case("ComputeScale", label, element, "fp8e4m3", FULL, whole[label])
        for label, fields in awkward_kinds(GPU_SHAPE).items():
            if fields != whole["column"]:
                yield case("DynamicQuantize", label, element, "fp8e4m3", AWKWARD, fields)
        yield case("GatedQuantize", "silu, static", element, "s8", FULL, whole["tensor"])
        for activation, label in (("silu", "group 128"), *((name, "row") for name in ACTIVATIONS)):
            fields = whole[label] | {"activation": activation, "dynamic": True}
            yield case("GatedQuantize", f"{activation}, {label}", element, "fp8e4m3", FULL, fields)
    for rows in (1, 8, 32):
        small = {label: {**BLOCKS[label], "shape": (rows, 4096)} for label in ("row", "tensor", "group 128")}
        for label, fields in small.items():
            yield case("DynamicQuantize", f"{rows} × 4096, {label}", "bf16", "fp8e4m3", None, fields)
        yield case("GatedQuantize", f"{rows} × 4096, row", "bf16", "fp8e4m3", None, small["row"] | {"dynamic": True})


def cpu_cases() -> Iterator[Case]:
    kinds = {**BLOCKS, "column": {"kind": "per_channel", "axis": 1}}
    problems = [*((label, "fp8e4m3") for label in kinds), ("row", "s8"), ("tensor", "s8"), ("group 128", "u4")]
    for label, quantized in problems:
        for element in ("f32", "bf16", "f16"):
            yield case("DynamicQuantize", label, element, quantized, 1.5, {**kinds[label], "shape": CPU_SHAPE})
