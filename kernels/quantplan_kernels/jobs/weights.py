"""Packed weights as a kernel's operand, and the job of decoding them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from quantplan_kernels import memory
from quantplan_kernels.formats import FORMATS
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.lanes import Lanes, constant, f32, i64, u32
from quantplan_kernels.tensors import Tensor
from quantplan_kernels.tracing import Arguments
from quantplan_kernels.weights import nf4
from quantplan_kernels.weights.blocks import BlockFormat, Bytes
from quantplan_kernels.weights.gguf import GGUF_FORMATS
from quantplan_kernels.weights.offsets import Offset

_ZERO = constant(0, i64)


@dataclass(frozen=True)
class GgufWeights:
    """The blocks at `weight`. Weights are counted from number `first`, which starts a block."""

    format: BlockFormat

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return memory.misalignment(p.weight, self.format.alignment())

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = _ZERO) -> Iterator[Lanes]:
        """The weights at `index + further`, run by run. The loads are made now, and the arithmetic as each is taken.

        `further` is whole blocks, so that calls with one `index` share some work.
        """
        weights = self.format.weights
        address = sum(((n >> weights.bit_length() - 1) * self.format.size for n in (p.first, index, further)), p.weight)
        at = Offset(index.to(u32) >> lanes.bit_length() - 1, lanes) % weights
        runs = self.format.runs(Bytes(address, self.format.alignment() if lanes > 1 else 1), at, lanes)
        return (run.values()[:lanes] for run in runs)


class Nf4Weights:
    """The codes at `weight`, with an `absmax` for each `1 << block_shift`. Weights are counted from number `first`."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_first: Lanes = p.first & min(lanes, nf4.SHORTEST_BLOCK) - 1
        return memory.misalignment(p.weight, lanes // 2) | of_first

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = _ZERO) -> Iterator[Lanes]:
        index, length = p.first + index + further, min(lanes, nf4.SHORTEST_BLOCK)
        source, parts = Bytes(p.weight + (index >> 1), max(1, length // 2)), range(0, lanes, length)
        codes = [source.read(Offset.of(part // 2), source.alignment) for part in parts]
        if lanes == 1:
            codes[0] <<= (index.to(u32) & 1) * 4
        scales = [memory.load(absmax_address(p, index + part), f32) for part in parts]
        return (nf4.levels(words, length) * scale for words, scale in zip(codes, scales, strict=True))


def absmax_address(p: Arguments, index: Lanes) -> Lanes:
    address: Lanes = p.absmax + (index >> (p.block_shift & 15)) * 4
    return address


Weights: TypeAlias = GgufWeights | Nf4Weights


def weights_of(format: str) -> Weights:
    return Nf4Weights() if format == "NF4" else GgufWeights(GGUF_FORMATS[format])


@dataclass(frozen=True)
class Decode(Elementwise):
    """A map with no input but its context. The vectors of one call lie whole blocks apart."""

    context: Weights  # type: ignore[assignment]

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, *, one_context: bool = False) -> None:
        fetched = [self.context.fetch(p, indices[0], lanes, index - indices[0]) for index in indices]
        for index, runs in zip(indices, fetched, strict=True):
            for number, values in enumerate(runs):
                self._finish(p, index + number * len(values), values, [])


def dequantize(format: str, element: str, tables: str | None) -> Decode:
    """`tables` names the release that the code books come from, so that a cached kernel never has another's."""
    return Decode(lambda values: values, weights_of(format), [], [Tensor("output", FORMATS[element])], f32)
