"""The GEMMs that decode a panel of rows into the workspace, and leave the rest to a dense library."""

from functools import cache

from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.problem import ROW_GAPS, GemmProblem, not_for_a_library
from quantplan.ops.gemm.reordering import in_order
from quantplan.planning import flat
from quantplan.planning.jobs import words
from quantplan.runtime import cublas
from quantplan.runtime.launch import Launch, divisor
from quantplan_kernels.compile.recipe import Recipe

_CUBLAS_BYTES = 2**16, 2**25  # the least that cuBLAS works with, and what it asks for on an H100


def _cublas_split(problem: GemmProblem) -> tuple[int, int]:
    """The rows of a panel, and the bytes that cuBLAS gets."""
    least, most = _CUBLAS_BYTES
    scratch = max(least, min(most, 64 * problem.bucket * problem.outputs, problem.room // 8) & -WORKSPACE_ALIGNMENT)
    row_bytes = problem.terms * TRAITS[problem.element].dtype.itemsize
    return problem.panel_width((problem.room - scratch - problem.reordered_bytes) // row_bytes), scratch


def panel_width(problem: GemmProblem) -> int:
    return _cublas_split(problem)[0]


def _cublas_objection(problem: GemmProblem) -> str | None:
    return not_for_a_library(problem, lambda: panel_width(problem)) or (
        None if problem.context.device.gpu is None else cublas.absence()
    )


@cache
def _bias_kernel(element: ElementKind) -> tuple[Recipe, flat.Tiling]:
    tiling = flat.Tiling(128 // TRAITS[element].bits, 128, 4)
    return Recipe.of("gemm.spread_bias", {"element": element.value}, "flat", tiling.options()), tiling


def _with_cublas(problem: GemmProblem) -> Program:
    element, (rows, scratch) = problem.element, _cublas_split(problem)
    size = TRAITS[element].dtype.itemsize
    start = aligned(rows * problem.terms * size)
    recipe, tiling = _bias_kernel(element)
    work, constants = tiling.walk(problem.m * problem.outputs)
    bias = Launch(
        recipe,
        work,
        words("bias", "output") | ROW_GAPS,
        {**constants, "width": divisor(problem.outputs)},
        only_with="bias",
    )
    steps = in_order(problem, rows, element, lambda panel: cublas.multiply(panel, start, scratch), start + scratch)
    sku = problem.sku("cublas", BackendKind.CUBLAS, weight_roundings=int(element is not ElementKind.F32))
    read_again = 2 * problem.n * problem.k * size
    total = start + scratch + problem.reordered_bytes
    return Program(sku, [bias, *steps], problem.operations, total, read_again, problem.can_do_without)


CANDIDATES = (
    Candidate(
        "cublas",
        BackendKind.CUBLAS,
        "decodes panels into the workspace, for cuBLAS",
        _cublas_objection,
        _with_cublas,
    ),
)
