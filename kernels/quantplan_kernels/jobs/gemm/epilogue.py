"""The arithmetic from a GEMM's accumulators to its output, for every schedule on both back ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64
from quantplan_kernels.dsl.memory import from_word
from quantplan_kernels.dsl.primitives import at_most, branch, fma, lane_numbers, where
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.formulas.unary import GATES, UPS, Up, at_precision
from quantplan_kernels.jobs.gemm.routing import Routing
from quantplan_kernels.jobs.tensors import OptionalTensor, Tensor
from quantplan_kernels.math.precision import APPROXIMATE_BITS


class Tokens(NamedTuple):
    """What the epilogue has loaded for some rows of the activation."""

    scale: Lanes | None = None
    zero_point: Lanes | None = None


class Channels(NamedTuple):
    """What it has loaded for some rows of the weight."""

    scale: Lanes | None
    bias: Lanes


@dataclass(frozen=True)
class Epilogue:
    """It takes off a zero point, scales, adds the bias, applies a gate, and rounds once.

    With a gate, the accumulators' rows `2 j` and `2 j + 1` are the two halves of output `j`, wherever those are stored.
    That choice of rows is all that a mainloop sees of it.
    """

    element: str
    scaled: bool  # by a scale for each token and one for each row
    takes_zero_point: bool
    gate: str | None
    routing: Routing

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.element]

    @property
    def rows_per_output(self) -> int:
        return 2 if self.gate else 1

    def stored_row(self, p: Arguments, row: Lanes) -> Lanes:
        """Return where the weight and the bias keep a row of the accumulators."""
        return (row >> 1) * p.pair_pitch.to(row.dtype) + (row & 1) * p.pair_distance.to(row.dtype) if self.gate else row

    def tokens(self, p: Arguments, token: Lanes) -> Tokens:
        if not self.scaled:
            return Tokens()
        index = self.routing.activation_row(p, at_most(token, p.m - 1)) * p.per_token
        scale, zero_point = (
            OptionalTensor("activation_scale", FORMATS["f32"]),
            OptionalTensor("activation_zero_point", FORMATS["i32"]),
        )
        return Tokens(scale.load(p, index), zero_point.load(p, index) if self.takes_zero_point else None)

    def channels(self, p: Arguments, row: Lanes) -> Channels:
        row, none = self.stored_row(p, at_most(row, p.gemm_n - 1)), constant([-0.0] * len(row), f32)
        bias = branch(p.bias != 0, lambda: self.format.decode(Tensor("bias", self.format).load(p, row)), lambda: none)
        scale = OptionalTensor("weight_scale", FORMATS["f32"]).load(p, row * p.per_channel) if self.scaled else None
        return Channels(scale, bias)

    def has_zero_point(self, p: Arguments) -> Lanes | bool:
        return self.takes_zero_point and p.activation_zero_point | p.activation_zero_point_value != 0

    def subtract_zero_point(self, p: Arguments, acc: Lanes, tokens: Tokens, weight_sums: Callable[[], Lanes]) -> Lanes:
        """Return the accumulators in f32, as if the zero point had been taken from each activation."""

        def centred() -> Lanes:
            assert tokens.zero_point is not None
            return (acc.to(i64) - tokens.zero_point.to(i64) * weight_sums().to(i64)).to(f32)

        return branch(self.has_zero_point(p), centred, lambda: acc.to(f32))

    def linear(self, acc: Lanes, tokens: Tokens, channels: Channels) -> Lanes:
        """Return the linear layer's outputs in f32."""
        if tokens.scale is None or channels.scale is None:
            return acc + channels.bias
        return fma(acc.to(f32) * tokens.scale, channels.scale, channels.bias)

    def activate(self, p: Arguments, values: Lanes) -> Lanes:
        """Gate each two neighbouring lanes into one. With no gate, the values are the outputs."""
        if not self.gate:
            return values
        gate, up, second = GATES[self.gate], UPS.get(self.gate, Up()), p.gate_is_second != 0
        given = [from_word(getattr(p, parameter.name), f32) for parameter in gate.parameters]
        bits = 24 if self.element == "f32" else APPROXIMATE_BITS
        formula = at_precision(lambda a, b: up.forward(a, *given) * gate.forward(b, *given), bits)
        return formula(where(second, values[0::2], values[1::2]), where(second, values[1::2], values[0::2]))

    def column(self, row: Lanes) -> Lanes:
        """Return the output's column for a row of the accumulators."""
        return row >> 1 if self.gate else row

    def output_pitch(self, p: Arguments) -> Lanes:
        pitch: Lanes = self.column(p.gemm_n) + p.output_padding
        return pitch

    def output_index(self, p: Arguments, token: Lanes, row: Lanes) -> Lanes:
        return self.routing.output_row(p, token) * self.output_pitch(p) + self.column(row)

    def store(self, p: Arguments, token: Lanes, row: Lanes, values: Lanes) -> None:
        """Activate and store what `linear` gave for the rows from `row` on. If the first exists, all must."""

        def store() -> None:
            outputs = self.format.encode(self.activate(p, values))
            Tensor("output", self.format).store(p, self.output_index(p, token, row), outputs)

        branch((token < p.m) & (row < p.gemm_n), store)

    def finish(self, p: Arguments, token: Lanes, row: Lanes, acc: Lanes) -> None:
        """Do all of it for one token's accumulators of the rows from `row` on, which have no zero point left."""
        channels = self.channels(p, row + lane_numbers(len(acc), i64))
        self.store(p, token, row, self.linear(acc, self.tokens(p, token), channels))
