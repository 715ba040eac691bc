"""The jobs of the ops that are given their affine scales."""

from dataclasses import dataclass
from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.memory import from_word
from quantplan_kernels.dsl.primitives import clamp, rint
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formulas.affine import Affine, FloatAffine, Grid
from quantplan_kernels.formulas.unary import KINDS, at_precision
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.lookup import LOOKUPS
from quantplan_kernels.jobs.scaling import Source
from quantplan_kernels.jobs.tensors import OptionalTensor, PaddedTensor, SeldomPaddedTensor, Tensor
from quantplan_kernels.math.precision import APPROXIMATE_BITS


class Stored(NamedTuple):
    scale: Lanes
    zero_point: Lanes


@dataclass(frozen=True)
class AffineScales:
    """A scale and a zero point for each block."""

    formulas: Affine
    scale: Tensor
    zero_point: Tensor

    @property
    def output(self) -> Tensor:
        """For what `formulas.quantize` returns."""
        return Tensor("output", self.formulas.codes.encoded)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return self.scale.misalignment(p, lanes) | self.zero_point.misalignment(p, lanes)

    def load(self, p: Arguments, block: Lanes, lanes: int = 1) -> Stored:
        return Stored(self.scale.load(p, block, lanes), self.zero_point.load(p, block, lanes))

    def prepare(self, p: Arguments, stored: Stored) -> Grid:
        scale = self.scale.format.decode(stored.scale)
        low, high = from_word((p.q_min, p.q_max), scale.dtype)
        zero = self.zero_point.format.decode(stored.zero_point)
        if zero.dtype.kind == "f" and not isinstance(self.formulas, FloatAffine):  # it is learnt
            zero = clamp(rint(zero), low, high)
        return Grid(scale, self.formulas.invert(scale), zero.to(scale.dtype), low, high)


def affine_scales(
    quantized: str, scale_element: str, division: str, *, single: bool = False, learnable: bool = False
) -> AffineScales:
    exact, codes, scale_format = division == "exact", FORMATS[quantized], FORMATS[scale_element]
    return AffineScales(
        (FloatAffine if codes.small else Affine)(exact, codes),
        (OptionalTensor if single else Tensor)("scale", scale_format),
        OptionalTensor("zero_point", scale_format if learnable else FORMATS["i32"]),
    )


def source(element: str, activation: str | None) -> Source:
    """`input`, or with an activation `activation(gate) * up`."""
    data = FORMATS[element]
    if activation is None:
        return Source([SeldomPaddedTensor("input", data)], data.arithmetic)
    function = at_precision(KINDS[activation].forward, APPROXIMATE_BITS)
    halves = [PaddedTensor("gate", data), PaddedTensor("up", data)]
    return Source(halves, data.arithmetic, lambda gate, up: function(gate) * up)


def gated(element: str, activation: str, quantized: str, scale_element: str, division: str, lookup: str) -> Elementwise:
    inputs, arithmetic, combine = source(element, activation)
    scales = affine_scales(quantized, scale_element, division, single=lookup == "tensor")

    def formula(grid: Grid, gate: Lanes, up: Lanes) -> Lanes:
        return scales.formulas.quantize(grid, combine(gate, up))

    return Elementwise(formula, LOOKUPS[lookup](scales), inputs, [scales.output], arithmetic)


def mapping(
    op: str, element: str, quantized: str, scale_element: str, division: str, lookup: str, manner: str | None = None
) -> Elementwise:
    """`manner` may be `stochastic` or `learnable`."""
    data, codes = FORMATS[element], FORMATS[quantized]
    x, y, dy, dx = (Tensor(name, data) for name in ("input", "output", "d_output", "d_input"))
    scales = affine_scales(
        quantized, scale_element, division, single=lookup == "tensor", learnable=manner == "learnable"
    )
    *inputs, output = {
        "quantize": (SeldomPaddedTensor("input", data), scales.output),
        "dequantize": (Tensor("input", codes), y),
        "fake_quantize": (x, y),
        "quantize_backward": (x, dy, dx),
        "dequantize_backward": (dy, dx),
        "fake_quantize_backward": (x, dy, dx),
    }[op]
    formula, context = getattr(scales.formulas, op), LOOKUPS[lookup](scales)
    return Elementwise(formula, context, inputs, [output], data.arithmetic, manner == "stochastic")
