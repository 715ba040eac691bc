"""How a consumer warp of the few-token kernel multiplies one chunk of its rows by the tokens.

With one or two tokens a scale multiplies its run's sum in f32, which spares an instruction for each two weights. The
four threads that share a row have spans with different scales, whose sums the MMA would mix. So each thread takes two
of the MMA's eight columns, in which the other three's activations are zeros.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add
from typing import TypeAlias

from quantplan_kernels.dsl.cuda import mma, shared
from quantplan_kernels.dsl.cuda.primitives import interleave_halves
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, interleave, join, u32
from quantplan_kernels.dsl.primitives import fma, where
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, Span, WeightFormat
from quantplan_kernels.schedules.cuda.gemm.configs import SPAN, SPAN_SUM_TOKENS, VECTOR, FewTokensConfig

Fragments: TypeAlias = tuple[Lanes, ...]  # a warp's accumulators: four lanes for each 16 rows and, in those, 8 tokens


def zero_fragments(count: int) -> Fragments:
    return (constant([0] * 4, f32),) * count


@dataclass(frozen=True)
class ChunkProduct:
    config: FewTokensConfig
    format: WeightFormat
    half2: Half2
    activations: Sequence[Lanes]  # where the thread's span of a token is, for each eight columns of the MMA
    left: Lanes | None  # if K may end within the chunk, the columns from the start of the thread's span to there

    def add_to(self, acc: Fragments, rows: Sequence[Span]) -> Fragments:
        """`rows` has the thread's span of each of its rows."""
        format, half2 = self.format, self.half2
        runs = [*zip(*(format.unscaled(half2, row) for row in rows), strict=True)] if self.config.sums_by_span else []
        if not runs or runs[0][0].offset is not None:  # the activations' sums, for offsets, cost more than is saved
            return self._multiply([format.pairs(half2, row) for row in rows], 0, acc)
        for first, run in zip(range(0, SPAN // 8, SPAN // 8 // len(runs)), runs, strict=True):
            sums = self._multiply([row.eights for row in run], first, zero_fragments(len(acc)))
            scales = self._unless_past_k(join([row.scale for row in run for _ in range(SPAN_SUM_TOKENS)]), first)
            acc = tuple(fma(sums[at], scales[4 * at :][:4], total) for at, total in enumerate(acc))
        return acc

    def _multiply(self, rows: Sequence[Iterable[Lanes]], first: int, acc: Fragments) -> Fragments:
        """Multiply each row's weights, which come eight at a time, by the activations from vector `first` on."""
        # A long chain of MMAs would wait on itself, so a lone one alternates with a second.
        chains = [acc] if len(acc) > 1 else [acc, zero_fragments(1)]
        for vector, eights in enumerate(zip(*rows, strict=True), first):
            halves = zip(eights[::2], eights[1::2], strict=True)
            a = [self._unless_past_k(interleave(upper, lower), vector) for upper, lower in halves]
            b = [self._unless_past_k(one, vector) for one in self._load(vector)]
            for half in range(2):
                done = (
                    mma.multiply(self.half2.element, w[4 * half :][:4], x[2 * half :][:2], one)
                    for (w, x), one in zip(product(a, b), chains[0], strict=True)
                )
                chains = [*chains[1:], (*done,)]
        return tuple(reduce(add, parts) for parts in zip(*chains, strict=True))

    def _load(self, vector: int) -> Iterator[Lanes]:
        for span in self.activations:
            x = shared.load(span + vector * VECTOR, u32, 4)
            yield interleave_halves(x) if self.config.interleaved else x

    def _unless_past_k(self, x: Lanes, vector: int) -> Lanes:
        return x if self.left is None else where(self.left > 8 * vector // SHORTEST_BLOCK * SHORTEST_BLOCK, x, 0)
