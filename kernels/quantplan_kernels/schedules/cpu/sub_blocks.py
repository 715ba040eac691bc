"""Sixteen sub-blocks at a time, transposed so that each has one lane of every vector."""

from collections.abc import Callable
from dataclasses import dataclass

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.vectors import stack, transposed
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, broadcast, constant, i64, u8
from quantplan_kernels.formats.weights.blocks import BlockFormat
from quantplan_kernels.formats.weights.search.sub_blocks import Column, repeat
from quantplan_kernels.jobs.gguf import Encode, Fetch, Merge, Tile
from quantplan_kernels.schedules.cpu.sweep import for_each_item


@dataclass(frozen=True)
class _StackColumn(Column):
    start: Lanes
    dtype: DType
    lanes: int

    def __getitem__(self, index: Lanes) -> Lanes:
        return memory.load(self._address(index), self.dtype, self.lanes)

    def __setitem__(self, index: Lanes, x: Lanes) -> None:
        memory.store(self._address(index), broadcast(x, self.lanes))

    def of_lane(self, index: Lanes, lane: Lanes) -> Lanes:
        return memory.load(self._address(index) + lane.to(i64) * 4, self.dtype)

    def _address(self, index: Lanes) -> Lanes:
        return self.start + index.to(i64) * (4 * self.lanes)


@dataclass(frozen=True)
class _Vectors(Tile):
    lanes: int

    def column(self, dtype: DType, count: int) -> Column:
        return _StackColumn(stack(4 * self.lanes * count), dtype, self.lanes)

    def exchange(self, x: Lanes, distance: int) -> Lanes:
        return x[[lane ^ distance for lane in range(self.lanes)]]

    def fill(self, column: Column, count: int, fetch: Fetch) -> None:
        def square(first: Lanes, _: None) -> None:
            repeat(self.lanes, lambda lane, _: column.__setitem__(first + lane, fetch(lane, first, self.lanes)), None)
            for place, vector in enumerate(transposed([column[first + lane] for lane in range(self.lanes)])):
                column[first + place] = vector

        repeat(count, square, None, step=self.lanes)

    def write(self, address: Lanes, blocks: Lanes, format: BlockFormat, write: Callable[[Lanes, Merge], None]) -> None:
        def block(number: Lanes, _: None) -> None:
            def merge(offset: Lanes, x: Lanes) -> None:
                place = start + offset.to(i64)
                memory.store(place, memory.load(place, x.dtype, len(x)) | x)

            start = address + number.to(i64) * format.block_bytes
            memory.store(start, constant([0] * format.block_bytes, u8))
            repeat(format.team, lambda member, _: write(number * format.team + member, merge), None)

        repeat(blocks, block, None)


def schedule(job: Encode, lanes: int) -> Callable[..., None]:
    def work(p: Arguments, tile: Lanes) -> None:
        job.apply(p, _Vectors(lanes), tile)

    return for_each_item(work)
