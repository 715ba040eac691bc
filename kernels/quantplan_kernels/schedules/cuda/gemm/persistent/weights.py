"""How packed weights and their scales reach the stages of the persistent GEMM.

One thread asks TMA for them. Where the card, a row's length or an address rules that out,
two warps copy them instead, which is slower, as L1 limits the bytes that `cp.async` has under way.
"""

from functools import partial
from typing import NamedTuple

from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.ring import Turn
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, u32
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.formats.weights.row_scaled import RowScaled
from quantplan_kernels.jobs import experts
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PersistentConfig, swizzled
from quantplan_kernels.schedules.cuda.gemm.persistent.stream_k import Segment, Worker
from quantplan_kernels.schedules.cuda.gemm.streaming import NOWHERE, Stream, find_unstaged, split

LOADERS = 64
_PREFETCHED = 2  # steps, while the activations are being staged; more would hold those up
_MOST_SCALE_BYTES = 2**15  # of a tile, to prefetch; a longer tile hardly feels the wait


class Box(NamedTuple):
    """The weights of one stage."""

    p: Arguments
    first_row: Lanes
    chunk: Lanes

    @classmethod
    def of(cls, config: PersistentConfig, segment: Segment, step: Lanes) -> "Box":
        if config.transposed:
            return cls(segment.p, step * config.block_k, split(segment.first_output, CHUNK)[0])
        return cls(segment.p, segment.first_output, step)

    @property
    def mapped_row(self) -> Lanes:
        """A tensor map has the rows of all experts."""
        return self.first_row + (self.p.expert * self.p.n).to(i32) if experts.is_routed(self.p) else self.first_row

    def rows(self, config: PersistentConfig) -> Stream:
        p = self.p
        return Stream(
            p.weight + self.first_row.to(i64) * p.row_bytes,
            at_most(p.n.to(i32) - self.first_row, config.block_n),
            p.row_bytes.to(i32),
            p.row_bytes,
            config.weight_format.packed_bytes(CHUNK),
            config.alignment,
            config.block_n,
            config.row_pieces,
            LOADERS,
            swizzled if config.swizzles_weights else lambda row, piece: row * config.row_pitch + piece * PIECE,
        )


def has_tensor_maps(config: PersistentConfig, p: Arguments) -> Lanes | bool:
    """The host says whether the shape allows them."""
    addresses = sum((getattr(p, plane.name) & PIECE - 1 for plane in config.weight_format.planes), constant(0, i64))
    return config.hopper and (p.mapped != 0) & (addresses == 0)


def load_weights(worker: Worker, thread: Lanes) -> None:
    branch(
        has_tensor_maps(worker.config, worker.p),
        lambda: branch(thread == 0, lambda: _by_tma(worker)),
        lambda: _by_threads(worker, thread),
    )


def _by_tma(worker: Worker) -> None:
    config, p, _, _ = worker
    ring = config.rings.weights
    # Weights that are read once should not push activations and partial sums out of L2.
    policy = where(p.read_once != 0, tma.eviction_policy("first"), tma.eviction_policy("unchanged"))

    def planes(box: Box) -> list[tuple[int, Lanes, Lanes]]:
        """For each, its place in a stage, its map, and the box's first word."""
        sizes = (0, config.weight_format.packed_bytes(CHUNK)), (config.scales_start, config.scale_pitch)
        return [(at, tma.tensor_map(i), (box.chunk * size & -PIECE) >> 2) for i, (at, size) in enumerate(sizes) if size]

    def prefetch(first: Segment, step: Lanes, _: None) -> None:
        box = Box.of(config, first, step)
        for _place, map, word in planes(box):
            tma.prefetch_box(map, word, box.first_row)

    def load(segment: Segment, turn: Turn) -> Turn:
        def one(step: Lanes, turn: Turn) -> Turn:
            box = Box.of(config, segment, step)
            ring.wait_until_empty(turn)
            full = ring.filled_by_tma(turn, ring.stage_bytes)
            for place, map, word in planes(box):
                tma.copy_box(shared.address_of(ring.stage(turn) + place), map, word, box.mapped_row, full, policy)
            return ring.after(turn)

        branch(
            not config.transposed and segment.first_step == 0,
            partial(_prefetch_scales, config, segment),
        )
        return loop(segment.first_step, segment.end_step, 1, one, turn)[1]

    if not experts.is_routed(p):  # or else the kernel ahead is our own, and the one before that has ended
        first = worker.segment(constant(0, i32))
        end = at_most(first.first_step + _PREFETCHED, first.end_step)
        loop(first.first_step, end, 1, partial(prefetch, first), None)
        hopper.wait_for_the_kernel_ahead()
    worker.each_segment(load, Turn.first())


def _prefetch_scales(config: PersistentConfig, segment: Segment) -> None:
    """Those that no stage has. A thread needs its first as soon as it starts on a tile."""
    format, p = config.weight_format, segment.p
    if not isinstance(format, RowScaled):
        return
    first, last = find_unstaged(format, p, segment.first_output + constant([0, config.block_n - 1], i32)).to(i64)
    for address, size in format.scale_arrays(p):
        start, end = address + first * size + PIECE - 1 & -PIECE, address + (last + p.groups) * size & -PIECE
        branch((address != 0) & (start < end) & (end - start <= _MOST_SCALE_BYTES), partial(tma.prefetch, start, end))


def _by_threads(worker: Worker, thread: Lanes) -> None:
    config, ring = worker.config, worker.config.rings.weights

    def load(segment: Segment, turn: Turn) -> Turn:
        def one(step: Lanes, turn: Turn) -> Turn:
            def quickly() -> None:
                _copy_codes(rows, box.chunk, thread, stage)
                ring.filled_once_copied(turn)

            def with_care() -> None:
                rows.copy_with_care(thread, box.chunk, stage)
                shared.finish_copies()
                ring.filled(turn)

            box, stage = Box.of(config, segment, step), ring.stage(turn)
            rows = box.rows(config)
            done = box.chunk * rows.step_bytes
            ends_whole = (rows.rows * rows.row_bytes & PIECE - 1 == 0) | (done + rows.reach <= rows.row_bytes)
            ring.wait_until_empty(turn)
            branch(bool(config.scales), lambda: _copy_scales(config, box, rows.rows, thread, stage))
            branch(rows.aligned & ends_whole & (done + rows.step_bytes <= rows.row_bytes), quickly, with_care)
            return ring.after(turn)

        return loop(segment.first_step, segment.end_step, 1, one, turn)[1]

    hopper.wait_for_the_kernel_ahead()
    worker.each_segment(load, Turn.first())
    shared.finish_copies()


def _copy_codes(rows: Stream, chunk: Lanes, thread: Lanes, stage: Lanes) -> None:
    """A thread has one piece of every so many rows."""
    at_once, (first, piece) = LOADERS // rows.row_pieces, split(thread, rows.row_pieces)
    start, end = chunk * rows.step_bytes + piece * PIECE, rows.rows * rows.row_bytes

    def four(row: Lanes, _: None) -> None:
        for later in (row + turn * at_once for turn in range(4)):
            offset = later * rows.row_bytes + start & -PIECE
            destination = where(
                (later < rows.rows) & (offset < end), shared.address_of(stage + rows.place(later, piece)), NOWHERE
            )
            shared.start_copy(destination, rows.address + offset.to(u32).to(i64), PIECE)

    loop(first, where(first < at_once, rows.rows, 0), 4 * at_once, four, None)


def _copy_scales(config: PersistentConfig, box: Box, rows: Lanes, thread: Lanes, stage: Lanes) -> None:
    p, in_a_row = box.p, config.scale_pitch // 4

    def one(number: Lanes, _: None) -> None:
        row, part = split(number, in_a_row)
        column = box.chunk * CHUNK + part * (CHUNK // in_a_row)
        source = config.weight_format.scale_address(p, (box.first_row + row).to(i64) * p.k + column.to(i64))
        present = where(column < p.k.to(i32), constant(4, i32), 0)
        shared.start_copy(shared.address_of(stage + config.scales_start + 4 * number), source, 4, present)

    loop(thread, rows * in_a_row, LOADERS, one, None)
