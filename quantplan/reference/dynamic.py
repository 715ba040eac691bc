"""The reference for computed scales."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops import dynamic
from quantplan.planning.quantization import Quantization
from quantplan.reference.accuracy import widen
from quantplan.reference.affine import quantize
from quantplan.reference.blocks import block_extents, largest
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.unary import FUNCTIONS


def computed_scales(desc: Quantization, mode: str, x: Array, scale_ub: Any = None) -> dict[str, Array]:
    real, stored = x.dtype.type, TRAITS[desc.scale_element or desc.element].dtype
    above, below = (largest(side, block_extents(desc)) for side in (x, -x))
    if mode == "symmetric":
        spread = np.maximum(above, below)
        reach = np.minimum(spread, real(np.float32(np.inf if scale_ub is None else scale_ub).item()))
    else:
        spread = reach = above + below
    if desc.quantized in FP8:
        top = real(ml_dtypes.finfo(TRAITS[desc.quantized].dtype).max)
        return {"scale": np.maximum(reach / top, 1 / (512 * top)).astype(stored)}
    low, high = real(desc.q_min), real(desc.q_max)
    scale = np.maximum(reach / (high if mode == "symmetric" else high - low), real(ml_dtypes.finfo(stored).tiny))
    scale = np.where(spread == 0, 1, scale).astype(stored)
    if mode == "symmetric":
        return {"scale": scale}
    zero_point = np.rint(np.clip(low + below / scale.astype(real), low, high))
    return {"scale": scale, "zero_point": np.where(np.isnan(zero_point), low, zero_point).astype(np.int32)}


def _in_arithmetic(desc: Quantization, x: Array) -> Array:
    return np.array(x, np.float64 if desc.element == "f64" else np.float32)


@rule.register
def _(
    desc: dynamic.ComputedScale, input: Array, scale_ub: Any = None, valid_rows: Any = None, seed: Any = None
) -> dict[str, Array]:
    counted = _in_arithmetic(desc, input)
    if valid_rows is not None:
        rows = counted.reshape(math.prod(desc.shape[:-1]), math.prod(desc.shape[-1:]))
        rows[max(0, np.asarray(valid_rows).item()) :] = 0
    scales = computed_scales(desc, desc.mode, counted, scale_ub)
    return scales | (
        quantize(desc, input, seed, **scales) if isinstance(desc, dynamic.DynamicQuantizeDescriptor) else {}
    )


@rule.register
def _(
    desc: dynamic.GatedQuantizeDescriptor, gate: Array, up: Array, scale: Any = None, scale_ub: Any = None
) -> dict[str, Array]:
    """With `scale` given to a dynamic op, these are the codes for that scale."""
    activated = FUNCTIONS[desc.activation].value(widen(gate).ravel()).reshape(gate.shape)
    x = _in_arithmetic(desc, activated) * _in_arithmetic(desc, up)
    scales = computed_scales(desc, "symmetric", x, scale_ub) if desc.dynamic else {}
    return scales | quantize(desc, x, scale=scales["scale"] if scale is None else scale)
