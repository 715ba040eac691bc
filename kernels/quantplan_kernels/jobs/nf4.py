"""The job of encoding NF4."""

from dataclasses import dataclass

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64, multiply, u8, u32
from quantplan_kernels.dsl.primitives import at_most, maximum, where
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.formats.weights import nf4
from quantplan_kernels.jobs.scaling import MAGNITUDE, Amaxes, Scaling, Source
from quantplan_kernels.jobs.tensors import Tensor

_CODES = NumberFormat(4, u8, lambda raw: nf4.LEVELS["nf4"].values(raw.view(u32), 2 * len(raw)), nf4.NF4.encode)


class _Absmax:
    """Blocks are counted from number `first_block`."""

    def decide(self, p: Arguments, amaxes: Amaxes) -> Lanes:
        return amaxes[0]

    def store(self, p: Arguments, block: Lanes, stored: Lanes) -> None:
        Tensor("absmax", FORMATS["f32"]).store_anywhere(p, p.first_block + block, stored)

    def prepare(self, p: Arguments, stored: Lanes) -> Lanes:
        return 1 / maximum(stored, 1e-38)


@dataclass(frozen=True)
class _LastBlock(Tensor):
    """The `left` elements from number `first` on, taken a byte of codes at a time. An odd count has one to spare."""

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        return super().address(p, p.first + at_most(index, p.left - 1))

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return constant(1, i64)

    def store(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        super().store(p, index, where(index[0] + 1 < p.left, raw, raw & 0xF0 | nf4.PADDING))


def quantize(element: str, part: str) -> Scaling:
    """`part` is "whole" for the whole blocks, and "last" for a short one after them."""
    kind = _LastBlock if part == "last" else Tensor
    return Scaling(
        Source([kind("input", FORMATS[element])], f32), MAGNITUDE, _Absmax(), multiply, kind("output", _CODES)
    )
