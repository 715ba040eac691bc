"""The GEMMs that decode a panel of rows into the workspace, and leave the rest to a dense library."""

from collections.abc import Callable, Iterator
from functools import cache

from quantplan.core.binding import WORKSPACE_ALIGNMENT
from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.fused import most_tokens
from quantplan.ops.gemm.problem import GemmProblem, wrong_element
from quantplan.planning import flat
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import decode, plane_words
from quantplan.runtime import cublas
from quantplan.runtime.launch import Call, Launch, Panel, Step, divisor
from quantplan_kernels.compile.recipe import Recipe

_FEWEST_ROWS = 32  # panels of a multiple of this start on a whole vector of codes and of output
_MOST_PANELS = 4096
_LARGEST_EXTENT = 2**31 - 1
_CUBLAS_BYTES = 2**16, 2**25  # the least that cuBLAS works with, and what it asks for on an H100
_FILLING_OUTPUTS = 2**19  # a panel's product with fewer outputs leaves most of a GPU idle


def _room(problem: GemmProblem) -> int:
    limit = problem.context.preference.max_workspace_bytes
    return 2**62 if limit is None else limit - (WORKSPACE_ALIGNMENT - 1)


def _rows_within(size: int, row_bytes: int, n: int) -> int:
    """The rows of a panel. If even the fewest do not fit, `select` finds that the workspace is over its limit."""
    rows = size // row_bytes
    grain = 256 if rows >= 256 else _FEWEST_ROWS
    return n if rows >= n else min(n, max(_FEWEST_ROWS, rows - rows % grain))


def _cublas_split(problem: GemmProblem) -> tuple[int, int]:
    """The rows of a panel, and the bytes that cuBLAS gets."""
    least, most = _CUBLAS_BYTES
    scratch = max(least, min(most, 64 * problem.m * problem.n, _room(problem) // 8) & -WORKSPACE_ALIGNMENT)
    row_bytes = problem.k * TRAITS[problem.element].dtype.itemsize
    return _rows_within(_room(problem) - scratch, row_bytes, problem.n), scratch


def _unfit(split: Callable[[GemmProblem], tuple[int, int]], problem: GemmProblem) -> str | None:
    extents = problem.m, problem.n, problem.k
    if not all(0 < extent <= _LARGEST_EXTENT for extent in extents):
        return wrong_element(problem) or f"m, n and k must be from 1 to {_LARGEST_EXTENT}"
    panels = ceil_div(problem.n, split(problem)[0])
    return wrong_element(problem) or (f"it would take {panels} panels" if panels > _MOST_PANELS else None)


def _cublas_objection(problem: GemmProblem) -> str | None:
    return _unfit(_cublas_split, problem) or (None if problem.context.device.gpu is None else cublas.absence())


def _too_few_tokens(problem: GemmProblem) -> str | None:
    most = most_tokens(problem)
    return f"for an m up to {most}, writing the weights out costs more than it saves" if problem.m <= most else None


def _cublas_drawback(problem: GemmProblem) -> str | None:
    rows = _cublas_split(problem)[0] if problem.k else problem.n
    narrow = rows < problem.n and rows * problem.m < _FILLING_OUTPUTS and problem.element is not ElementKind.F32
    return _too_few_tokens(problem) or (f"panels of {rows} rows would not fill the GPU" if narrow else None)


def _panels(problem: GemmProblem, rows: int, element: ElementKind, call: Callable[[Panel], Call]) -> Iterator[Step]:
    """For each panel, its decoding to `element` at the start of the workspace, and its product."""
    format, _, m, n, k, context = problem
    for first in range(0, n, rows):
        last = min(n, first + rows)
        yield decode(
            format, element, context.arch(), range(first * k, last * k), plane_words(format) | {"output": "workspace"}
        )
        yield call(Panel(TRAITS[problem.element].dtype, m, n, k, first, last))


@cache
def _bias_kernel(element: ElementKind) -> tuple[Recipe, flat.Tiling]:
    tiling = flat.Tiling(128 // TRAITS[element].bits, 128, 4)
    return Recipe.of("gemm.spread_bias", {"element": element.value}, "flat", tiling.options()), tiling


def _with_cublas(problem: GemmProblem) -> Program:
    element, (rows, scratch) = problem.element, _cublas_split(problem)
    size = TRAITS[element].dtype.itemsize
    start = ceil_div(rows * problem.k * size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    recipe, tiling = _bias_kernel(element)
    work, constants = tiling.walk(problem.m * problem.n)
    bias = Launch(recipe, work, words("bias", "output"), {**constants, "n": divisor(problem.n)}, only_with="bias")
    steps = _panels(problem, rows, element, lambda panel: cublas.multiply(panel, start, scratch))
    sku = problem.sku("cublas", BackendKind.CUBLAS, weight_roundings=int(element is not ElementKind.F32))
    return Program(sku, [bias, *steps], problem.operations, start + scratch, 2 * problem.n * problem.k * size)


CANDIDATES = (
    Candidate(
        "cublas",
        BackendKind.CUBLAS,
        "decodes panels into the workspace, for cuBLAS",
        _cublas_objection,
        _with_cublas,
        _cublas_drawback,
    ),
)
