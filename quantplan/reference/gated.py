"""The reference for the gated activations."""

from typing import Any

import numpy as np

from quantplan.interop.elements import TRAITS, arithmetic_of
from quantplan.ops.gated import GatedActivation, GatedActivationBackwardDescriptor, GatedActivationDescriptor
from quantplan.reference.accuracy import Truth, truth, widen
from quantplan.reference.dispatch import Array
from quantplan.reference.unary import FUNCTIONS, Function, damped, gradient, sigmoid, sigmoid_slope

GATES = {
    "glu": Function(sigmoid, sigmoid_slope),
    "reglu": FUNCTIONS["relu"],
    "swiglu": FUNCTIONS["silu"],
    "geglu": FUNCTIONS["gelu"],
    "geglu_tanh": FUNCTIONS["gelu_tanh"],
}
_UNCHANGED = Function(lambda a: a, np.ones_like)


def functions(desc: GatedActivation) -> tuple[Function, Function]:
    """Those of `a` and of `b`."""
    if desc.kind in GATES:
        return _UNCHANGED, GATES[desc.kind]
    alpha, limit = widen(np.array([desc.alpha, desc.limit], TRAITS[arithmetic_of(desc.element)].dtype))
    silu_slope: Any = FUNCTIONS["silu"].slope

    def gate(b: Array) -> Any:
        return damped(np.minimum(b, limit), sigmoid(alpha * np.minimum(b, limit)))

    up = Function(lambda a: np.clip(a, -limit, limit) + 1, np.ones_like, flat=lambda a: ~(np.abs(a) <= limit))
    return up, Function(gate, lambda b: silu_slope(alpha * b), flat=lambda b: ~(b <= limit))


def places(desc: GatedActivation) -> tuple[Array, Array]:
    """The indices along the axis of `a` and of `b`."""
    every = np.arange(desc.shape[desc.axis])
    first, second = np.split(every, 2)
    return {"second": (first, second), "first": (second, first), "even": (every[1::2], every[::2])}[desc.gate]


@truth.register
def _(desc: GatedActivationDescriptor, x: Array) -> dict[str, Truth]:
    (up, gate), (a, b) = functions(desc), (widen(x).take(place, desc.axis) for place in places(desc))
    factor, function = up.value(a), gate.value(b)
    return {"y": Truth(factor * function, function, factor, is_gate=True)}


@truth.register
def _(desc: GatedActivationBackwardDescriptor, dy: Array, x: Array) -> dict[str, Truth]:
    (up, gate), (a, b) = functions(desc), (widen(x).take(place, desc.axis) for place in places(desc))
    dy, opened, order = widen(dy), gate.value(b), np.argsort(np.concatenate(places(desc)))
    da = gradient(up, dy * opened, a)
    halves = zip((da.value, opened, dy * da.function), gradient(gate, dy * up.value(a), b), strict=False)
    value, function, factor = (np.concatenate(pair, desc.axis).take(order, desc.axis) for pair in halves)
    return {"dx": Truth(value, function, factor, is_gate=True)}
