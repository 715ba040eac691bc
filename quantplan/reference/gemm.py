"""The reference for the GEMMs: f64 arithmetic on the decoded weights."""

from functools import singledispatch
from typing import Any

import numpy as np

from quantplan.interop.elements import FP8, TRAITS, ElementKind
from quantplan.ops.affine import DequantizeDescriptor
from quantplan.ops.gemm import Gemm, GgufGemmDescriptor, Nf4GemmDescriptor
from quantplan.ops.microscaling import MxDequantizeDescriptor
from quantplan.ops.quantized_gemm import AFFINE_GEMM, MX_GEMM, AffineGemmDescriptor, MxGemmDescriptor
from quantplan.reference import codes, gguf, nf4, scaled_gemm
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.epilogue import Truth, with_epilogue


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


def requantized(desc: Gemm, row_scale: Array, **planes: Any) -> Array:
    """Return the weight as `activation_quantized` codes: what `Quantize` gives by channel, under a reciprocal."""
    assert desc.activation_quantized
    with np.errstate(all="ignore"):
        scaled = decoded_weight(desc, **planes).reshape(desc.n, desc.k).astype(np.float32) * (
            np.float32(1) / row_scale[:, None]
        )
    if desc.activation_quantized is ElementKind.S8:
        return np.rint(np.nan_to_num(scaled)).clip(-128, 127).astype(np.int8)
    return scaled.clip(-448, 448).astype(TRAITS[desc.activation_quantized].dtype)


def _as_codes(
    desc: Gemm,
    activation: Array,
    activation_scale: Array,
    row_scale: Array,
    bias: Any = None,
    column_order: Any = None,
    **planes: Any,
) -> dict[str, Any]:
    """Return the inputs of the GEMM of codes that one expert's comes to."""
    weight = requantized(desc, row_scale, **planes)
    weight, weight_scale = (weight.T, np.ones(desc.k, np.float32)) if desc.transposed else (weight, row_scale)
    own = {"activation": _reordered(activation, column_order), "activation_scale": activation_scale, "bias": bias}
    return {**own, "weight": weight, "weight_scale": weight_scale}


def _reordered(activation: Array, column_order: Any) -> Any:
    if column_order is None:
        return activation
    inside = (column_order >= 0) & (column_order < len(column_order))
    return np.where(inside, activation[..., column_order * inside], np.zeros((), activation.dtype))


def truth(desc: Gemm, **inputs: Any) -> Truth:
    if desc.activation_quantized:
        return with_epilogue(lambda one, **own: scaled_gemm.linear(**_as_codes(one, **own)), desc, **inputs)
    return with_epilogue(_linear, desc, **inputs)


def _linear(desc: Gemm, activation: Array, bias: Any = None, column_order: Any = None, **planes: Any) -> Truth:
    decoded = decoded_weight(desc, **planes)
    x, w = _reordered(activation, column_order).astype(np.float64), decoded.reshape(desc.n, desc.k).astype(np.float64)
    w = w.T if desc.transposed else w
    b = np.zeros(len(w)) if bias is None else bias.astype(np.float64)
    return Truth(x @ w.T + b, np.abs(x) @ np.abs(w).T + np.abs(b))


@rule.register
def _(desc: Gemm, **inputs: Any) -> dict[str, Array]:
    if desc.activation_quantized is ElementKind.S8 and not desc.gated:
        return {"output": scaled_gemm.exact(desc, _as_codes, **inputs)}
    return {"output": truth(desc, **inputs).value.astype(TRAITS[desc.element].dtype)}
