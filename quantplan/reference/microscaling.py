"""The reference for MXFP8, MXFP4 and NVFP4."""

from typing import Any

import ml_dtypes
import numpy as np

from quantplan.interop.elements import TRAITS
from quantplan.ops.microscaling import (
    Microscaling,
    MxDequantizeDescriptor,
    MxFakeQuantizeDescriptor,
    MxQuantizeDescriptor,
)
from quantplan.reference import codes, noise
from quantplan.reference.blocks import largest, spread
from quantplan.reference.dispatch import Array, rule

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def _extents(desc: Microscaling) -> list[int | None]:
    return [*[1] * (len(desc.shape) - 1), 16 if desc.format == "nvfp4" else 32]


def _global(global_scale: Any) -> Any:
    return np.float32(1 if global_scale is None else np.asarray(global_scale).item())


def _exponent_bytes(desc: Microscaling, amaxes: Array) -> Array:
    top = 448.0 if desc.format == "mxfp8" else 6.0
    if desc.scale_rounding == "floor":
        exponent = np.frexp(amaxes)[1] - np.frexp(top)[1]
    else:
        fraction, exponent = np.frexp(amaxes.astype(np.float64) / top)
        exponent = exponent - (fraction == 0.5)
    return np.select([amaxes == 0, np.isfinite(amaxes)], [0, np.clip(exponent + 127, 0, 254)], 255).astype(np.uint8)


def _worth(exponent_bytes: Array) -> Array:
    return np.where(exponent_bytes == 255, np.nan, np.ldexp(1.0, exponent_bytes.astype(int) - 127)).astype(np.float32)


@rule.register
def _(desc: MxQuantizeDescriptor, input: Array, global_scale: Any = None, seed: Any = None) -> dict[str, Array]:
    def rounded(steps: Array, dtype: Any) -> Any:
        return codes.nearest(steps, dtype) if seed is None else noise.to_neighbour(steps, dtype, seed)

    x, g = input.astype(np.float32), _global(global_scale)
    steps: Array
    amaxes = largest(np.abs(x), _extents(desc))
    if desc.format == "nvfp4":
        scale = codes.nearest(np.clip(amaxes / 6 / g, 2.0**-6, 448), E4M3).astype(E4M3)
        steps = x * spread(1 / g / scale.astype(np.float32), desc.shape, _extents(desc))
    else:
        scale = _exponent_bytes(desc, amaxes)
        steps = x / spread(_worth(scale), desc.shape, _extents(desc))
    if desc.format == "mxfp8":
        return {"scale": scale, "output": rounded(steps, E4M3).astype(E4M3)}
    nibbles = np.where(np.isnan(steps), 0, rounded(steps, E2M1)).astype(E2M1).view(np.uint8)
    return {"scale": scale, "output": codes.pack_nibbles(nibbles)}


@rule.register
def _(desc: MxDequantizeDescriptor, input: Array, scale: Array, global_scale: Any = None) -> dict[str, Array]:
    values = input if desc.format == "mxfp8" else codes.unpack_nibbles(input).view(E2M1)
    worth = scale.astype(np.float32) * _global(global_scale) if desc.format == "nvfp4" else _worth(scale.view(np.uint8))
    result = values.astype(np.float32) * spread(worth, desc.shape, _extents(desc))
    return {"output": result.astype(TRAITS[desc.element].dtype)}


@rule.register
def _(desc: MxFakeQuantizeDescriptor, input: Array, global_scale: Any = None) -> dict[str, Array]:
    stored = rule(MxQuantizeDescriptor(**vars(desc)), input=input, global_scale=global_scale)
    return rule(
        MxDequantizeDescriptor(**vars(desc)), input=stored["output"], scale=stored["scale"], global_scale=global_scale
    )
