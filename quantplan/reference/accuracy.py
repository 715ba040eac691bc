"""True values for the ops whose results are only bounded, and how far results lie from them.

True values are long doubles. Where that type is no wider than f64, as on Windows, they are too coarse to judge f64.
"""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from quantplan.core.sku import PrecisionGuarantee
from quantplan.interop.elements import TRAITS, ElementKind, arithmetic_of
from quantplan.reference.dispatch import Array, rule
from quantplan.reference.special import Real


class Truth(NamedTuple):
    """An output's true value, and the same as a product: a function of one operand times the other operands."""

    value: Array
    function: Array
    factor: Array | float = 1
    is_slope: bool = False  # the function is a derivative
    is_gate: bool = False


@singledispatch
def truth(desc: object, **inputs: Any) -> dict[str, Truth]:
    raise TypeError(f"no true values are registered for {type(desc).__name__}")


def _limits(element: ElementKind) -> Any:
    return ml_dtypes.finfo(TRAITS[element].dtype)


def widen(stored: Array) -> Array:
    return np.asarray(stored).astype(np.float64).astype(Real)


def ulp(value: Array, element: ElementKind) -> Any:
    """The spacing of `element` at each value, which stops growing at the largest finite one."""
    info = _limits(element)
    size = np.fmin(np.maximum(np.abs(value), float(info.smallest_normal)), float(info.max))
    return np.ldexp(Real(1), np.frexp(size)[1] - 1 - info.nmant)


def nearest(value: Array, element: ElementKind) -> Array:
    """Rounded once, as a cast by way of another type would not be."""
    spacing = ulp(value, element)
    return np.asarray(np.rint(value / spacing) * spacing).astype(np.float64).astype(TRAITS[element].dtype)


@rule.register(object)
def _rounded_truth(desc: Any, **inputs: Array) -> dict[str, Array]:
    """The rule of every op that has none of its own."""
    return {name: nearest(one.value, desc.element) for name, one in truth(desc, **inputs).items()}


def error_shares(
    desc: Any, guarantee: PrecisionGuarantee, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> dict[str, Array]:
    """Each output element's error as a share of what `guarantee` allows it. The guarantee holds if none exceeds 1."""
    with np.errstate(all="ignore"):
        truths = truth(desc, **inputs)
        return {name: share_of(guarantee, truths[name], outputs[name], desc.element) for name in truths}


def share_of(guarantee: PrecisionGuarantee, true: Truth, stored: Array, element: ElementKind) -> Array:
    """`error_shares` for one output whose truth is at hand."""
    arithmetic = np.finfo(TRAITS[arithmetic_of(element)].dtype)
    tiny, ulps = 2.0 ** (-990 if element is ElementKind.F64 else -100), guarantee.max_ulp or 0
    actual, factor, size = widen(stored), np.abs(true.factor), np.abs(true.function)

    floor = np.maximum(np.where(size < tiny, tiny, 0), guarantee.max_abs_error or 0) * factor if ulps else 0
    if true.is_gate:
        allowed = np.fmax(ulps * ulp(true.function, element) * factor, floor) + ulp(true.value, element)
    else:
        allowed = np.fmax(ulps * ulp(true.value, element), floor)
    allowed = np.where((np.abs(true.value) < tiny) & (allowed > 0), np.maximum(allowed, tiny), allowed)

    # An infinite result stands for everything from the next power of two on.
    overflow = np.ldexp(Real(1), _limits(element).maxexp)
    error = np.where(np.isinf(actual), overflow - np.sign(actual) * true.value, np.abs(actual - true.value))
    share = np.where(np.isfinite(true.value), np.maximum(error, 0) / allowed, np.inf)

    best = widen(nearest(true.value, element))
    right = (actual == best) | (np.isnan(actual) & np.isnan(best))
    # Nothing is claimed where the arithmetic cannot hold a slope, nor for infinity times what may have become 0.
    exempt = (true.is_slope & (size > arithmetic.max) & np.isfinite(size)) | (np.isinf(factor) & (size < tiny))
    share = np.where(np.isnan(share), np.inf, share)
    return np.where(exempt & (ulps > 0), 0, np.where(right & (share > 1), 0, share)).astype(np.float64)
