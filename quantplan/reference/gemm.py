"""The reference for the GEMMs: f64 arithmetic on the decoded weights."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from quantplan.interop.elements import FP8, TRAITS, ElementKind
from quantplan.ops.affine import DequantizeDescriptor
from quantplan.ops.gemm import Gemm, GgufGemmDescriptor, Nf4GemmDescriptor
from quantplan.ops.microscaling import MxDequantizeDescriptor
from quantplan.ops.quantized_gemm import AFFINE_GEMM, MX_GEMM, AffineGemmDescriptor, MxGemmDescriptor
from quantplan.reference import codes, gguf, nf4
from quantplan.reference.dispatch import Array, rule


class Truth(NamedTuple):
    value: Array
    magnitude: Array  # of the terms: what `max_relative_error` is relative to

    def error(self, output: Array) -> float:
        """The largest relative error of a kernel's output. Where every term is 0, any error is infinite."""
        distance = np.abs(output.astype(np.float64) - self.value)
        with np.errstate(all="ignore"):
            return float(np.where(distance == 0, 0, distance / self.magnitude).max(initial=0))


@singledispatch
def decoded_weight(desc: object, **planes: Array) -> Array:
    raise TypeError(f"{type(desc).__name__} has no packed weight")


@singledispatch
def plausible_weight(desc: object, rng: np.random.Generator) -> dict[str, Array]:
    """Random planes, whose weights are of a model's size."""
    raise TypeError(f"{type(desc).__name__} has no packed weight")


@decoded_weight.register
def _(desc: Nf4GemmDescriptor, weight: Array, absmax: Array) -> Array:
    return nf4.decode(weight, absmax, desc.n * desc.k, desc.block_size, desc.levels)


@plausible_weight.register
def _(desc: Nf4GemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    absmax = rng.uniform(0.01, 2, -(-desc.n * desc.k // desc.block_size)).astype(np.float32)
    return {"absmax": absmax, "weight": rng.integers(0, 256, -(-desc.n * desc.k // 2), np.uint8)}


@decoded_weight.register
def _(desc: GgufGemmDescriptor, weight: Array) -> Array:
    return gguf.decode(desc.format, weight)


@plausible_weight.register
def _(desc: GgufGemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    return {"weight": gguf.plausible_blocks(rng, desc.format, desc.n * desc.k // desc.format.block_size)}


@decoded_weight.register
def _(desc: AffineGemmDescriptor, weight: Array, scale: Any, zero_point: Any = None) -> Array:
    decoding = DequantizeDescriptor(
        kind=desc.kind,
        element="f32",
        shape=(desc.n, desc.k),
        axis={"per_channel": 0, "per_group": 1}.get(desc.kind),
        group_size=desc.group_size,
        block_shape=desc.block_shape,
        quantized=desc.quantized,
    )
    scale = np.asarray(scale, TRAITS[desc.scale_element].dtype)
    return rule(decoding, input=weight, scale=scale, zero_point=zero_point)["output"]


@plausible_weight.register
def _(desc: AffineGemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    operands, (low, high) = AFFINE_GEMM.operands(desc), TRAITS[desc.quantized].code_range or (0, 0)
    shape, sign = operands["scale"].shape, rng.choice([1, 1, -1], operands["scale"].shape)
    if desc.quantized in FP8:
        weight, span = _plausible_fp8(rng, (desc.n, desc.k), desc.quantized), 8
    else:
        weight, span = codes.store(rng.integers(low, high + 1, (desc.n, desc.k)), desc.quantized), high - low
    scale = np.asarray(sign * rng.uniform(0.02, 4, shape) / span).astype(TRAITS[desc.scale_element].dtype)
    if "zero_point" not in operands:
        return {"weight": weight, "scale": scale}
    zero_point = rng.integers(low * (desc.zero_point_element == "i32"), high + 1, shape)
    return {
        "weight": weight,
        "scale": scale,
        "zero_point": zero_point.astype(TRAITS[operands["zero_point"].element].dtype),
    }


@decoded_weight.register
def _(desc: MxGemmDescriptor, weight: Array, **scales: Any) -> Array:
    decoding = MxDequantizeDescriptor(format=desc.format, element="f32", shape=(desc.n, desc.k))
    return rule(decoding, input=weight, **scales)["output"]


@plausible_weight.register
def _(desc: MxGemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    shape, e4m3 = MX_GEMM.operands(desc)["scale"].shape, ElementKind.FP8E4M3
    if desc.format == "mxfp8":
        weight = _plausible_fp8(rng, (desc.n, desc.k), e4m3)
    else:
        weight = rng.integers(0, 256, (desc.n, desc.k // 2), np.uint8)
    if desc.format != "nvfp4":
        return {"weight": weight, "scale": rng.integers(121, 127, shape, np.uint8)}
    scale = rng.uniform(4, 448, shape).astype(TRAITS[e4m3].dtype)
    return {"weight": weight, "scale": scale, "global_scale": np.array(rng.uniform(5e-4, 1e-3), np.float32)}


def _plausible_fp8(rng: np.random.Generator, shape: tuple[int, ...], element: ElementKind) -> Array:
    return np.asarray(rng.choice([-1, 1], shape) * 2 ** rng.uniform(-4, 4, shape)).astype(TRAITS[element].dtype)


def of_one_expert(desc: Any, m: int) -> Any:
    return desc.model_copy(update={"m": m, "experts": None, "top_k": 1, "shared_activation": True})


def routed(dense: Callable[..., Sequence[Array]], desc: Any, expert_ids: Array, **inputs: Any) -> list[Array]:
    """The results of `dense(desc, **inputs)`, expert by expert. Where there is none, they are 0."""
    results: list[Array] = []
    for expert in range(desc.experts):
        tokens, places = np.nonzero(expert_ids == expert)
        rows = tokens if desc.shared_activation else (tokens, places)
        own = {
            name: one[rows if name.startswith("activation") else expert] if np.ndim(one) else one
            for name, one in inputs.items()
        }
        parts = dense(of_one_expert(desc, len(tokens)), **own)
        results = results or [np.zeros((*expert_ids.shape, part.shape[1]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[tokens, places] = part
    return results


def plausible_ids(desc: Any, rng: np.random.Generator) -> Array:
    """Some are out of range at either end, but not the first."""
    ids = rng.integers(-1, desc.experts + 1, (desc.m, desc.top_k), np.int32)
    ids.flat[:1] = desc.experts - 1
    return ids


def truth(desc: Gemm, **inputs: Any) -> Truth:
    return Truth(*routed(_dense_truth, desc, **inputs)) if desc.experts else _dense_truth(desc, **inputs)


def _dense_truth(desc: Gemm, activation: Array, bias: Any = None, column_order: Any = None, **planes: Any) -> Truth:
    decoded = decoded_weight(desc, **planes)
    x, w = activation.astype(np.float64), decoded.reshape(desc.n, desc.k).astype(np.float64)
    if column_order is not None:
        inside = (column_order >= 0) & (column_order < desc.k)
        x = np.where(inside, x[..., column_order * inside], 0)
    w = w.T if desc.transposed else w
    b = np.zeros(len(w)) if bias is None else bias.astype(np.float64)
    return Truth(x @ w.T + b, np.abs(x) @ np.abs(w).T + np.abs(b))


@rule.register
def _(desc: Gemm, **inputs: Any) -> dict[str, Array]:
    return {"output": truth(desc, **inputs).value.astype(TRAITS[desc.element].dtype)}
