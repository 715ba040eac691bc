"""The reference for learnt scales: terms from the quotient as it is rounded, and sums in f64."""

from typing import Any

import numpy as np

from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops.learnable import LearnableFakeQuantizeBackwardDescriptor
from quantplan.reference.affine import Quantizer
from quantplan.reference.blocks import block_extents, totals
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.epilogue import Truth


def sums(
    desc: LearnableFakeQuantizeBackwardDescriptor, input: Array, d_output: Array, **scales: Any
) -> dict[str, Truth]:
    q, dy = Quantizer(desc, **scales, learnable=True), d_output.astype(np.float64)
    steps, inside = q.divide(input).astype(np.float64), q.mask(input)
    slope = np.where(np.isnan(input), np.nan, q.quantize(input) - q.zero - np.where(inside, steps, 0))
    terms = {"d_scale": dy * slope} | (
        {} if desc.quantized in FP8 else {"d_zero_point": np.where(inside, 0, -dy * q.scale)}
    )
    return {name: Truth(*(totals(one, block_extents(desc)) for one in (x, np.abs(x)))) for name, x in terms.items()}


@rule.register
def _(desc: LearnableFakeQuantizeBackwardDescriptor, input: Array, d_output: Array, **scales: Any) -> dict[str, Array]:
    q, dtype = Quantizer(desc, **scales, learnable=True), TRAITS[desc.scale_element or desc.element].dtype
    found = {name: one.value.astype(dtype) for name, one in sums(desc, input, d_output, **scales).items()}
    return {"d_input": q.round(np.where(q.mask(input), d_output.astype(q.real), 0)), **found}
