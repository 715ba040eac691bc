"""How many bits of a result must be right, and the evaluations that follow from that."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.lanes import DType, Lanes, constant, f32
from quantplan_kernels.dsl.primitives import fma
from quantplan_kernels.dsl.target import Primitive

Definition: TypeAlias = Callable[..., Lanes]

ROUGH_BITS = 11  # those of f16, the more precise of the 16-bit types
APPROXIMATE_BITS = 16  # what is left of the GPU's approximate instructions, far out in a tail

_bits: ContextVar[int] = ContextVar("bits")


@contextmanager
def good_to(bits: int) -> Iterator[None]:
    """Within this, results are for a format whose significand has `bits` bits."""
    token = _bits.set(bits)
    try:
        yield
    finally:
        _bits.reset(token)


def is_rough(bits: int = ROUGH_BITS) -> bool:
    return _bits.get() <= bits


def is_approximate() -> bool:
    """Whether the GPU's approximate instructions are good enough as they are."""
    return is_rough(APPROXIMATE_BITS)


def rough_on_gpu(primitive: Primitive[..., Lanes]) -> Callable[[Definition], Definition]:
    """Register what the GPU does from f32 with its approximate instructions, which have about 22 bits."""

    def register(definition: Definition) -> Definition:
        def overload(*args: Any) -> Lanes | None:
            narrow = all(arg.dtype == f32 for arg in args if isinstance(arg, Lanes))
            return definition(*args) if narrow and is_approximate() else None

        primitive.overload("cuda")(overload)
        return definition

    return register


class Fit(NamedTuple):
    end: float  # of the interval that it was fitted on
    coefficients: tuple[float, ...]  # lowest power first


Fits: TypeAlias = Mapping[int, Fit]


def shortest(fits: Fits) -> Fit:
    """The shortest polynomial that is precise enough."""
    return fits[min(bits for bits in fits if bits >= _bits.get())]


def polynomial(fits: Fits, x: Lanes) -> Lanes:
    *rest, highest = shortest(fits).coefficients
    total = constant(highest, x.dtype)
    for coefficient in reversed(rest):
        total = fma(total, x, coefficient)
    return total


def pieces(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats of falling size whose sum is `number`, to `count` times the precision of one."""
    first = float(dtype.type(float(number)))
    return [first, *pieces(number - Fraction(first), dtype, count - 1)] if count > 1 else [first]
