"""Storing the tensor cores' fragments through the job's `Epilogue`, in whole sectors where that can be done."""

from collections.abc import Iterator, Mapping
from functools import partial

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import statement_if
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, where
from quantplan_kernels.jobs.gemm.epilogue import Epilogue, Tokens
from quantplan_kernels.jobs.gemm.routing import Sorted
from quantplan_kernels.jobs.tensors import Tensor
from quantplan_kernels.schedules.cuda.gemm.configs import VECTOR
from quantplan_kernels.schedules.cuda.team import exchange

_BATCH = 16  # tokens whose slots or scales a thread has registers to load at once


def store_row_fragment(epilogue: Epilogue, p: Arguments, token: Lanes, row: Lanes, acc: Mapping[int, Lanes]) -> None:
    """Store a thread's accumulators where weights were the MMA's A, so that it holds the rows `row` and `row + 8`.

    `acc` has both rows' values for each of its tokens, by their distance from `token`.
    """
    offsets, size, pitch = [*acc], epilogue.format.bits // 8, epilogue.output_pitch(p)
    batches = [offsets[first : first + _BATCH] for first in range(0, len(offsets), _BATCH)]
    tokens_left, channels = (
        at_most(p.m - token, offsets[-1] + 1).to(i32),
        epilogue.channels(p, row + constant([0, 8], i64)),
    )
    # The thread four lanes away has the neighbouring rows. Of the two, the even one takes the upper pair to store.
    odd = row & 1 == 1
    paired_row = row + where(odd, 7, constant(0, i64))

    def linear() -> Iterator[Lanes]:
        for batch in batches:
            scales = epilogue.tokens(p, token + constant(batch, i64)).scale
            for place, offset in enumerate(batch):
                yield epilogue.linear(acc[offset], Tokens(None if scales is None else scales[place]), channels)

    def addresses(row: Lanes) -> Iterator[Lanes]:
        start = p.output + size * epilogue.column(row)
        if not isinstance(routing := epilogue.routing, Sorted):
            yield from (start + size * token * pitch + size * offset * pitch for offset in offsets)
            return
        for batch in batches:
            yield from (start + size * slot.to(i64) * pitch for slot in routing.output_rows(p, token, batch))

    def store(row: Lanes, outputs: Iterator[Lanes]) -> None:
        present = where(row < p.gemm_n, tokens_left, 0)
        for offset, output, address in zip(offsets, outputs, addresses(row), strict=True):
            statement_if(offset < present, f"st.global.b{8 * output.dtype.itemsize} [$0], $1;", address, output.bits)

    def gated(values: Lanes) -> Lanes:
        other = exchange(where(odd, values[0], values[1]), constant(4, u32))
        return epilogue.format.encode(
            epilogue.activate(p, join([where(odd, other, values[0]), where(odd, values[1], other)]))
        )

    if epilogue.gate:
        return store(paired_row, map(gated, linear()))
    encoded = [epilogue.format.encode(values).view(u32) for values in linear()]

    def in_pairs() -> None:
        selector = where(odd, 0x3276, constant(0x5410, u32))
        store(paired_row, (permute(word, exchange(word, constant(4, u32)), selector) for word in encoded))

    def singly() -> None:
        for half in range(2):
            store(row + 8 * half, (one[half] if size > 2 else (one >> 16 * half).to(u16) for one in encoded))

    return branch(size == 2 and (p.output >> 1 | pitch | p.gemm_n) & 1 == 0, in_pairs, singly)


def store_token_fragment(
    epilogue: Epilogue, p: Arguments, token: Lanes, first_row: Lanes, lane: Lanes, values: Lanes
) -> None:
    """Store 32 rows of one token, where tokens were the MMA's A, so that four threads each hold two in every eight.

    The four first transpose them, which leaves each with eight neighbouring rows.
    """
    words = epilogue.activate(p, values) if epilogue.gate else epilogue.format.encode(values).view(u32)
    parts = [words[first : first + len(words) // 4] for first in range(0, len(words), len(words) // 4)]
    for bit in (1, 2):
        odd = lane & bit != 0
        for low, high in ((place, place + bit) for place in range(4) if not place & bit):
            other = exchange(where(odd, parts[low], parts[high]), constant(bit, u32))
            parts[low], parts[high] = where(odd, other, parts[low]), where(odd, parts[high], other)
    outputs = epilogue.format.encode(join(parts)) if epilogue.gate else join(parts).view(epilogue.format.storage)
    row, size = (first_row + (lane & 3) * 8).to(i64), outputs.dtype.itemsize
    address = Tensor("output", epilogue.format).address(p, epilogue.output_index(p, token, row))
    present = epilogue.column(where(token < p.m, at_most(p.gemm_n - row, 8), 0)).to(i32)

    def singly() -> None:
        for place, output in enumerate(outputs):
            statement_if(present > place, f"st.global.b{8 * size} [$0+{place * size}], $1;", address, output)

    aligned = memory.misalignment(address, min(VECTOR, size * len(outputs))) == 0
    branch((present == len(outputs)) & aligned, partial(memory.store, address, outputs), singly)
