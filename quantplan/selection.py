"""Choosing among the kernels that could serve a problem."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from quantplan.binding import WORKSPACE_ALIGNMENT
from quantplan.devices import Device
from quantplan.errors import UnsupportedError
from quantplan.runtime.launch import Step
from quantplan.sku import KernelSku, PlanPreference
from quantplan.vocabulary import ArchSku, BackendKind

Problem = TypeVar("Problem")


@dataclass(frozen=True, slots=True)
class Cost:
    """The least that a plan's method must do, for a roofline. Optional operands are not counted."""

    bytes_moved: int
    operations: int


class Setting(NamedTuple):
    """Where a plan will run, and within what limits."""

    device: Device
    preference: PlanPreference

    @property
    def backend(self) -> BackendKind:
        return BackendKind.CUDA if self.device.sm else BackendKind.CPU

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
    """A row of a family's table. The first row with neither an objection nor a drawback wins, or else the first
    with no objection.
    """

    variant: str
    backend: BackendKind
    method: str
    objection: Callable[[Problem], str | None]
    build: Callable[[Problem], Program]
    drawback: Callable[[Problem], str | None] = lambda problem: None  # why it is slow here, though it serves


class Verdict(NamedTuple):
    candidate: Candidate[Any]
    outcome: Program | str  # the program, or why there is none


def sm_number(arch: ArchSku) -> int:
    return int(arch.removeprefix("sm_"))


def verdicts(table: Sequence[Candidate[Problem]], problem: Problem, setting: Setting) -> Iterator[Verdict]:
    """A verdict on each candidate for the setting's device."""
    for candidate in _on_device(table, setting):
        yield Verdict(candidate, _judge(candidate, problem, setting.preference))


def choose(table: Sequence[Candidate[Problem]], problem: Problem, setting: Setting) -> Verdict:
    rows = _on_device(table, setting)
    for candidate in chain((row for row in rows if not row.drawback(problem)), rows):
        outcome = _judge(candidate, problem, setting.preference)
        if not isinstance(outcome, str):
            return Verdict(candidate, outcome)
    reasons = "".join(f"\n  {row.variant}: {outcome}" for row, outcome in verdicts(table, problem, setting))
    raise UnsupportedError(f"no kernel serves this problem on {setting.device.name}:{reasons}")


def workspace_size(program: Program) -> int:
    return program.scratch_bytes and program.scratch_bytes + WORKSPACE_ALIGNMENT - 1


def _on_device(table: Sequence[Candidate[Problem]], setting: Setting) -> list[Candidate[Problem]]:
    cpu, on_cpu = BackendKind.CPU, not setting.device.sm
    return [candidate for candidate in table if (candidate.backend is cpu) is on_cpu]


def _judge(candidate: Candidate[Problem], problem: Problem, preference: PlanPreference) -> Program | str:
    if preference.variant not in (None, candidate.variant):
        return f"the preference pins the variant {preference.variant!r}"
    if preference.prefer_backend not in (None, candidate.backend):
        return f"its back end is {candidate.backend}, and the preference is {preference.prefer_backend}"
    if objection := candidate.objection(problem):
        return objection
    program, limit = candidate.build(problem), preference.max_workspace_bytes
    if limit is not None and workspace_size(program) > limit:
        return f"it needs a workspace of {workspace_size(program)} bytes, and the preference allows {limit}"
    return program
