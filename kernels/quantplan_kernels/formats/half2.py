"""Pairs of f16 or bf16 in u32 words, as the tensor cores take them."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, broadcast, constant, f32, join, u32
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat

_MINUS_ZEROS = 0x80008000


class Half2(NamedTuple):
    """Arithmetic on pairs of one 16-bit float type."""

    element: str
    round_once: bool = False  # weights are worked out in f32, at about twice the instructions
    rest: bool = False  # of a value, what rounding it leaves out

    @classmethod
    def of(cls, format: NumberFormat) -> "Half2 | None":
        return next((cls(element) for element in ("f16", "bf16") if FORMATS[element] is format), None)

    @property
    def whole(self) -> int:
        """From this number to its double, the type holds just the whole numbers, and counts them in its low bits."""
        return {"f16": 1024, "bf16": 128}[self.element]

    def pairs(self, x: Lanes) -> Lanes:
        format = FORMATS[self.element]
        return format.encode(x - format.decode(format.encode(x)) if self.rest else x).view(u32)

    def twice(self, x: Lanes | float) -> Lanes:
        return self.pairs(broadcast(x if isinstance(x, Lanes) else constant(x, f32), 2))

    def fma(self, a: Lanes, b: Lanes, c: Lanes | None = None) -> Lanes:
        c = constant(_MINUS_ZEROS, u32) if c is None else c
        return ptx(f"fma.rn.{self.element}x2 $0, $1, $2, $3;", u32, a, b, c)

    def clamp(self, x: Lanes, low: Lanes, high: Lanes) -> Lanes:
        raised = ptx(f"max.{self.element}x2 $0, $1, $2;", u32, x, low)
        return ptx(f"min.{self.element}x2 $0, $1, $2;", u32, raised, high)

    def extremes(self, pairs: Lanes, *, signed: bool) -> Lanes:
        """Pairs that have the largest magnitude or, if `signed`, the largest and the least value; or any NaN."""

        def best(name: str, x: Lanes) -> Lanes:
            return reduce(partial(ptx, f"{name}.NaN.{self.element}x2 $0, $1, $2;", u32), x)

        if signed:
            return join([best("max", pairs), best("min", pairs)])
        return best("max", ptx(f"abs.{self.element}x2 $0, $1;", u32, pairs))


class Unscaled(NamedTuple):
    """Neighbouring weights, each of which is `scale` times a 16-bit float, plus any `offset`."""

    eights: Iterator[Lanes]  # those floats, in four pairs at a time
    scale: Lanes  # f32
    offset: Lanes | None = None

    def pairs(self, half2: Half2) -> Iterator[Lanes]:
        scale, offset = half2.twice(self.scale), None if self.offset is None else half2.twice(self.offset)
        return (half2.fma(eight, scale, offset) for eight in self.eights)


BF16_PARTS = Half2("bf16", True), Half2("bf16", True, rest=True)  # their sum is within 2^-17 of an f32
