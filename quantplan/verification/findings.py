"""For each sort of guarantee, the data that tries it and the measure of a kernel's error."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from quantplan.core.catalogue import Entry
from quantplan.core.op import op_of
from quantplan.core.operands import Operand
from quantplan.core.plan import Plan, select
from quantplan.interop.elements import FP8, ElementKind
from quantplan.ops.gemm import Gemm
from quantplan.ops.gguf import GgufQuantizeDescriptor
from quantplan.ops.gptq import GptqDescriptor
from quantplan.ops.learnable import LearnableFakeQuantizeBackwardDescriptor
from quantplan.ops.scaled_gemm import ScaledGemmDescriptor
from quantplan.reference import accuracy, codes, evaluate, gguf, gptq, learnable, scaled_gemm
from quantplan.reference.accuracy import error_shares
from quantplan.reference.dispatch import Array
from quantplan.reference.epilogue import of_one_expert, plausible_ids
from quantplan.reference.gemm import decoded_weight, plausible_weight, truth
from quantplan.verification import samples
from quantplan.verification.running import StrayWriteError, outputs_of
from quantplan.verification.samples import Random

Arrays: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Arrays], Arrays]

SCALE_ERROR = 1e-4  # relative, of a scale that is computed from approximate values
SAMPLING_ERROR = 0.04  # relative, of an RMS error that is measured on a few thousand weights


class Finding(NamedTuple):
    share: float  # of the error that is allowed: above 1 is a breach
    measured: str


def examine(entry: Entry, device: str) -> Finding:
    """Run a SKU twice on aligned operands, and once on misaligned ones."""
    plan = entry.plan(device)
    unsteady: list[str] = []

    def steadily(inputs: Arrays) -> Arrays:
        first, second = (outputs_of(plan, inputs, {}) for _ in range(2))
        unsteady.extend(name for name in first if differences(first[name], second[name]).any())
        return first

    def misaligned(inputs: Arrays) -> Arrays:
        moved = outputs_of(plan, inputs, dict.fromkeys(plan.operands, 1))
        if plan.precision_guarantee.bit_stable_at_any_address:
            unsteady.extend(
                name for name, one in outputs_of(plan, inputs, {}).items() if differences(one, moved[name]).any()
            )
        return moved

    try:
        worst = max(trial(plan, np.random.default_rng(0), run) for run in (steadily, misaligned))
    except StrayWriteError as error:
        return Finding(inf, str(error))
    return Finding(inf, f"{unsteady[0]} differs between runs") if unsteady else worst


def differences(actual: Array, expected: Array) -> Any:
    """Where the bits differ. Any NaN equals any NaN."""
    unsigned = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        return (actual.view(unsigned) != expected.view(unsigned)) & ~(np.isnan(actual) & np.isnan(expected))


def ranks(stored: Array, quantized: ElementKind) -> Any:
    """Codes as integers, so that neighbours differ by one."""
    if quantized not in FP8:
        return codes.load(stored, quantized)
    return np.where(np.signbit(stored), -1, 1) * (stored.view(np.uint8) & 127)


def _exactly(desc: Any, inputs: Arrays, run: Run) -> Finding:
    actual, expected = run(inputs), evaluate(desc, **inputs)
    wrong, count = sum(differences(actual[n], expected[n]).sum() for n in expected), sum(map(np.size, actual.values()))
    return Finding(inf if wrong else 0, f"{wrong} of {count} differ")


def trial(plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    """The sort of guarantee decides what it is, so a new op needs none of its own."""
    desc, guarantee = plan.descriptor, plan.precision_guarantee
    if isinstance(desc, ScaledGemmDescriptor):
        return _scaled_error(desc, plan, rng, run)
    if isinstance(desc, LearnableFakeQuantizeBackwardDescriptor):
        return _sums(desc, plan, rng, run)
    if guarantee.max_relative_error:
        return _relative_error(desc, plan, rng, run)
    if isinstance(desc, GgufQuantizeDescriptor):
        return _search(desc, plan, rng, run)
    if isinstance(desc, GptqDescriptor):
        return _exactly(desc, gptq.plausible_inputs(desc, rng), run)
    if accuracy.truth.dispatch(type(desc)) is not accuracy.truth.dispatch(object):
        return _within_ulps(desc, plan, rng, run)
    if guarantee.max_ulp:
        return _neighbouring_codes(desc, plan, rng, run)
    return _exactly(desc, samples.exact_inputs(rng, desc), run)


def _search(desc: GgufQuantizeDescriptor, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    """An encoder loses no more than llama.cpp's, has `gguf`'s bytes where that has any, and the CPU's on a GPU."""
    importance = samples.cast(rng.uniform(0.5, 2, desc.shape[-1]), "f32")
    normal = samples.cast(rng.normal(0, 1, desc.shape), desc.element)
    if desc.format in gguf.PLAIN_FORMATS:
        found = _exactly(desc, {"input": samples.floats(rng, desc.shape, desc.element, specials=0)}, run)
        if found.share:
            return found
    if plan.device != "cpu":
        odd = {"input": samples.floats(rng, desc.shape, desc.element, specials=0.002), "importance": importance}
        for inputs in odd, {"input": normal}:
            if wrong := (run(inputs)["output"] != outputs_of(select(desc, device="cpu"), inputs, {})["output"]).sum():
                return Finding(inf, f"{wrong} bytes differ from the CPU's")
    blocks = (run({"input": normal, **more})["output"] for more in ({}, {"importance": importance}))
    errors = map(partial(gguf.relative_error, desc.format), blocks, (normal, normal), (None, importance))
    share = float(np.max(list(errors))) / gguf.NORMAL_ERRORS[desc.format]
    return Finding(inf if np.isnan(share) else share / (1 + SAMPLING_ERROR), f"{share:.0%} of libggml's error")


def _sums(desc: LearnableFakeQuantizeBackwardDescriptor, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    inputs = samples.exact_inputs(rng, desc)
    if differences(run(inputs)["d_input"], evaluate(desc, **inputs)["d_input"]).any():
        return Finding(inf, "d_input differs")
    inputs["input"] = samples.floats(rng, desc.shape, desc.element, specials=0)
    inputs["d_output"] = samples.cast(
        rng.uniform(0.25, 1, desc.shape) * rng.choice([-1, 1, 1], desc.shape), desc.element
    )
    got = run(inputs)
    error = float(np.max([one.error(got[name]) for name, one in learnable.sums(desc, **inputs).items()]))
    return Finding(
        inf if np.isnan(error) else error / (plan.precision_guarantee.max_relative_error or 0), f"{error:.1e}"
    )


def _within_ulps(desc: Any, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    def draw(name: str, shape: tuple[int, ...]) -> Array:
        if name != "dy" and shape == (256 ** samples.dtype_of(desc.element).itemsize,):
            return samples.every_value(desc.element)
        moderate = samples.cast(rng.normal(0, 1, shape) * 4.0 ** rng.integers(-2, 3, shape), desc.element)
        return np.where(rng.random(shape) < 0.1, samples.any_bits(rng, shape, desc.element), moderate)

    inputs = {name: draw(name, one.shape) for name, one in plan.operands.items() if one.role == "input"}
    if plan.precision_guarantee.bit_exact_across_backends and len({one.shape for one in plan.operands.values()}) == 1:
        return _exactly(desc, inputs, run)
    share = max(float(one.max()) for one in error_shares(desc, plan.precision_guarantee, inputs, run(inputs)).values())
    return Finding(share, f"{share:.0%} of the bound")


def _neighbouring_codes(desc: Any, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    def draw(operand: Operand) -> Array:
        if operand._rules.holds == "scale":
            return samples.scales(rng, operand.shape, operand.element)
        return samples.cast(rng.normal(0, 3, operand.shape), operand.element)

    inputs = {name: draw(one) for name, one in plan.operands.items() if one.role == "input" and not one.optional}
    got = run(inputs)
    true = evaluate(desc, **{"scale": got.get("scale"), **inputs})
    if "scale" in got:
        scale, allowed = true["scale"].astype(float), SCALE_ERROR + np.spacing(true["scale"]) / true["scale"]
        if not (np.abs(got["scale"].astype(float) / scale - 1) <= allowed).all():
            return Finding(inf, "a scale is out")
    steps = float(np.abs(ranks(got["output"], desc.quantized) - ranks(true["output"], desc.quantized)).max())
    return Finding(steps / (plan.precision_guarantee.max_ulp or 1), f"codes within {steps:.0f}")


def _relative_error(desc: Gemm, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    inputs = gemm_inputs(rng, desc)
    if plan.precision_guarantee.max_ulp == 0:
        return _exactly(desc, inputs, run)
    *rows, terms = inputs["activation"].shape
    picking = np.arange(terms) == rng.integers(0, terms, (*rows, 1))  # in a sum of one term no error can hide
    single = {name: value for name, value in inputs.items() if name != "bias"}
    large = rng.uniform(1, 2, picking.shape) * (32 if desc.activation_quantized else 1)  # so that none underflows
    single["activation"] = (picking * large).astype(inputs["activation"].dtype)
    return _worst_share(plan, [truth(desc, **one).error(run(one)["output"]) for one in _tried(desc, inputs, single)])


def _tried(desc: Any, inputs: Arrays, single: Arrays) -> list[Arrays]:
    """A product of single terms, under a gate or a small routing weight, would underflow f16."""
    return [inputs] if desc.element is ElementKind.F16 and (desc.gated or desc.sum_experts) else [inputs, single]


def _worst_share(plan: Plan[Any, Any], errors: list[float]) -> Finding:
    error = float(np.max(errors))
    return Finding(
        inf if np.isnan(error) else error / (plan.precision_guarantee.max_relative_error or 0), f"{error:.1e}"
    )


def _scaled_error(desc: ScaledGemmDescriptor, plan: Plan[Any, Any], rng: Random, run: Run) -> Finding:
    inputs, guarantee = scaled_gemm.plausible_inputs(desc, rng), plan.precision_guarantee
    if guarantee.max_ulp == 0:
        return _exactly(desc, inputs, run)
    tried = _tried(desc, inputs, scaled_gemm.with_single_terms(inputs, rng))
    return _worst_share(plan, [scaled_gemm.truth(desc, **one).error(run(one)["output"]) for one in tried])


def gemm_inputs(rng: Random, desc: Gemm) -> Arrays:
    operands, dense = op_of(desc).operands(desc), of_one_expert(desc, 1)
    inputs = {"activation": rng.normal(0, 1, operands["activation"].shape)}
    each = [_weight_inputs(rng, dense) for _ in range(desc.experts or 1)]
    planes = {name: np.stack([one[name] for one in each]) for name in each[0]} if desc.experts else each[0]
    if desc.experts:
        planes["expert_ids"] = plausible_ids(desc, rng)
    inputs["bias"] = rng.normal(0, 10, operands["bias"].shape)
    if desc.activation_quantized:
        inputs["activation"] = (inputs["activation"] * 40).clip(-128, 127)
        inputs["activation_scale"] = rng.uniform(0.02, 0.03, operands["activation_scale"].shape)
    if desc.sum_experts:
        inputs["routing_weights"] = rng.uniform(-0.25, 1, operands["routing_weights"].shape)
    if desc.gated:  # whose product must stay within f16's range
        inputs["activation_scale" if desc.activation_quantized else "activation"] /= 16
    return planes | {name: one.astype(samples.dtype_of(operands[name].element)) for name, one in inputs.items()}


def _weight_inputs(rng: Random, desc: Gemm) -> Arrays:
    """A `row_scale` is about the one that fits its row, so that some weights saturate."""
    planes = plausible_weight(desc, rng)
    if not desc.activation_quantized:
        return planes
    largest = np.abs(decoded_weight(desc, **planes).reshape(desc.n, desc.k)).max(1, initial=1e-3)
    fitting = largest / (127 if desc.activation_quantized is ElementKind.S8 else 448)
    return planes | {"row_scale": (fitting * rng.uniform(0.9, 1.1, desc.n)).astype(np.float32)}
