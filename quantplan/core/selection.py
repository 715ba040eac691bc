"""Choosing among the kernels that could serve a problem."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Generic, NamedTuple, TypeVar

from quantplan.core.binding import WORKSPACE_ALIGNMENT
from quantplan.core.sku import KernelSku, PlanPreference
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.devices import Device
from quantplan.runtime.errors import UnsupportedError
from quantplan.runtime.launch import Step, launches_in

Problem = TypeVar("Problem")

_MOST_CTAS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Cost:
    """The least that a plan's method must do, for a roofline. Optional operands are not counted."""

    bytes_moved: int
    """Read and written."""
    operations: int
    """Arithmetic ones. A multiply-add is two."""


class SelectContext(NamedTuple):
    """Where a plan will run, and within what limits."""

    device: Device
    preference: PlanPreference

    @property
    def backend(self) -> BackendKind:
        return BackendKind.CUDA if self.device.sm else BackendKind.CPU

    @property
    def has_sm90(self) -> bool:
        """Whether kernels may form clusters, and use PDL."""
        return self.arch(ArchSku.SM90) is ArchSku.SM90

    def arch(self, wanted: ArchSku = ArchSku.SM80) -> ArchSku:
        """The instructions for a kernel that would gain from `wanted`."""
        if not self.device.sm:
            return ArchSku.CPU
        return wanted if self.preference.allow_sm90a and self.device.sm >= sm_number(wanted) else ArchSku.SM80


class Program(NamedTuple):
    """What a candidate makes of a problem."""

    sku: KernelSku
    launches: Sequence[Step]
    operations: int
    scratch_bytes: int = 0
    bytes_read_again: int = 0


class Candidate(NamedTuple, Generic[Problem]):
    """A row of a family's table. Of those with no objection, `select` prefers one with no drawback, then the one with
    the least estimate, and then the first.
    """

    variant: str
    backend: BackendKind
    method: str
    objection: Callable[[Problem], str | None]
    build: Callable[[Problem], Program]
    drawback: Callable[[Problem], str | None] = lambda problem: None  # why it is a poor choice, though it serves
    estimate: Callable[[Problem], float] | None = None  # its time in microseconds, if it has no objection


@cache
def sm_number(arch: ArchSku) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def verdicts(
    table: Sequence[Candidate[Problem]], problem: Problem, context: SelectContext
) -> Iterator[tuple[Candidate[Problem], Program | str]]:
    """Each candidate for the setting's device, with its program or why it has none."""
    for candidate in _on_device(table, context):
        yield candidate, judge(candidate, problem, context.preference)


class Outcome(NamedTuple):
    """What `explain` says of a candidate."""

    variant: str
    method: str
    serves: bool
    reason: str | None  # its objection, or its drawback if it serves
    time: float = 0  # estimated, in microseconds

    def text(self, chosen: str) -> str:
        if not self.serves:
            return str(self.reason)
        verdict = "chosen" if self.variant == chosen else f"would serve, but {self.reason or 'is slower'}"
        return f"{verdict} (estimated {self.time:,.1f} µs)" if self.time else verdict


def outcomes(table: Sequence[Candidate[Problem]], problem: Problem, context: SelectContext) -> Iterator[Outcome]:
    for one, verdict in verdicts(table, problem, context):
        if isinstance(verdict, str):
            yield Outcome(one.variant, one.method, False, verdict)
        else:
            yield Outcome(
                one.variant, one.method, True, one.drawback(problem), one.estimate(problem) if one.estimate else 0
            )


def choose(table: Sequence[Candidate[Problem]], problem: Problem, context: SelectContext) -> Program:
    for candidate in _by_preference(_on_device(table, context), problem):
        if isinstance(outcome := judge(candidate, problem, context.preference), Program):
            return outcome
    reasons = "".join(f"\n  {row.variant}: {outcome}" for row, outcome in verdicts(table, problem, context))
    raise UnsupportedError(f"no kernel serves this problem on {context.device.name}:{reasons}")


def best(table: Sequence[Candidate[Problem]], problem: Problem, context: SelectContext) -> Candidate[Problem]:
    """Return the candidate that `choose` would try first, if the preference pinned none."""
    return next(one for one in _by_preference(_on_device(table, context), problem) if not one.objection(problem))


def named(table: Sequence[Candidate[Problem]], variant: str, context: SelectContext) -> Candidate[Problem]:
    return next(one for one in _on_device(table, context) if one.variant == variant)


def _by_preference(table: Sequence[Candidate[Problem]], problem: Problem) -> Iterator[Candidate[Problem]]:
    def time(candidate: Candidate[Problem]) -> float:
        return candidate.estimate(problem) if candidate.estimate and not candidate.objection(problem) else inf

    poor = []
    for candidate in sorted(table, key=time):
        if candidate.drawback(problem):
            poor.append(candidate)
        else:
            yield candidate
    yield from poor


def workspace_size(program: Program) -> int:
    return program.scratch_bytes and program.scratch_bytes + WORKSPACE_ALIGNMENT - 1


def _on_device(table: Sequence[Candidate[Problem]], context: SelectContext) -> list[Candidate[Problem]]:
    cpu, on_cpu = BackendKind.CPU, not context.device.sm
    return [candidate for candidate in table if (candidate.backend is cpu) is on_cpu]


def judge(candidate: Candidate[Problem], problem: Problem, preference: PlanPreference) -> Program | str:
    """Its program, or why it has none."""
    if preference.variant is not None and preference.variant != candidate.variant:
        return f"the preference pins the variant {preference.variant!r}"
    if preference.prefer_backend and preference.prefer_backend is not candidate.backend:
        return f"its back end is {candidate.backend}, and the preference is {preference.prefer_backend}"
    if objection := candidate.objection(problem):
        return objection
    program, limit = candidate.build(problem), preference.max_workspace_bytes
    if limit is not None and workspace_size(program) > limit:
        return f"it needs a workspace of {workspace_size(program)} bytes, and the preference allows {limit}"
    for launch in () if candidate.backend is BackendKind.CPU else launches_in(program.launches):
        if launch.work > _MOST_CTAS:
            return f"{launch.work} CTAs are too many for one launch"
    return program
