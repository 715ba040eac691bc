"""Operands given as Python numbers: their checks, and the bits that kernels get."""

from collections.abc import Callable
from functools import cache, lru_cache
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.runtime.float_mode import in_default_mode


def is_number(value: object) -> bool:
    """Python's and NumPy's numbers count, ml_dtypes' included; truth values do not."""
    if isinstance(value, np.generic):
        return value.dtype.kind in "iuf" or type(value).__module__ == "ml_dtypes"
    return isinstance(value, Real) and not isinstance(value, bool)


@lru_cache(maxsize=1024)
@in_default_mode
def bits(value: float, element: ElementKind) -> int:
    """The stored bits of the `element` nearest to `value`, which is not -0."""
    dtype = TRAITS[element].dtype
    with np.errstate(over="ignore", under="ignore"):
        return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))


@cache
def positive_float(element: ElementKind) -> Callable[[Any], int]:
    infinity = bits(inf, element)

    @in_default_mode
    def read(value: Any) -> int:
        stored = bits(float(value), element) if value > 0 else 0
        if not 0 < stored < infinity:
            raise ValueError(f"expected a number that is finite and positive in {element}, got {value}")
        return stored

    return read


@cache
def finite_float(element: ElementKind) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if not abs(value) < inf:
            raise ValueError(f"expected a finite number, got {value}")
        return bits(float(value) + 0.0, element)

    return read


def count(value: Any) -> int:
    """Any integer, which a kernel will clamp to what there is."""
    if not (type(value) is int or isinstance(value, Integral)):
        raise ValueError(f"expected an integer, got {value!r}")
    return min(max(int(value), 0), 2**62)


@lru_cache(maxsize=256)
def integer_within(low: int, high: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if not ((type(value) is int or isinstance(value, Integral)) and low <= int(value) <= high):
            raise ValueError(f"expected an integer from {low} to {high}, got {value!r}")
        return int(value) % 2**64

    return read
