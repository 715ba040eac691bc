"""The jobs of `RmsNormQuantize`.

Where no scale block leaves its row, `fused` does it all. Otherwise `norms` adds the residual and leaves each row's
amax and inverse RMS in the workspace. The amaxes give a tensor's one scale, with which `fused` goes over the rows
again. For other blocks, `scales` and `codes` take the normalized values as an input like any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u64
from quantplan_kernels.dsl.memory import from_word
from quantplan_kernels.dsl.primitives import absolute, at_most, branch, fold, lane_numbers, larger_amax, where
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.formulas import normalization as formulas
from quantplan_kernels.formulas.normalization import LEAF
from quantplan_kernels.jobs.affine import AffineScales, affine_scales
from quantplan_kernels.jobs.dynamic import KeptAmaxes, ScratchTensor, computed_scales
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.lookup import LOOKUPS
from quantplan_kernels.jobs.scaling import MAGNITUDE, Rule, Scaling, Source
from quantplan_kernels.jobs.tensors import Tensor
from quantplan_kernels.math.division import divide


class Part(NamedTuple):
    """Elements of a row. As for a `Tensor`, `column` is where an aligned vector starts, or else each element's own."""

    row: Lanes
    column: Lanes
    lanes: int
    present: Lanes | bool = True  # where this is false they count as zeros, and memory is not touched
    real: Lanes | None = None  # the other lanes lie past the end, and repeat the last elements

    @classmethod
    def loose(cls, row: Lanes, first: Lanes, end: Lanes, unit: int, present: Lanes | bool = True) -> "Part":
        """A leaf at any alignment, which may be cut short."""
        columns, last_unit = (
            first + lane_numbers(LEAF, i64),
            end + constant([i % unit - unit for i in range(LEAF)], i64),
        )
        return cls(row, at_most(columns, last_unit), 1, present, columns < end)

    def place(self, p: Arguments, gap: Lanes | int = 0) -> Lanes:
        index: Lanes = self.row * (p.width.value + gap) + self.column
        return index

    def load(self, p: Arguments, tensor: Tensor, index: Lanes) -> Lanes:
        zeros = constant([0] * (len(index) * self.lanes), tensor.format.storage)
        return branch(self.present, lambda: tensor.load(p, index, self.lanes), lambda: zeros)

    def store(self, p: Arguments, tensor: Tensor, raw: Lanes) -> None:
        branch(self.present, lambda: tensor.store(p, self.place(p), raw))


class Norm:
    """From the operands to the normalized values. `h`, the input plus the residual, is passed around as stored."""

    def __init__(self, element: str, *, added: bool = False) -> None:
        self.added = added  # by an earlier kernel
        self.data = data = FORMATS[element]
        self.wide = FORMATS["f64" if element == "f64" else "f32"]
        self.input, self.residual, self.kept = (Tensor(one, data) for one in ("input", "residual", "residual_output"))
        self.weight, self.narrow_weight = (Tensor("weight", one) for one in (self.wide, _narrow(data)))
        self.inverses = ScratchTensor("workspace", self.wide, number=1)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        """Zero if `lanes` elements can be moved at once, from any column that is a multiple of `lanes`."""
        weight = where(p.weight_is_narrow != 0, *(t.misalignment(p, lanes) for t in (self.narrow_weight, self.weight)))
        tensors = [tensor.misalignment(p, lanes) for tensor in (self.input, self.residual, self.kept)]
        rows: Lanes = self.input.drift(p, lanes, p.input_padding) | p.width.value & lanes - 1
        return reduce(or_, tensors, weight | rows)

    def add(self, p: Arguments, parts: Sequence[Part]) -> tuple[Lanes, ...]:
        """Each part's `h`, which also goes to `residual_output` if there is one."""
        if self.added:
            return self.again(p, parts)
        hidden = self._sums(p, parts)

        def keep() -> None:
            for part, h in zip(parts, hidden, strict=True):
                part.store(p, self.kept, h)

        branch(p.residual_output != 0, keep)
        return hidden

    def again(self, p: Arguments, parts: Sequence[Part]) -> tuple[Lanes, ...]:
        """The `h` that `add` gave, which may have overwritten what it came from."""
        return branch(
            p.residual_output != 0,
            lambda: tuple(part.load(p, self.kept, part.place(p)) for part in parts),
            lambda: self._sums(p, parts),
        )

    def leaves(self, part: Part, h: Lanes) -> Lanes:
        x = self.data.decode(h)
        return formulas.leaves(x if part.real is None else where(part.real, x, 0))

    def inverse(self, p: Arguments, squares: Lanes) -> Lanes:
        return formulas.inverse_rms(squares, *from_word((p.terms, p.eps), squares.dtype))

    def normalized(self, p: Arguments, parts: Sequence[Part], hidden: Sequence[Lanes], inverse: Lanes) -> list[Lanes]:
        def weights(tensor: Tensor) -> tuple[Lanes, ...]:
            loaded = [part.load(p, tensor, part.column) for part in parts]
            return tuple(tensor.format.decode(raw).to(inverse.dtype) for raw in loaded)

        is_narrow = self.narrow_weight != self.weight and p.weight_is_narrow != 0
        found = branch(is_narrow, lambda: weights(self.narrow_weight), lambda: weights(self.weight))
        return [formulas.normalize(self.data.decode(h), inverse, w) for h, w in zip(hidden, found, strict=True)]

    def _sums(self, p: Arguments, parts: Sequence[Part]) -> tuple[Lanes, ...]:
        data, inputs = self.data, tuple(part.load(p, self.input, part.place(p, p.input_padding)) for part in parts)

        def with_residual() -> tuple[Lanes, ...]:
            others = [part.load(p, self.residual, part.place(p)) for part in parts]
            return tuple(data.encode(data.decode(x) + data.decode(r)) for x, r in zip(inputs, others, strict=True))

        return branch(p.residual != 0, with_residual, lambda: inputs)


def _narrow(data: NumberFormat) -> NumberFormat:
    return data if data.bits == 16 else FORMATS["f32"]


@dataclass(frozen=True)
class Normalizing:
    """A row has a scale for each `span` of columns. Those of the next row are `row_scales` further on."""

    norm: Norm
    rule: Rule | None  # with none, the scales are given
    stored: AffineScales | None = None
    output: Tensor | None = None  # with none, each row's inverse RMS is kept instead

    @property
    def unit(self) -> int:
        return self.output.format.per_byte if self.output else 1

    def aligned(self, p: Arguments) -> Lanes:
        return self.norm.misalignment(p, LEAF) | (self.output.misalignment(p, LEAF) if self.output else 0) == 0

    def inverse(self, p: Arguments, row: Lanes, squares: Lanes, stores: Lanes | bool) -> Lanes:
        inverse = self.norm.inverse(p, squares)
        branch(not self.output and stores, lambda: self.norm.inverses.store(p, row, inverse))
        return inverse

    def amax(self, part: Part, y: Lanes) -> Lanes:
        amax = fold(larger_amax, absolute(y))
        return amax if isinstance(part.present, bool) else where(part.present, amax, 0)

    def settle(self, p: Arguments, part: Part, amax: Callable[[], Lanes], leads: Lanes | bool = True) -> Any:
        """The scale of the span that `part` starts in, ready for `write`. A computed one is stored if it `leads`."""
        block = part.row * p.row_scales + divide(part.column[0].to(u64), p.span)[0].to(i64)
        if not self.rule:
            assert self.stored
            inside = block if isinstance(part.present, bool) else where(part.present, block, 0)
            return self.stored.prepare(p, self.stored.load(p, inside))
        rule, decided = self.rule, self.rule.decide(p, (amax(),))
        branch(leads & part.present, lambda: rule.store(p, block, decided))
        return rule.prepare(p, decided)

    def write(self, p: Arguments, part: Part, scales: Any, y: Lanes) -> None:
        if self.output and self.stored:
            part.store(p, self.output, self.stored.formulas.quantize(scales, y))


@dataclass(frozen=True)
class Normalized(Tensor):
    """The normalized values as if they were in memory, once `norms` has run."""

    norm: Norm = field(kw_only=True)

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        return self.norm.input.address(p, index)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return self.norm.misalignment(p, lanes)

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        row, column = (n.to(i64) for n in divide(index.to(u64), p.width))
        norm, part = self.norm, Part(row, column, lanes)
        return norm.normalized(p, [part], norm.again(p, [part]), norm.inverses.load(p, row))[0]


def fused(element: str, dynamic: bool, quantized: str, scale_element: str, division: str, added: bool) -> Normalizing:
    rule = computed_scales("symmetric", quantized, scale_element, division) if dynamic else None
    stored = affine_scales(quantized, scale_element, division, single=True)
    return Normalizing(Norm(element, added=added), rule, stored, stored.output)


def norms(element: str) -> Normalizing:
    norm = Norm(element)
    return Normalizing(norm, KeptAmaxes([ScratchTensor("workspace", norm.wide)]))


def scales(element: str, quantized: str, scale_element: str) -> Scaling:
    return Scaling(_source(element), MAGNITUDE, computed_scales("symmetric", quantized, scale_element, "exact"))


def codes(element: str, quantized: str, scale_element: str, division: str, lookup: str) -> Elementwise:
    inputs, arithmetic, _ = _source(element)
    stored = affine_scales(quantized, scale_element, division)
    return Elementwise(stored.formulas.quantize, LOOKUPS[lookup](stored), inputs, [stored.output], arithmetic)


def _source(element: str) -> Source:
    norm = Norm(element)
    return Source([Normalized("input", norm.wide, norm=norm)], norm.wide.arithmetic)
