"""A team of threads normalizes a row and encodes it. Its members take the row's leaves in turn."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeVar

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u32
from quantplan_kernels.dsl.primitives import branch, larger_amax, loop
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formulas.normalization import LEAF, SUMS
from quantplan_kernels.jobs.normalization import Normalizing, Part
from quantplan_kernels.jobs.scaling import merge
from quantplan_kernels.schedules.cuda.team import add_in_team, butterfly, join_team
from quantplan_kernels.schedules.sweeps import Team

T = TypeVar("T")

_STRIDE = LEAF * SUMS  # a team has fewer than `SUMS` threads only if its row ends sooner


class _Member(NamedTuple):
    """One thread's work on its row."""

    job: Normalizing
    grouped: bool
    p: Arguments
    thread: Lanes
    team: Team
    row: Lanes

    def hold(self, steps: int) -> None:
        """The row stays in registers."""
        norm, p = self.job.norm, self.p
        parts = [self._part(step * _STRIDE, True) for step in range(steps)]
        hidden = norm.add(p, parts)
        inverse = self._inverse(reduce(add, map(norm.leaves, parts, hidden)))
        pairs = [slice(first, first + 2) for first in range(0, steps, 2)]  # more weights at once cost a CTA's registers
        values = [y for pair in pairs for y in norm.normalized(p, parts[pair], hidden[pair], inverse)]
        encode = self._encoder(lambda: reduce(larger_amax, map(self.job.amax, parts, values)))
        for part, y in zip(parts, values, strict=True):
            encode(part, y)

    def sweep(self, aligned: bool, steps: int) -> None:
        """The row is read again from the cache, each leaf by the thread that may have written it."""
        job, norm, p, zero = self.job, self.job.norm, self.p, constant(0, self.job.norm.wide.arithmetic)

        def walk(count: int, visit: Callable[[Sequence[Part], T], T], state: T) -> T:
            def turn(start: Lanes, state: T) -> T:
                return visit([self._part(start + step * _STRIDE, aligned) for step in range(count)], state)

            return loop(constant(0, i64), p.width.value, count * _STRIDE, turn, state)[1]

        def values(part: Part) -> Lanes:
            return norm.normalized(p, [part], norm.again(p, [part]), inverse)[0]

        squares = walk(
            steps, lambda parts, total: reduce(add, map(norm.leaves, parts, norm.add(p, parts)), total), zero
        )
        inverse = self._inverse(squares)
        encode = self._encoder(
            lambda: walk(1, lambda parts, amax: larger_amax(amax, job.amax(parts[0], values(parts[0]))), zero)
        )
        if job.output:
            walk(1, lambda parts, _: encode(parts[0], values(parts[0])), None)

    def _part(self, start: Lanes | int, aligned: bool) -> Part:
        column, width = start + self.team.column * LEAF, self.p.width.value
        present = (self.row < self.p.height) & (column < width)
        return (
            Part(self.row, column, LEAF, present)
            if aligned
            else Part.loose(self.row, column, width, self.job.unit, present)
        )

    def _inverse(self, squares: Lanes) -> Lanes:
        (total,) = add_in_team(self.p, self.thread, (squares,))
        return self.job.inverse(self.p, self.row, total, (self.team.column == 0) & (self.row < self.p.height))

    def _encoder(self, own_amax: Callable[[], Lanes]) -> Callable[[Part, Lanes], None]:
        """Every thread of a warp must call it alike. A group's leaves lie with neighbours in one warp."""
        job, p, team = self.job, self.p, self.team
        if not self.grouped:
            first = Part(self.row, constant(0, i64), LEAF, self.row < p.height)
            scales = job.settle(p, first, lambda: team.merge((own_amax(),))[0], team.column == 0)
            return lambda part, y: job.write(p, part, scales, y)

        def encode(part: Part, y: Lanes) -> None:
            halvings = p.span.shift.to(u32) - (LEAF.bit_length() - 1)
            leads = team.column * LEAF & p.span.value - 1 == 0
            job.write(
                p, part, job.settle(p, part, lambda: butterfly(merge, (job.amax(part, y),), halvings)[0], leads), y
            )

        return encode


def schedule(job: Normalizing, threads: int, steps: int, grouped: bool) -> Callable[..., None]:
    """A thread holds up to `steps` leaves. With none, rows of any length are swept, as misaligned ones always are."""

    @traced
    def work(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        number, team = join_team(p, thread, p.team)
        member = _Member(job, grouped, p, thread, team, cta.to(i64) * p.teams + number)
        whole_leaves = partial(member.hold, steps) if steps else partial(member.sweep, True, 4)
        branch(job.aligned(p), whole_leaves, partial(member.sweep, False, 1))

    def kernel(p: Arguments) -> None:
        work(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
