"""The reference for the GEMM of codes: f64 arithmetic, in which sums of s8 products are exact."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantplan.core.op import op_of
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.scaled_gemm import ScaledGemmDescriptor
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.epilogue import Truth, plausible_ids, routed, weights_in_use, with_epilogue


def _widened(scale: Any) -> Array:
    """A Python number counts as the nearest f32."""
    return np.asarray(scale, np.float32).astype(np.float64)


def _centred(activation: Array, zero_point: Any) -> Any:
    return activation.astype(np.float64) - np.reshape(0 if zero_point is None else zero_point, (-1, 1))


def truth(desc: ScaledGemmDescriptor, **inputs: Any) -> Truth:
    return with_epilogue(lambda one, **own: linear(**own, blockwise=desc.weight_kind == "per_block"), desc, **inputs)


def linear(
    activation: Array,
    activation_scale: Any,
    weight: Array,
    weight_scale: Any,
    activation_zero_point: Any = None,
    bias: Any = None,
    blockwise: bool = False,
) -> Truth:
    of_x, of_w = _widened(activation_scale), _widened(weight_scale)
    if blockwise:
        blocks, groups = (np.arange(extent) // 128 for extent in weight.shape)
        of_x, of_w = of_x[:, groups], of_w[blocks][:, groups]
    else:
        of_x, of_w = of_x.reshape(-1, 1), of_w.reshape(-1, 1)
    x, w = _centred(activation, activation_zero_point) * of_x, weight.astype(np.float64) * of_w
    b = np.zeros(len(w)) if bias is None else bias.astype(np.float64)
    return Truth(x @ w.T + b, np.abs(x) @ np.abs(w).T + np.abs(b))


def _fused(a: Array, b: Array, c: Array) -> Any:
    """`a * b + c` for values of f32, rounded once to f32: the f64 sum is first made odd wherever it is inexact."""
    product = a * b
    total = product + c
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    moves = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def exact(desc: Any, as_codes: Callable[..., dict[str, Any]], routing_weights: Any = None, **inputs: Any) -> Array:
    """Follow the rule for s8 to the bit. `as_codes` gives the inputs of one expert's GEMM of codes."""

    def dense(one: Any, **given: Any) -> list[Array]:
        own = as_codes(one, **given)
        sums = _centred(own["activation"], own.get("activation_zero_point")) @ own["weight"].astype(np.float64).T
        scaled = _widened(_widened(sums + 0.0) * _widened(own["activation_scale"]).reshape(-1, 1))
        bias = _widened(-0.0 if own.get("bias") is None else own["bias"])
        return [_fused(scaled, _widened(own["weight_scale"]).reshape(-1), bias).astype(TRAITS[desc.element].dtype)]

    (output,) = routed(dense, desc, **inputs) if desc.experts else dense(desc, **inputs)
    if not desc.sum_experts:
        return output
    total, weights = (
        np.zeros(output.shape[::2], np.float32),
        weights_in_use(desc, inputs["expert_ids"], routing_weights),
    )
    for place in range(desc.top_k):
        total = _fused(output[:, place].astype(np.float64), weights[:, place], _widened(total))
    return total.astype(output.dtype)


@rule.register
def _(desc: ScaledGemmDescriptor, **inputs: Any) -> dict[str, Array]:
    if desc.quantized is ElementKind.S8 and desc.weight_kind != "per_block" and not desc.gated:
        return {"output": exact(desc, lambda one, **own: own, **inputs)}
    return {"output": truth(desc, **inputs).value.astype(TRAITS[desc.element].dtype)}


def plausible_inputs(desc: ScaledGemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    """Every input, at random. All finite codes occur, and the outputs are well within f16's range."""

    def draw(name: str, shape: tuple[int, ...], element: ElementKind) -> Any:
        if name == "expert_ids":
            return plausible_ids(desc, rng)
        if name == "bias":
            return rng.normal(0, 10, shape)
        if name == "routing_weights":
            return rng.uniform(-0.25, 1, shape)
        if name.endswith("scale"):
            return rng.uniform(0.002, 0.02, shape) / (8 if desc.gated else 1)
        if element is ElementKind.FP8E4M3:
            return (rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7).view(
                TRAITS[element].dtype
            )
        return rng.integers(-128, 128, shape)

    inputs = {name: one for name, one in op_of(desc).operands(desc).items() if one.role == "input"}
    return {
        name: np.asarray(draw(name, one.shape, one.element)).astype(TRAITS[one.element].dtype)
        for name, one in inputs.items()
    }


def with_single_terms(inputs: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    """Each sum cut down to one term, in which no error can hide. The term is large enough not to underflow."""
    *rows, terms = inputs["activation"].shape
    picked = np.arange(terms) == rng.integers(0, terms, (*rows, 1))
    single = {
        name: inputs[name] for name in inputs.keys() & {"weight", "weight_scale", "expert_ids", "routing_weights"}
    }
    single["activation"] = (picked * rng.integers(64, 128, picked.shape)).astype(inputs["activation"].dtype)
    return {**single, "activation_scale": np.asarray(inputs["activation_scale"] * np.float32(128))}
