"""A pass before or after a candidate, for what its own kernel cannot do: a gate, a sum of experts, a `column_order`.

The pass and the GEMM meet in a buffer in the workspace. If that cannot hold every token, they take a batch at a time.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from quantplan.core.binding import aligned
from quantplan.core.selection import Candidate, Program
from quantplan.ops.gemm.guarantees import with_gate, with_sum
from quantplan.ops.gemm.heuristics.cost_model import BYTES_PER_MICROSECOND, Estimate, Terms
from quantplan.ops.gemm.problem import GemmProblem, recipe
from quantplan.planning import flat
from quantplan.planning.early_start import starting_early
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Constants, Launch, Rebound, Step, divisor

Word: TypeAlias = Callable[[Mapping[str, int]], int]


def in_workspace(start: int) -> Word:
    return lambda word: word["workspace"] + start


def number(value: int) -> Word:
    return lambda word: value


def matrix_pass(
    problem: GemmProblem,
    job: str,
    shape: tuple[int, int],
    bits: int,
    operands: Mapping[str, str],
    constants: Constants,
    tiling: flat.Tiling | None = None,
    **options: Any,
) -> Launch:
    """Return the launch of a job of `jobs/gemm/passes.py`, which fills an output of that shape and so many bits."""
    tiling = tiling or flat.vector_tiling(problem.context.arch(), bits)
    work, walk = tiling.walk(shape[0] * shape[1])
    kernel = recipe(f"passes.{job}", "flat", tiling.options(), **{"element": problem.element.value, **options})
    operands = {**words("output", "output_padding"), **operands}
    return Launch(kernel, work, operands, {**constants, **walk, "width": divisor(shape[1] or 1)})


class Pass(NamedTuple):
    is_needed: Callable[[GemmProblem], bool]
    without: Callable[[GemmProblem], GemmProblem]  # gives the problem that is left to the candidate
    token_bytes: Callable[[GemmProblem], int]  # of the buffer
    join: Callable[
        [GemmProblem, Program, int], Program
    ]  # adds itself to the candidate's program, given the buffer's start

    def added_to(
        self, candidate: Candidate[GemmProblem], unless: Callable[[GemmProblem], bool] = lambda problem: False
    ) -> Candidate[GemmProblem]:
        """Return the candidate with this pass, `unless` its own kernel does that work."""
        estimate = candidate.estimate
        assert isinstance(estimate, Estimate)

        def applies(problem: GemmProblem) -> bool:
            return self.is_needed(problem) and not unless(problem)

        def inner(problem: GemmProblem) -> GemmProblem:
            return self._inner(problem) if applies(problem) else problem

        def terms(problem: GemmProblem) -> Terms:
            if not applies(problem):
                return estimate.terms(problem)
            batches, own = ceil_div(problem.m, self._batch(problem)), estimate.terms(inner(problem))
            moving = (
                0 if self is REORDER else batches * 3.0 + problem.m * self.token_bytes(problem) / BYTES_PER_MICROSECOND
            )
            return {name: batches * term for name, term in own.items()} | {
                "passes": batches * own.get("passes", 0) + moving
            }

        return candidate._replace(
            objection=lambda problem: candidate.objection(inner(problem)),
            build=lambda problem: self._build(candidate, problem) if applies(problem) else candidate.build(problem),
            drawback=lambda problem: candidate.drawback(inner(problem)),
            estimate=Estimate(estimate.model, terms),
        )

    def _batch(self, problem: GemmProblem) -> int:
        """Return the tokens of a batch, whose buffer may take most of the workspace."""
        fitting = max(1, problem.room * 5 // 8 // (self.token_bytes(problem) or 1))
        return ceil_div(problem.bucket or 1, ceil_div(problem.bucket or 1, fitting))

    def _inner(self, problem: GemmProblem) -> GemmProblem:
        batch = self._batch(problem)
        return (
            self.without(problem)
            ._replace(m=min(problem.m, batch), whole_m=problem.whole_m or problem.bucket)
            .reserving(batch * self.token_bytes(problem))
        )

    def _build(self, candidate: Candidate[GemmProblem], problem: GemmProblem) -> Program:
        """The last batch overlaps the one before it, so that all have one size and so the same kernels."""
        batch, inner = self._batch(problem), candidate.build(self._inner(problem))
        start = aligned(inner.scratch_bytes)
        program = self.join(problem._replace(m=min(problem.m, batch)), inner, start)
        steps: Any = program.launches if problem.m and problem.columns else []
        if problem.m > batch:
            steps = [_from_token(problem, min(first, problem.m - batch), steps) for first in range(0, problem.m, batch)]
        return program._replace(
            launches=steps, operations=problem.operations, scratch_bytes=start + batch * self.token_bytes(problem)
        )


def _from_token(problem: GemmProblem, first: int, steps: list[Step]) -> Rebound:
    def moved(name: str, rows: int, row_bytes: int, element_bytes: int, word: Mapping[str, int]) -> int:
        return word.get(name, 0) and word[name] + rows * (row_bytes + element_bytes * word.get(f"{name}_padding", 0))

    slot, size = first * problem.top_k, problem.element_bytes
    row = slot // problem.routing.slots_per_row if problem.routing else first
    places = {name: (row, *sizes) for name, sizes in problem.token_bytes().items()}
    places |= {"output": (first if problem.sums_experts else slot, problem.columns * size, size)}
    places |= dict.fromkeys(("expert_ids", "routing_weights"), (slot, 4, 0))
    return Rebound(steps, {name: partial(moved, name, *place) for name, place in places.items()})


def _then(problem: GemmProblem, program: Program, start: int, launch: Launch) -> list[Step]:
    """The GEMM writes the buffer, which is the launch's `input`."""
    buffer = in_workspace(start)
    return [
        Rebound(program.launches, {"output": buffer, "output_padding": number(0)}),
        Rebound([starting_early(launch, program.sku.arch, problem.context.device)], {"input": buffer}),
    ]


def _gate(problem: GemmProblem, program: Program, start: int) -> Program:
    assert problem.gate
    shape, constants = (problem.slots, problem.columns), {"n": problem.n, **problem.gate.arguments(problem.n)}
    launch = matrix_pass(
        problem, "gate", shape, 8 * problem.element_bytes, words("input"), constants, gate=problem.gate.kind
    )
    return program._replace(
        sku=with_gate(program.sku, problem.gate.kind, is_fused=False), launches=_then(problem, program, start, launch)
    )


def _sum_experts(problem: GemmProblem, program: Program, start: int) -> Program:
    assert problem.routing
    operands, constants = (
        words("input", "expert_ids", "routing_weights"),
        {"top_k": problem.top_k, "experts": problem.routing.experts},
    )
    bits, shape = 8 * problem.element_bytes, (problem.m, problem.columns)
    tiling = flat.vector_tiling(problem.context.arch(), bits)._replace(steps=1)  # each vector takes several loads
    launch = matrix_pass(problem, "sum_experts", shape, bits, operands, constants, tiling)
    return program._replace(sku=with_sum(program.sku, is_fused=False), launches=_then(problem, program, start, launch))


def _reorder(problem: GemmProblem, program: Program, start: int) -> Program:
    """Only a call that brings a `column_order` makes the copy."""
    operands, sizes = (
        words("activation", "activation_padding", "column_order"),
        {"m": problem.m, "k": problem.k, "gemm_k": problem.k},
    )
    quantized, buffer = problem.quantized and problem.quantized.value, in_workspace(start)
    launch = matrix_pass(
        problem, "reorder", (problem.m, problem.k), 8 * problem.activation_bytes, operands, sizes, quantized=quantized
    )
    copy = Rebound([launch._replace(only_with="column_order")], {"output": buffer, "output_padding": number(0)})
    copied: dict[str, Word] = {
        "activation": lambda word: buffer(word) if word["column_order"] else word["activation"],
        "activation_padding": lambda word: 0 if word["column_order"] else word["activation_padding"],
    }
    return program._replace(launches=[copy, Rebound(program.launches, copied)])


GATE = Pass(
    lambda problem: bool(problem.gate),
    lambda problem: problem._replace(gate=None),
    lambda problem: problem.top_k * problem.n * problem.element_bytes,
    _gate,
)
SUM_EXPERTS = Pass(
    lambda problem: problem.sums_experts,
    lambda problem: problem._replace(sums_experts=False),
    lambda problem: problem.top_k * problem.columns * problem.element_bytes,
    _sum_experts,
)
REORDER = Pass(
    lambda problem: problem.reorders,
    lambda problem: problem,
    lambda problem: problem.k * problem.activation_bytes,
    _reorder,
)
