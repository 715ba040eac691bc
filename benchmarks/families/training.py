"""Learnt scales, MX fake quantization and stochastic rounding."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import quantplan as qp
from benchmarks.case import CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, equal, random_inputs
from benchmarks.families import affine, dynamic, microscaling

LEARNABLE, STOCHASTIC = 0.85, 0.8  # target shares of the copy's bandwidth
LEVEL = {"any": 1.0}


def learnable(label: str, element: str, fields: dict[str, object], target: float | None) -> Case:
    desc = qp.LearnableFakeQuantizeBackwardDescriptor(element=element, quantized="s4", **fields)
    data_shape, scale_shape = affine.blocked(desc)
    axes = [axis for axis, extent in enumerate(scale_shape) if extent == 1 != data_shape[axis]]

    def formula(input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, d_output: torch.Tensor) -> Tensors:
        s, zero, dy = scale.view(scale_shape), zero_point.view(scale_shape).round(), d_output.view(data_shape).float()
        steps = input.view(data_shape).float() / s
        codes = (steps.round() + zero).clamp(desc.q_min, desc.q_max)
        inside = codes == steps.round() + zero
        d_scale, d_zero_point = dy * (codes - zero - torch.where(inside, steps, 0)), torch.where(inside, 0, -dy * s)
        sums = {"d_scale": d_scale.sum(axes), "d_zero_point": d_zero_point.sum(axes)}
        return {"d_input": torch.where(inside, dy, 0).to(input.dtype), **sums}

    def agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
        return bool((actual.flatten() - expected.flatten()).norm() <= 1e-3 * expected.norm())

    name, inputs = f"LearnableFakeQuantizeBackward {element}, {label}", partial(random_inputs, optional=("zero_point",))
    return Case(name, desc, formula, target, LEVEL if target else {}, inputs, agrees=agrees)


def mx_fake(format: str, element: str, shape: tuple[int, int], target: float | None) -> Case:
    fields = {"format": format, "element": element, "shape": shape}
    decode = microscaling.dequantize(qp.MxDequantizeDescriptor(**fields)).formula

    def formula(input: torch.Tensor) -> Tensors:
        stored = microscaling.encode(format, input)
        return decode(stored["output"], stored["scale"])

    desc, agrees = qp.MxFakeQuantizeDescriptor(**fields), microscaling.nearly_equal if format == "nvfp4" else equal
    return Case(f"MxFakeQuantize {element} {format}", desc, formula, target, LEVEL if target else {}, agrees=agrees)


def stochastic(nearest: Case, target: float | None) -> Case:
    """For integer codes the peer adds `torch.rand`. torch has no such rounding to narrow floats, so those have none."""
    desc = nearest.desc.model_copy(update={"rounding": "stochastic"})
    is_integer, in_nibbles = getattr(desc, "quantized", None) == "s8", "4" in getattr(desc, "format", "")

    def formula(input: torch.Tensor, seed: torch.Tensor, **scales: torch.Tensor) -> Tensors:
        found = nearest.formula(input=input, **scales)
        if is_integer:
            steps = input.float() / (found | scales)["scale"].view(-1, 1)
            found["output"] = (steps + torch.rand_like(steps)).floor().clamp(-128, 127).to(torch.int8)
        return found

    def agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if actual.shape[-1] < desc.shape[-1] // 2 or actual.itemsize > 1:
            return nearest.agrees(actual, expected)
        ours, theirs = (one.view(torch.int8).view(actual.shape) for one in (actual, expected))
        ours, theirs = (affine.unpack(one.view(torch.uint8)) if in_nibbles else one for one in (ours, theirs))
        distance = (ours.short() - theirs.short()).abs()
        return bool((distance > 1).float().mean() < 1e-4 and 0.1 < (distance == 1).float().mean() < 0.4)

    peers = {"eager": is_integer, "compiled": is_integer, "peer_margins": LEVEL if target else {}}
    how = {"formula": formula, "agrees": agrees, "inputs": random_inputs, "target": target}
    return replace(nearest, name=f"{nearest.name}, stochastic", desc=desc, **how, **peers)


def _cases(
    element: str, shape: tuple[int, int], learnt: float | None, fake: float | None, noisy: float | None
) -> Iterator[Case]:
    kinds = {label: {**fields, "shape": shape} for label, fields in affine.KINDS.items()}
    kinds["last-axis channel"], rows = affine.awkward_kinds(shape)["last-axis channel"], affine.TOKEN | {"shape": shape}
    yield from (learnable(label, element, fields, learnt) for label, fields in kinds.items())
    yield from (mx_fake(format, element, shape, fake) for format in microscaling.FORMATS)
    for quantized in "s8", "fp8e4m3":
        yield stochastic(affine.case("Quantize", "channel", element, 0, kinds["channel"], quantized), noisy)
        yield stochastic(dynamic.case("DynamicQuantize", "row", element, quantized, 0, rows), noisy)
    for format in microscaling.FORMATS:
        yield stochastic(
            microscaling.quantize(qp.MxQuantizeDescriptor(format=format, element=element, shape=shape)), noisy
        )


def gpu_cases() -> Iterator[Case]:
    for element in "bf16", "f32":
        yield from _cases(element, GPU_SHAPE, LEARNABLE, FULL, STOCHASTIC)


def cpu_cases() -> Iterator[Case]:
    return _cases("f32", CPU_SHAPE, None, None, None)
