"""A thread for each sub-block, whose weights lie in shared memory, in a bank of their own."""

from collections.abc import Callable
from dataclasses import dataclass

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.cuda.shared import SharedArray
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, i64, u8, u32, u64
from quantplan_kernels.dsl.primitives import loop
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.blocks import BlockFormat
from quantplan_kernels.formats.weights.search.sub_blocks import Column, repeat
from quantplan_kernels.jobs.gguf import Encode, Fetch, Merge, Tile
from quantplan_kernels.schedules.cuda.team import barrier, exchange

_FETCHED = 8  # weights at a time, which is one load of a 16-bit type


@dataclass(frozen=True)
class _SharedColumn(Column):
    array: SharedArray
    threads: int
    thread: Lanes

    def __getitem__(self, index: Lanes) -> Lanes:
        return self.of_lane(index, self.thread)

    def __setitem__(self, index: Lanes, x: Lanes) -> None:
        self.array[index * self.threads + self.thread] = x

    def of_lane(self, index: Lanes, lane: Lanes) -> Lanes:
        return self.array[index * self.threads + lane]


@dataclass(frozen=True)
class _Cta(Tile):
    lanes: int
    thread: Lanes

    def column(self, dtype: DType, count: int) -> Column:
        return _SharedColumn(SharedArray(dtype, count * self.lanes), self.lanes, self.thread)

    def exchange(self, x: Lanes, distance: int) -> Lanes:
        return exchange(x, constant(distance, u32))

    def fill(self, column: Column, count: int, fetch: Fetch) -> None:
        def some(first: Lanes, _: None) -> None:
            for place, value in enumerate(fetch(self.thread, first, _FETCHED)):
                column[first + place] = value

        repeat(count, some, None, step=_FETCHED)

    def write(self, address: Lanes, blocks: Lanes, format: BlockFormat, write: Callable[[Lanes, Merge], None]) -> None:
        """The blocks are put together in shared memory, since threads share bytes, and then copied out."""
        words = self.lanes // format.team * format.block_bytes // 4 + 2  # `merge` reaches a word further
        staged = SharedArray(u32, words)
        start = (self.thread >> format.team.bit_length() - 1) * format.block_bytes

        def merge(offset: Lanes, x: Lanes) -> None:
            for place, value in enumerate(x):
                byte = start + offset + place * x.dtype.itemsize
                shifted = value.to(u64) << ((byte & 3) * 8).to(u64)
                for word in range(1 if x.dtype == u8 else 2):
                    bits = (shifted >> 32 * word).to(u32)
                    statement("red.shared.or.b32 [$0], $1;", staged.address((byte >> 2) + word), bits)

        def copy(byte: Lanes, _: None) -> None:
            memory.store(address + byte.to(i64), (staged[byte >> 2] >> (byte & 3) * 8).to(u8))

        loop(self.thread, words, self.lanes, lambda word, _: staged.__setitem__(word, constant(0, u32)), None)
        barrier()
        write(self.thread, merge)
        barrier()
        loop(self.thread, blocks * format.block_bytes, self.lanes, copy, None)


def schedule(job: Encode, threads: int) -> Callable[..., None]:
    @traced
    def work(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        job.apply(p, _Cta(threads, thread.to(u32)), cta.to(i64))

    def kernel(p: Arguments) -> None:
        work(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
