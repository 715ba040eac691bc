"""The producer that brings packed weights, and any staged scales, to the stages of the packed mainloop.

One thread asks TMA for them. Where the card, a row's length or an address rules that out, two warps copy them instead.
That is slower, as L1 limits the bytes that `cp.async` has in flight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.pipeline import Pipeline, PipelineState
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, u32
from quantplan_kernels.dsl.primitives import at_most, branch, clamp, loop, where
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.routing import DENSE
from quantplan_kernels.math.division import split
from quantplan_kernels.schedules.cuda.gemm.configs import CHUNK, VECTOR, PackedConfig, swizzled
from quantplan_kernels.schedules.cuda.gemm.tile_scheduler import PersistentMainloop, WorkTile

LOADER_THREADS = 64
_PREFETCHED = 2  # K tiles, while the activations are being staged; more would hold those up
_MOST_PREFETCHED_SCALES = 2**15  # bytes of a tile; a longer tile hardly feels the wait


def weight_box(job: Gemm, p: Arguments, word: Lanes, first_row: Lanes) -> list[Lanes]:
    """Return the coordinates of a box in a tensor map of all experts' rows.

    With a gate, the map has an axis for the two halves, so that TMA brings each output's rows side by side.
    """
    earlier = constant(0, i32) if job.routing is DENSE else (p.expert * p.n).to(i32)
    if not job.epilogue.gate:
        return [word, earlier + first_row]
    return [word, constant(0, i32), (earlier >> (p.pair_pitch - 1).to(i32)) + (first_row >> 1)]


class WeightTile(NamedTuple):
    """The weights of one stage: one chunk of `block_n` rows."""

    job: Gemm
    config: PackedConfig
    p: Arguments
    first_row: Lanes
    chunk: Lanes

    @classmethod
    def of(cls, job: Gemm, config: PackedConfig, work: WorkTile, k_tile: Lanes) -> "WeightTile":
        if config.transposed:
            return cls(job, config, work.p, k_tile * config.block_k, split(work.first_n, CHUNK)[0])
        return cls(job, config, work.p, work.first_n, k_tile)

    @property
    def rows(self) -> Lanes:
        """Those that exist."""
        return at_most(self.p.n.to(i32) - self.first_row, self.config.block_n)

    @property
    def chunk_start(self) -> Lanes:
        """In bytes, within a row."""
        return self.chunk * self.config.weight_format.packed_bytes(CHUNK)

    @property
    def base(self) -> Lanes:
        """The address from which `row_offset` counts."""
        p = self.p
        address: Lanes = p.weight if self.job.epilogue.gate else p.weight + self.first_row.to(i64) * p.row_bytes
        return address

    @property
    def size(self) -> Lanes:
        """The bytes from `base` on that may be read."""
        p = self.p
        size: Lanes = p.n * p.row_bytes if self.job.epilogue.gate else self.rows * p.row_bytes.to(i32)
        return size

    def row_offset(self, row: Lanes) -> Lanes:
        """Neighbouring rows are within 31 bits of `base`, but a gate's two halves need not be."""
        p, epilogue = self.p, self.job.epilogue
        offset: Lanes = (
            epilogue.stored_row(p, self.first_row + row).to(i64) * p.row_bytes
            if epilogue.gate
            else row * p.row_bytes.to(i32)
        )
        return offset

    def skew(self, row: Lanes) -> Lanes:
        """Return how far into its first vector a row's chunk starts. A stage keeps that distance."""
        return self.row_offset(row).to(i32) + self.chunk_start & VECTOR - self.config.alignment

    def place(self, row: Lanes, vector: Lanes) -> Lanes:
        """Return where a vector of a row lies in a stage."""
        return swizzled(row, vector) if self.config.swizzles_weights else row * self.config.row_pitch + vector * VECTOR

    def row_starts(self, rows: Lanes) -> Lanes:
        """Return the format's `row_starts` for some of the tile's rows."""
        return self.job.weights.row_starts(self.p, self.job.weight_row(self.p, (self.first_row + rows).to(u32)))


def uses_tma(config: PackedConfig, p: Arguments) -> Lanes | bool:
    """The host says whether the shape allows tensor maps, and the addresses must too."""
    misalignment = sum((getattr(p, plane.name) & VECTOR - 1 for plane in config.weight_format.planes), constant(0, i64))
    return config.hopper and (p.has_tensor_maps != 0) & (misalignment == 0)


@dataclass(frozen=True)
class WeightLoader:
    cta: PersistentMainloop
    config: PackedConfig
    thread: Lanes  # among the `LOADER_THREADS`

    @property
    def pipeline(self) -> Pipeline:
        return self.config.pipelines[1]

    def run(self) -> None:
        branch(uses_tma(self.config, self.cta.p), lambda: branch(self.thread == 0, self._by_tma), self._by_threads)

    def _tile(self, work: WorkTile, k_tile: Lanes) -> WeightTile:
        return WeightTile.of(self.cta.job, self.config, work, k_tile)

    def _wait_unless_constant(self) -> None:
        """With experts, whichever kernel sorted the slots has waited already."""
        if self.cta.job.routing is DENSE:
            branch(self.cta.p.constant_weight == 0, hopper.wait_for_the_kernel_ahead)

    def _boxes(self, tile: WeightTile) -> Iterator[tuple[int, Lanes, list[Lanes]]]:
        """Yield each plane's place in a stage, its tensor map, and the box's coordinates."""
        config = self.config
        planes = (0, config.weight_format.packed_bytes(CHUNK)), (config.scales_start, config.scale_pitch)
        for number, (place, size) in enumerate(planes[: 1 + bool(config.scales)]):
            word = (tile.chunk * size & -VECTOR) >> 2
            yield place, tma.tensor_map(number), weight_box(tile.job, tile.p, word, tile.first_row)

    def _by_tma(self) -> None:
        cta, pipeline = self.cta, self.pipeline
        # Weights that are read once should not push activations and partial accumulators out of L2.
        policy = where(cta.p.read_once != 0, tma.eviction_policy("first"), tma.eviction_policy("unchanged"))

        def prefetch(work: WorkTile, k_tile: Lanes, _: None) -> None:
            for _place, map, corner in self._boxes(self._tile(work, k_tile)):
                tma.prefetch_box(map, corner)

        def load_k_tile(work: WorkTile, k_tile: Lanes, state: PipelineState) -> PipelineState:
            pipeline.producer_acquire(state)
            full = pipeline.expect_bytes(state, pipeline.stage_bytes)
            for place, map, corner in self._boxes(self._tile(work, k_tile)):
                tma.copy_box(shared.address_of(pipeline.buffer(state) + place), map, corner, full, policy)
            return pipeline.advance(state)

        def load(work: WorkTile, state: PipelineState) -> PipelineState:
            unstaged = not (self.config.transposed or self.config.scales)
            branch(unstaged and work.k_start == 0, partial(self._prefetch_scales, self._tile(work, work.k_start)))
            return loop(work.k_start, work.k_end, 1, partial(load_k_tile, work), state)[1]

        if cta.job.routing is DENSE:
            first = cta.work_tile(constant(0, i32))
            loop(first.k_start, at_most(first.k_start + _PREFETCHED, first.k_end), 1, partial(prefetch, first), None)
        self._wait_unless_constant()
        cta.each_work_tile(load, PipelineState.first())

    def _prefetch_scales(self, tile: WeightTile) -> None:
        """Bring a tile's unstaged scales to L2, since a consumer needs its first as soon as it starts."""
        each = tile.job.epilogue.rows_per_output
        for half in range(each):
            for address, size, _ in tile.job.weights.scale_planes(tile.p):
                first, last = tile.row_starts(constant([half, self.config.block_n - each + half], i32)).to(i64)
                start, end = (
                    address + first * size + VECTOR - 1 & -VECTOR,
                    address + (last + tile.p.groups) * size & -VECTOR,
                )
                wanted = (address != 0) & (start < end) & (end - start <= _MOST_PREFETCHED_SCALES)
                branch(wanted, partial(tma.prefetch, start, end))

    def _by_threads(self) -> None:
        config, pipeline = self.config, self.pipeline

        def load_k_tile(work: WorkTile, k_tile: Lanes, state: PipelineState) -> PipelineState:
            def whole_vectors() -> None:
                self._copy_codes(tile, stage)
                pipeline.commit_after_copies(state)

            def any_bytes() -> None:
                self._copy_codes_with_care(tile, stage)
                shared.finish_copies()
                pipeline.producer_commit(state)

            tile, stage, row_bytes = self._tile(work, k_tile), pipeline.buffer(state), work.p.row_bytes.to(i32)
            left = row_bytes - tile.chunk_start
            stays_inside = (tile.size & VECTOR - 1 == 0) | (left >= config.row_vectors * VECTOR)
            is_regular = (
                (tile.base & VECTOR - 1 == 0) & stays_inside & (left >= config.weight_format.packed_bytes(CHUNK))
            )
            is_regular &= row_bytes & config.alignment - 1 == 0
            pipeline.producer_acquire(state)
            branch(bool(config.scales), partial(self._copy_scales, tile, stage))
            branch(is_regular, whole_vectors, any_bytes)
            return pipeline.advance(state)

        def load(work: WorkTile, state: PipelineState) -> PipelineState:
            return loop(work.k_start, work.k_end, 1, partial(load_k_tile, work), state)[1]

        self._wait_unless_constant()
        self.cta.each_work_tile(load, PipelineState.first())
        shared.finish_copies()

    def _copy_codes(self, tile: WeightTile, stage: Lanes) -> None:
        """A thread copies one vector of every so many rows."""
        rows_at_once, (first, vector) = (
            LOADER_THREADS // self.config.row_vectors,
            split(self.thread, self.config.row_vectors),
        )
        start = (tile.chunk_start + vector * VECTOR).to(tile.size.dtype)

        def copy_four(first: Lanes, _: None) -> None:
            for row in (first + later * rows_at_once for later in range(4)):
                offset = tile.row_offset(row) + start & -VECTOR
                wanted = (row < tile.rows) & (offset < tile.size)
                destination = where(wanted, shared.address_of(stage + tile.place(row, vector)), -1)
                shared.start_copy(destination, tile.base + offset.bits.to(i64), VECTOR)

        loop(first, where(first < rows_at_once, tile.rows, 0), 4 * rows_at_once, copy_four, None)

    def _copy_codes_with_care(self, tile: WeightTile, stage: Lanes) -> None:
        """Serve any alignment, and write zeros past the end of a row."""
        row_bytes = tile.p.row_bytes.to(i32)

        def copy(number: Lanes, _: None) -> None:
            row, vector = split(number, self.config.row_vectors)
            start, place = tile.chunk_start - tile.skew(row) + vector * VECTOR, stage + tile.place(row, vector)
            offset, present = tile.row_offset(row).to(i64) + start.to(i64), clamp(row_bytes - start, 0, VECTOR)
            source, stays_inside = tile.base + offset, (offset + VECTOR <= tile.size.to(i64)) | (present == 0)
            branch(
                (source & VECTOR - 1 == 0) & stays_inside,
                lambda: shared.start_copy(shared.address_of(place), source, VECTOR, present),
                lambda: shared.copy_bytes(place, source, VECTOR, present),
            )

        loop(self.thread, tile.rows * self.config.row_vectors, LOADER_THREADS, copy, None)

    def _copy_scales(self, tile: WeightTile, stage: Lanes) -> None:
        config, p, per_row = self.config, tile.p, self.config.scale_pitch // 4

        def copy(number: Lanes, _: None) -> None:
            row, part = split(number, per_row)
            column, stored = (
                tile.chunk * CHUNK + part * (CHUNK // per_row),
                tile.job.epilogue.stored_row(p, tile.first_row + row),
            )
            source = config.weight_format.scale_address(p, stored.to(i64) * p.k + column.to(i64))
            present = where(column < p.k.to(i32), constant(4, i32), 0)
            shared.start_copy(shared.address_of(stage + config.scales_start + 4 * number), source, 4, present)

        loop(self.thread, tile.rows * per_row, LOADER_THREADS, copy, None)
