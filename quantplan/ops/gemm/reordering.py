"""A `column_order` for a library's GEMM, which gets a copy of the activation in the weight's order."""

from collections.abc import Callable
from functools import partial

from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.problem import ROW_GAPS, GemmProblem
from quantplan.planning import flat
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Call, Execute, Launch, Panel, Step, Words, divisor
from quantplan_kernels.compile.recipe import Recipe


def in_order(
    problem: GemmProblem, width: int, element: ElementKind, multiply: Callable[[Panel], Call], start: int
) -> list[Step]:
    """The problem's `panels`, for as many tokens at a time as the workspace can hold a copy of from `start` on."""
    if not problem.reorders:
        return problem.panels(width, element, multiply)
    steps: list[Step] = []
    for first in range(0, problem.m, problem.reordered_tokens):
        some = problem._replace(m=min(problem.reordered_tokens, problem.m - first))
        steps.append(_copy(some, first, start))
        for step in some.panels(width, element, multiply):
            steps.append(Call(partial(_redirected, step, some, first, start)) if isinstance(step, Call) else step)
    return steps


def _copy(problem: GemmProblem, first: int, start: int) -> Launch:
    tiling = flat.vector_tiling(problem.context.arch(), TRAITS[problem.element].bits)
    recipe = Recipe.of("column_order.reorder", {"element": problem.element.value}, "flat", tiling.options())
    work, constants = tiling.walk(problem.m * problem.k)
    constants |= {"k": problem.k, "width": divisor(problem.k), "first_token": first, "reordered_start": start}
    operands = words("activation", "column_order", "workspace") | ROW_GAPS
    return Launch(recipe, work, operands, constants, only_with="column_order")


def _redirected(call: Call, problem: GemmProblem, first: int, start: int, names: tuple[str, ...], gpu: int) -> Execute:
    """The call on the tokens from number `first` on, or on their copy."""
    run, size = call.prepare(names, gpu), problem.element_bytes

    def execute(given: Words, stream: int, owners: object) -> None:
        word = dict(zip(names, given, strict=False))
        word["activation"] += first * (problem.k + word["activation_value"]) * size
        word["output"] += first * (problem.n + word["output_value"]) * size
        if word["column_order"]:
            word |= {"activation": word["workspace"] + start, "activation_value": 0}
        run([*word.values(), 0], stream, owners)

    return execute
