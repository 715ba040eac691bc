"""The affine ops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import quantplan as qp
from benchmarks.case import AWKWARD, CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, random_inputs, torch_type

OPS = "Quantize", "Dequantize", "FakeQuantize", "QuantizeBackward", "DequantizeBackward", "FakeQuantizeBackward"
KINDS = {
    "tensor": {"kind": "per_tensor"},
    "channel": {"kind": "per_channel", "axis": 0},
    "group 128": {"kind": "per_group", "group_size": 128},
    "tile 128 × 128": {"kind": "per_block", "block_shape": (128, 128)},
}
TOKEN = {"kind": "per_token"}


def awkward_kinds(shape: tuple[int, int]) -> dict[str, dict[str, Any]]:
    """Problems with about as many elements as `shape`."""
    count = shape[0] * shape[1]
    return {
        **{f"rows of {width}": {**TOKEN, "shape": (count // width, width)} for width in (127, 4099, 262144)},
        "group 32": {"kind": "per_group", "group_size": 32, "shape": shape},
        "last-axis channel": {"kind": "per_channel", "axis": 1, "shape": shape},
        "last-axis channel of 4099": {"kind": "per_channel", "axis": 1, "shape": (count // 4099, 4099)},
        "3 × 3 channel": {"kind": "per_channel", "axis": 1, "shape": (count // (9 * 2048), 2048, 3, 3)},
    }


def blocked(desc: Any) -> tuple[list[int], list[int]]:
    """A shape for the data that gives blocks axes of their own, and the scales' shape to go with it."""
    *outer, last = desc.shape
    if desc.kind == "per_group" and desc.axis == 0:
        return [-1, desc.group_size, last], [-1, 1, last]
    if desc.kind == "per_group":
        return [*outer, -1, desc.group_size], [*outer, -1, 1]
    if desc.kind == "per_block":
        rows, columns = desc.block_shape
        return [-1, rows, last // columns, columns], [-1, 1, last // columns, 1]
    if desc.kind == "per_token":
        return [*desc.shape], [*outer, 1]
    return [*desc.shape], [extent if axis == desc.axis else 1 for axis, extent in enumerate(desc.shape)]


def to_codes(desc: Any, steps: torch.Tensor, zero_point: Any = 0) -> torch.Tensor:
    if desc.q_min is None:
        largest = torch.finfo(torch_type(desc.quantized)).max
        return steps.clamp(-largest, largest).to(torch_type(desc.quantized))
    codes = (steps.round() + zero_point).clamp(desc.q_min, desc.q_max)
    return pack(codes.to(torch.int8)) if desc.q_max < 16 else codes.to(torch_type(desc.quantized))


def pack(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4


def unpack(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1)


def formula(op: str, desc: Any) -> Callable[..., Tensors]:
    data_shape, scale_shape = blocked(desc)
    element = torch_type(desc.element)

    def compute(scale: Any, input: Any = None, zero_point: Any = None, d_output: Any = None) -> Tensors:
        s, z = scale.view(scale_shape), 0 if zero_point is None else zero_point.view(scale_shape)
        if op == "Dequantize" and desc.quantized == "u4":
            input = unpack(input)
        x, dy = (None if t is None else t.view(data_shape).float() for t in (input, d_output))
        if op == "Quantize":
            return {"output": to_codes(desc, x / s, z)}
        if op == "Dequantize":
            return {"output": ((x - z) * s).to(element)}
        if op == "DequantizeBackward":
            return {"d_input": (dy * s).to(element)}
        codes = (x / s).round() + z
        if op == "FakeQuantize":
            return {"output": ((codes.clamp(desc.q_min, desc.q_max) - z) * s).to(element)}
        inside = (codes >= desc.q_min) & (codes <= desc.q_max)
        return {"d_input": torch.where(inside, dy / s if op == "QuantizeBackward" else dy, 0).to(element)}

    return compute


def case(op: str, label: str, element: str, target: float, fields: dict[str, Any], quantized: str = "s8") -> Case:
    desc = getattr(qp, f"{op}Descriptor")(element=element, quantized=quantized, **fields)
    inputs = partial(random_inputs, optional=("zero_point",))
    margins = {"any": 1.03} if target == FULL else {}
    return Case(f"{op} {element} {quantized}, {label}", desc, formula(op, desc), target, margins, inputs)


def gpu_cases() -> Iterator[Case]:
    whole = {label: {**fields, "shape": GPU_SHAPE} for label, fields in KINDS.items()}
    for element in ("bf16", "f32"):
        for op in OPS:
            for label in whole if op in OPS[:3] else ("tensor", "channel"):
                yield case(op, label, element, FULL, whole[label])
        for op in OPS[:2]:
            yield case(op, "group 128", element, FULL, whole["group 128"], "u4")
            yield case(op, "channel", element, FULL, whole["channel"], "fp8e4m3")
        for op in OPS[:3]:
            for label, fields in awkward_kinds(GPU_SHAPE).items():
                yield case(op, label, element, AWKWARD, fields)


def cpu_cases() -> Iterator[Case]:
    for op in OPS[:3]:
        for label in ("tensor", "channel", "group 128"):
            for element in ("f32", "bf16", "f16"):
                yield case(op, label, element, 1.5, {**KINDS[label], "shape": CPU_SHAPE})
    for op in OPS[:2]:
        for quantized in ("u4", "fp8e4m3"):
            for element in ("f32", "bf16", "f16"):
                yield case(op, "group 128", element, 1.5, {**KINDS["group 128"], "shape": CPU_SHAPE}, quantized)
