"""How activations reach the stages of the persistent GEMM.

An instruction takes two neighbouring terms from each of four threads, and a thread decodes a span of 64 neighbours. So
each chunk of a token is transposed as 4 × 32 pairs, which lets the weights stay as their checkpoint has them. The
kernel here does that once, into the workspace: each CTA doing it for itself gains little even at 8 tokens. It also
takes care of strides, alignment and the end of a row, and leaves each stage as one stretch to fetch.
"""

from collections.abc import Callable, Iterable
from functools import partial

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.cuda.ring import Turn
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, loop
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import BF16_PARTS
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.column_order import pick, sources
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE, SPAN
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PANEL, PANEL_PITCH, swizzled
from quantplan_kernels.schedules.cuda.gemm.persistent.stream_k import Segment, Worker
from quantplan_kernels.schedules.cuda.team import WARP, from_lane

_PANELS = CHUNK // PANEL


def _address(p: Arguments, token: Lanes, term: Lanes, size: int = 2) -> Lanes:
    address: Lanes = p.activation + size * (experts.activation_row(p, token) * (p.terms + p.activation_gap) + term)
    return address


def _pair_with_care(p: Arguments, token: Lanes, term: Lanes, apart: int) -> Lanes:
    def one(term: Lanes) -> Lanes:
        return branch(term < p.terms, lambda: memory.load(_address(p, token, term), u16), lambda: constant(0, u16))

    return join([one(term), one(term + apart)]).view(u32)


def _interleaved(words: Lanes, lane: Lanes) -> Lanes:
    """Of the eight terms that four neighbouring threads have in order, the `i`th thread gets `i` and `i + 4`."""
    first = (lane & 28 | lane >> 1 & 1).to(u32)
    low, high = (from_lane(words, first + at) for at in (0, 2))
    return permute(low, high, (lane & 1).to(u32) * 0x2222 + 0x5410)


def load_activations(worker: Worker, lane: Lanes) -> None:
    """For one warp. Each CTA of a cluster fetches a share of every stage, for all of them."""
    config, p, _, rank = worker
    ring, in_a_step = config.rings.activations, config.block_k // PANEL // config.panels
    share = ring.stage_bytes // config.cluster

    def load(segment: Segment, turn: Turn) -> Turn:
        def one(number: Lanes, turn: Turn) -> Turn:
            destination = shared.address_of(ring.stage(turn) + mine)
            source = start + number.to(i64) * ring.stage_bytes
            ring.wait_until_empty(turn)
            if config.hopper:
                tma.copy(destination, source, share, ring.filled_by_tma(turn, ring.stage_bytes), config.cluster)
            else:
                for offset in range(0, share, WARP * PIECE):
                    statement(f"cp.async.cg.shared.global [$0 + {offset}], [$1 + {offset}], 16;", destination, source)
                ring.filled_once_copied(turn)
            return ring.after(turn)

        mine = rank * share + lane * PIECE
        start = p.workspace + p.staged_start + segment.token_tile.to(i64) * p.tile_bytes + mine.to(i64)
        return loop(segment.first_step * in_a_step, segment.end_step * in_a_step, 1, one, turn)[1]

    def load_all() -> None:
        hopper.wait_for_the_kernel_ahead()
        worker.each_segment(load, Turn.first())

    branch(not config.hopper or lane == 0, load_all)
    shared.finish_copies()


def schedule(
    job: None,
    threads: int,
    registers: int,
    columns: int,
    transposed: bool,
    widened: bool,
    interleaved: bool,
    reorders: bool,
) -> Callable[..., None]:
    """A warp takes one chunk of some of the tensor cores' `columns`, and a thread one piece of each.

    Weights that are `transposed` go through shared memory, so their terms stay in order.
    """
    across, within = (8, 2) if transposed else (2, SPAN)  # terms between threads, and between the pairs of one
    tokens, size, pairs = columns // (1 + widened), 4 if widened else 2, range(0, 4 * within, within)
    apart = 4 if interleaved else 1  # the terms of a pair

    @traced
    def stage(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        group, chunk = (n.to(i64) for n in divide(cta.to(u32), p.chunks))
        warp, piece = group * (threads // WARP) + (thread.to(i64) >> 5), thread.to(i64) & 31
        tile, row = (n.to(i64) for n in divide((warp * columns).to(u32), p.block_m))
        if not experts.is_routed(p):
            copy(p, warp, chunk, piece, tile, row)
            return
        hopper.wait_for_the_kernel_ahead()  # first, so that the GEMM can read the table as soon as it starts
        hopper.let_the_next_kernel_start()
        branch(tile < experts.tile_count(p), lambda: copy(experts.of_tile(p, tile), warp, chunk, piece, tile, row))

    def copy(p: Arguments, warp: Lanes, chunk: Lanes, piece: Lanes, tile: Lanes, row: Lanes) -> None:
        term = chunk * CHUNK + across * piece
        own = term - (piece & 3) * interleaved  # the first term that the thread stores, where `term` is what it loads
        panel = (tile * p.chunks.value + chunk) * _PANELS + (piece >> 3)
        start = p.workspace + p.staged_start + panel * p.block_m.value * PANEL_PITCH
        first, left = warp * tokens, (p.terms - term).to(i32)
        count = at_most(p.m - first, tokens)

        def words(turn: int, offsets: Iterable[int]) -> Lanes:
            """Of a token, from so many terms further on. They are zeros past its end."""
            source = _address(p, at_most(first + turn, p.m - 1), term, size)
            loads = ((left > offset, partial(memory.load, source + size * offset, u32)) for offset in offsets)
            return join([branch(present, load, lambda: constant(0, u32)) for present, load in loads])

        def reordering() -> None:
            def one_token(turn: Lanes, _: None) -> None:
                picked = pick(_address(p, first + turn, constant(0, i64), size), order, f32 if widened else u16)
                pieces = [part.pairs(picked) for part in BF16_PARTS] if widened else [picked.view(u32)]
                for later, one in enumerate(pieces):
                    memory.store(start + swizzled(row + turn * len(pieces) + later, piece), one)

            order = sources(p, own + constant([at + half for at in pairs for half in (0, apart)], i64))
            loop(constant(0, i64), count, 1, one_token, None)

        def quickly() -> None:
            if widened:
                loaded = [
                    words(turn, [at + half for at in pairs for half in range(2)]).view(f32) for turn in range(tokens)
                ]
                pieces = [part.pairs(values) for values in loaded for part in BF16_PARTS]
            else:
                pieces = [words(turn, pairs) for turn in range(tokens)]
                pieces = [_interleaved(one, piece) for one in pieces] if interleaved else pieces
            for later, one in enumerate(pieces):
                memory.store(start + swizzled(row + later, piece), one)

        def with_care(number: Lanes, _: None) -> None:
            turn, pair = number >> 2, number & 3
            place = start + swizzled(row + turn, piece) + 4 * pair
            memory.store(place, _pair_with_care(p, first + turn, own + within * pair, apart))

        def slowly() -> None:
            loop(constant(0, i64), 4 * count, 1, with_care, None)

        if not experts.is_routed(p):
            hopper.let_the_next_kernel_start()
            hopper.wait_for_the_kernel_ahead()
        by_words = widened or (p.activation >> 1 | p.terms | p.activation_gap) & 1 == 0
        in_order = partial(branch, by_words, quickly, slowly)
        branch(count > 0, lambda: branch(reorders and p.column_order != 0, reordering, in_order))

    def kernel(p: Arguments) -> None:
        stage(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
