"""The reference for RMS normalization with quantization."""

from typing import Any

import numpy as np

from quantplan.ops.normalization import RmsNormQuantizeDescriptor
from quantplan.reference.affine import quantize
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.dynamic import computed_scales


def _pairwise(terms: Array) -> Array:
    """Along the last axis, whose extent is a power of two."""
    half = terms.shape[-1] // 2
    return _pairwise(terms[..., :half]) + _pairwise(terms[..., half:]) if half else terms[..., 0]


def _sum_of_squares(h: Array) -> Array:
    *rows, width = h.shape
    rounds = -(-width // 2048)
    padded = np.zeros((*rows, 2048 * rounds), h.dtype)
    padded[..., :width] = h * h
    sums = np.zeros((*rows, 256), h.dtype)
    for leaves in np.moveaxis(_pairwise(padded.reshape(*rows, rounds, 256, 8)), -2, 0):
        sums += leaves
    return _pairwise(sums)


@rule.register
def _(
    desc: RmsNormQuantizeDescriptor,
    input: Array,
    weight: Array,
    residual: Array | None = None,
    scale: Any = None,
    scale_ub: Any = None,
) -> dict[str, Array]:
    real: Any = np.float64 if desc.element == "f64" else np.float32
    stored = input if residual is None else (input.astype(real) + residual.astype(real)).astype(input.dtype)
    h = stored.astype(real)
    inverse = real(1) / np.sqrt(_sum_of_squares(h) / real(desc.shape[-1]) + real(desc.eps))
    y = h * inverse[..., None] * weight.astype(real)
    scales = computed_scales(desc, "symmetric", y, scale_ub) if desc.dynamic else {}
    kept = {} if desc.with_residual is False else {"residual_output": stored}
    return scales | kept | quantize(desc, y, scale=scales.get("scale", scale))
