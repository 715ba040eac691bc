"""The CPU's GEMMs: weights decoded in registers for a few tokens, and in panels for NumPy's BLAS for more."""

from quantplan.core.binding import WORKSPACE_ALIGNMENT
from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.problem import GemmProblem, wrong_element
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import decode, job_options, plane_words
from quantplan.runtime import blas
from quantplan.runtime.launch import Launch, Panel, Step
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK

CPU = BackendKind.CPU
_DOT_LANES = 64
_FEWEST_ROWS = 32  # panels of a multiple of this start on a whole vector of codes and of output
_MOST_PANELS = 4096
_LARGEST_EXTENT = 2**31 - 1
_PANEL_BYTES, _WIDENED_TOKENS = 2**26, 512


def _most_tokens(problem: GemmProblem) -> int:
    """Up to this `m`, decoding in registers beats decoding for the library.

    Rows that are not whole vectors are decoded weight by weight, and IQ codes are looked up one at a time.
    """
    return 0 if problem.k % SHORTEST_BLOCK else 16 if problem.format.code_books else 32


def _too_many_tokens(problem: GemmProblem) -> str | None:
    most = _most_tokens(problem)
    return f"for an m over {most} it decodes each weight too often" if problem.m > most else None


def _too_few_tokens(problem: GemmProblem) -> str | None:
    most = _most_tokens(problem)
    return f"for an m up to {most}, writing the weights out costs more than it saves" if problem.m <= most else None


def _dot(problem: GemmProblem) -> Program:
    format, element, m, n, k, _ = problem
    tokens = 1 if m == 1 else 4
    tile = {"lanes": max(_DOT_LANES, format.planes[0].weights), "rows": 1, "tokens": tokens}
    recipe = Recipe.of("gemm.multiply", job_options(format, element), "dot", tile)
    operands = words("activation") | plane_words(format) | words("bias", "output")
    launch = Launch(recipe, n, operands, {"m": m, "n": n, "k": k, **format.arguments()})
    return Program(problem.sku("dot", CPU, f"1x{tokens}"), [launch] if m and n else [], problem.operations)


def _split(problem: GemmProblem) -> tuple[int, int]:
    """The rows of a panel, and how many tokens of a 16-bit type are widened at a time.

    If even the fewest rows do not fit, `select` finds that the workspace is over its limit.
    """
    limit, row_bytes = problem.context.preference.max_workspace_bytes, 4 * problem.k
    room = 2**62 if limit is None else limit - (WORKSPACE_ALIGNMENT - 1)
    narrow = problem.element is not ElementKind.F32
    tokens = max(1, min(problem.m, _WIDENED_TOKENS, room // 4 // row_bytes)) if narrow else 0
    rows = min(room - tokens * row_bytes, _PANEL_BYTES + 4 * tokens * problem.n) // (row_bytes + 4 * tokens)
    grain = 256 if rows >= 256 else _FEWEST_ROWS
    return problem.n if rows >= problem.n else min(problem.n, max(_FEWEST_ROWS, rows - rows % grain)), tokens


def _not_for_blas(problem: GemmProblem) -> str | None:
    if not all(0 < extent <= _LARGEST_EXTENT for extent in (problem.m, problem.n, problem.k)):
        return wrong_element(problem) or f"m, n and k must be from 1 to {_LARGEST_EXTENT}"
    panels = ceil_div(problem.n, _split(problem)[0])
    return wrong_element(problem) or (f"it would take {panels} panels" if panels > _MOST_PANELS else None)


def _blas(problem: GemmProblem) -> Program:
    format, element, m, n, k, _ = problem
    rows, tokens = _split(problem)
    operands = plane_words(format) | {"output": "workspace"}
    steps: list[Step] = []
    for first in range(0, n, rows):
        last = min(n, first + rows)
        steps.append(decode(format, ElementKind.F32, ArchSku.CPU, range(first * k, last * k), operands))
        steps.append(blas.multiply(Panel(TRAITS[element].dtype, m, n, k, first, last), tokens))
    return Program(problem.sku("blas", CPU), steps, problem.operations, 4 * (rows * k + tokens * (k + rows)), 8 * n * k)


CANDIDATES = (
    Candidate("dot", CPU, "decodes in registers, for f32 sums", wrong_element, _dot, _too_many_tokens),
    Candidate(
        "blas", CPU, "decodes panels into the workspace, for NumPy's BLAS", _not_for_blas, _blas, _too_few_tokens
    ),
)
