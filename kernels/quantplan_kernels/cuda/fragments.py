"""Weights as the tensor cores take them: pairs of f16 or bf16 in u32 words, decoded two to an instruction."""

from typing import NamedTuple

from llvmlite import ir

from quantplan_kernels.cuda import shared
from quantplan_kernels.cuda.primitives import permute
from quantplan_kernels.cuda.ptx import instruction, ptx
from quantplan_kernels.formats import FORMATS
from quantplan_kernels.lanes import Lanes, broadcast, builder, constant, f32, i32, interleave, join, u16, u32
from quantplan_kernels.primitives import clamp, fma
from quantplan_kernels.weights import nf4
from quantplan_kernels.weights.blocks import Run

_MINUS_ZEROS = 0x80008000
_MOST_STEPS = 32  # codes of formats that have a minimum are below this


class Halves(NamedTuple):
    """Arithmetic on pairs of one 16-bit float type."""

    element: str

    @property
    def whole(self) -> int:
        """From this number to its double, the type holds just the whole numbers, and counts them in its low bits."""
        return {"f16": 1024, "bf16": 128}[self.element]

    def pairs(self, x: Lanes) -> Lanes:
        return FORMATS[self.element].encode(x).view(u32)

    def twice(self, x: Lanes | float) -> Lanes:
        return self.pairs(broadcast(x if isinstance(x, Lanes) else constant(x, f32), 2))

    def fma(self, a: Lanes, b: Lanes, c: Lanes | None = None) -> Lanes:
        c = constant(_MINUS_ZEROS, u32) if c is None else c
        return ptx(f"fma.rn.{self.element}x2 $0, $1, $2, $3;", u32, a, b, c)

    def of_run(self, run: Run) -> Lanes:
        """A run's weights. Codes less their zero are exact, so the only roundings are of the scale and the product."""
        if 2 * run.zero > self.whole:
            return self.pairs(run.values())
        # A scale can be much smaller than its weights, and would leave f16's range first. So the codes shrink instead.
        reach = 1 << run.zero.bit_length() if run.minimum is None else _MOST_STEPS
        shrink = reach if self.element == "f16" else 1
        zero, rest = (self.twice(-(self.whole + run.zero) / shrink), None)
        if run.minimum is not None:
            zero, rest = self._centre(run.scale, run.minimum, shrink)
        exponents = self.twice(self.whole)
        counted = interleave(permute(run.codes, exponents, 0x5150), permute(run.codes, exponents, 0x5352))
        steps = self.fma(counted, self.twice(1 / shrink), zero)
        return self.fma(steps, self.twice(run.scale * shrink if shrink > 1 else run.scale), rest)

    def _centre(self, scale: Lanes, minimum: Lanes, shrink: int) -> tuple[Lanes, Lanes]:
        """The code whose weight is nearest to 0, as `of_run` subtracts it, and that weight.

        Rounding the minimum itself to 16 bits would leave nothing of a weight in which the product all but cancels it.
        """
        ideal = fma(minimum, instruction("rcp.approx.ftz", scale), -self.whole)
        bounded = clamp(ideal, -self.whole - _MOST_STEPS, -self.whole)
        zero = self.twice(bounded * (1 / shrink) if shrink > 1 else bounded)
        code = fma(FORMATS[self.element].decode(zero.view(u16))[0], -shrink, -self.whole)
        return zero, self.twice(fma(code, scale, minimum))

    def nf4_pair(self, byte: Lanes) -> Lanes:
        return self.pairs(nf4.levels(byte, 2))

    def of_nf4(self, word: Lanes, absmax: Lanes, table: Lanes) -> Lanes:
        """`table` is where this thread's bank has the first `nf4_pair`. `dp4a` picks a byte and indexes by it."""
        picks = [constant(128 << 8 * byte, u32) for byte in range(4)]
        places = [ptx("dp4a.u32.u32 $0, $1, $2, $3;", i32, word, pick, table) for pick in picks]
        return self.fma(join([shared.load(place, u32) for place in places]), self.twice(absmax))

    def multiply(self, weights: Lanes, activations: Lanes, sums: Lanes) -> Lanes:
        """A warp's `sums + weights @ activations` for 16 rows, 16 columns and 8 tokens."""
        operands = [lane.ir for lanes in (weights, activations, sums) for lane in lanes]
        signature = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * 4), [lane.type for lane in operands])
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.element}.{self.element}.f32"
        text = name + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        result = builder().asm(signature, text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, True)
        return join([Lanes(builder().extract_value(result, lane), f32) for lane in range(4)])
