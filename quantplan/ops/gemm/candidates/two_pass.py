"""8-bit activations on any packed weight in two passes: a panel is requantized, for a GEMM of codes."""

from collections.abc import Sequence
from functools import partial

from quantplan.core import scalars
from quantplan.core.binding import aligned
from quantplan.core.selection import Candidate, Program, best
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.candidates.library import panel_width, too_many_panels
from quantplan.ops.gemm.candidates.passes import Word, in_workspace, matrix_pass, number
from quantplan.ops.gemm.guarantees import Fp8Sums, Kernel, sku_of
from quantplan.ops.gemm.heuristics.cost_model import Estimate, Terms, cpu_slowness
from quantplan.ops.gemm.problem import GemmProblem, recipe
from quantplan.planning import flat
from quantplan.planning.early_start import starting_early
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import format_arguments, job_options, plane_words
from quantplan.runtime.launch import Launch, Rebound, Step, divisor
from quantplan_kernels.jobs.gemm.passes import TRANSPOSED_TILE

Table = Sequence[Candidate[GemmProblem]]

_ONE = scalars.bits(1.0, ElementKind.F32)
_CPU_PANEL_BYTES = 2**24  # which stay in the last cache
_WIDE_VECTORS = flat.Tiling(32, 128)  # each vector costs a division and its scales' addresses


def _width(problem: GemmProblem) -> int:
    """A gate's two halves must lie in one panel."""
    room = problem.room if problem.context.device.sm else min(problem.room, _CPU_PANEL_BYTES)
    return problem.gemm_n if problem.gate else panel_width(problem, room * 7 // 8 // problem.gemm_k)


def _of_panel(problem: GemmProblem) -> GemmProblem:
    """Return the GEMM of codes on one panel. Transposed, the caller has folded `row_scale` into the activation."""
    n, k = _width(problem), problem.gemm_k
    return problem._replace(n=n, k=k, format=None, transposed=False, per_channel=not problem.transposed).reserving(
        n * k
    )


def _requantize(problem: GemmProblem, first: int, width: int) -> Launch:
    """Return the launch that writes the weights of so many outputs, from number `first` on."""
    assert problem.quantized
    format, (rows, columns) = problem.weights, TRANSPOSED_TILE
    operands = plane_words(format) | {"weight_scale": "row_scale", "weight_scale_value": "row_scale_value"}
    constants = {"n": problem.n, "k": problem.k, **format_arguments(format)}
    options = job_options(format, ElementKind.F32) | {"quantized": problem.quantized.value}
    if not problem.transposed:
        wide = _WIDE_VECTORS if problem.context.device.sm and problem.k % _WIDE_VECTORS.lanes == 0 else None
        constants["first_row"] = first
        return matrix_pass(problem, "requantize", (width, problem.k), 8, operands, constants, wide, **options)
    tiling, across = flat.Tiling(1, 128) if problem.context.device.sm else flat.Tiling(1), ceil_div(width, columns)
    work, walk = tiling.walk(4 * ceil_div(problem.n, 4 * rows) * across)
    constants |= {"first_row": 0, "first_column": first, "width": divisor(across), **walk}
    kernel = recipe("passes.requantize_transposed", "flat", tiling.options(), **options)
    return Launch(kernel, work, operands | words("output", "output_padding"), constants)


def _panel_words(problem: GemmProblem, first: int, width: int, start: int) -> dict[str, Word]:
    size = problem.element_bytes
    return {
        "weight": in_workspace(start),
        "weight_scale": lambda word: 0 if problem.transposed else word["row_scale"] + 4 * first,
        "weight_scale_value": number(_ONE),
        "bias": lambda word: word["bias"] and word["bias"] + first * size,
        "output": lambda word: word["output"] + first * size,
        "output_padding": lambda word: word["output_padding"] + problem.gemm_n - width,
    }


def _build(table: Table, problem: GemmProblem) -> Program:
    """A last, narrower panel has the candidate of the others."""
    full, steps = _of_panel(problem), list[Step]()
    candidate, firsts = best(table, full, problem.context), range(0, problem.gemm_n, full.n)
    widths = [min(full.n, problem.gemm_n - first) for first in firsts]
    programs = {width: candidate.build(full._replace(n=width)) for width in widths}
    start = aligned(max(program.scratch_bytes for program in programs.values()))
    inner, panel = programs[full.n].sku, {"output": in_workspace(start), "output_padding": number(0)}
    for first, width in zip(firsts, widths, strict=True):
        launch = starting_early(_requantize(problem, first, width), inner.arch, problem.context.device)
        steps.append(Rebound([launch], panel))
        steps.append(Rebound(programs[width].launches, _panel_words(problem, first, width, start)))
    sums = next((one for one in Fp8Sums if one.value[0] is inner.precision_guarantee.math_precision), Fp8Sums.IN_F32)
    sku = sku_of(problem, Kernel("two_pass", (inner.variant,), inner.arch, fp8_sums=sums))
    return Program(sku, steps, problem.operations, start + full.n * full.k, 2 * problem.n * problem.k)


def _terms(table: Table, problem: GemmProblem) -> Terms:
    panel, weights = _of_panel(problem), problem.n * problem.k / 1e6
    estimate, panels = best(table, panel, problem.context).estimate, problem.gemm_n / panel.n
    assert isinstance(estimate, Estimate)
    requantizing = 0.75 * weights if problem.context.device.sm else 300 * weights * cpu_slowness()
    return {
        "launches": 3.0 * panels,
        "requantizing": requantizing,
        "multiplying": panels * sum(estimate.terms(panel).values()),
    }


def candidate(backend: BackendKind, of_codes: Table) -> Candidate[GemmProblem]:
    """Return the candidate whose second pass is the best of a table."""
    return Candidate(
        "two_pass",
        backend,
        "requantizes panels into the workspace, for a GEMM of codes",
        lambda problem: too_many_panels(problem, _width),
        partial(_build, of_codes),
        estimate=Estimate("two_pass", partial(_terms, of_codes)),
    )
