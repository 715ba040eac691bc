"""The reference for the gated activations."""

import numpy as np

from quantplan.ops.gated import GatedActivationBackwardDescriptor, GatedActivationDescriptor
from quantplan.reference.accuracy import Truth, truth, widen
from quantplan.reference.dispatch import Array
from quantplan.reference.unary import FUNCTIONS, Function, gradient, sigmoid, sigmoid_slope

GATES = {
    "glu": Function(sigmoid, sigmoid_slope),
    "reglu": FUNCTIONS["relu"],
    "swiglu": FUNCTIONS["silu"],
    "geglu": FUNCTIONS["gelu"],
}


@truth.register
def _(desc: GatedActivationDescriptor, x: Array) -> dict[str, Truth]:
    a, b = np.split(widen(x), 2, desc.axis)
    gate = GATES[desc.kind].value(b)
    return {"y": Truth(a * gate, gate, a, is_gate=True)}


@truth.register
def _(desc: GatedActivationBackwardDescriptor, dy: Array, x: Array) -> dict[str, Truth]:
    (a, b), dy = np.split(widen(x), 2, desc.axis), widen(dy)
    gate = GATES[desc.kind].value(b)
    halves = zip((dy * gate, gate, dy), gradient(GATES[desc.kind], dy * a, b), strict=False)
    value, function, factor = (np.concatenate(pair, desc.axis) for pair in halves)
    return {"dx": Truth(value, function, factor, is_gate=True)}
