"""The CPU's GEMMs: weights decoded in registers for a few tokens, and in panels for NumPy's BLAS for more."""

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.problem import GemmProblem, not_for_a_library, only_along_rows, wrong_element
from quantplan.runtime import blas
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK

CPU = BackendKind.CPU
_DOT_LANES = 64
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
    format, _, m, n, *_ = problem
    tokens = 1 if m == 1 else 4
    tile = {"lanes": max(_DOT_LANES, format.planes[0].weights), "rows": 1, "tokens": tokens}
    launch = problem.launch("dot", tile, n, {})
    return Program(problem.sku("dot", CPU, f"1x{tokens}"), [launch] if m and n else [], problem.operations)


def _split(problem: GemmProblem) -> tuple[int, int]:
    """The rows of a panel, and how many tokens of a 16-bit type are widened at a time.

    If even the fewest rows do not fit, `select` finds that the workspace is over its limit.
    """
    room, row_bytes = problem.room, 4 * problem.terms
    narrow = problem.element is not ElementKind.F32
    tokens = max(1, min(problem.bucket, _WIDENED_TOKENS, room // 4 // row_bytes)) if narrow else 0
    rows = min(room - tokens * row_bytes, _PANEL_BYTES + 4 * tokens * problem.outputs) // (row_bytes + 4 * tokens)
    return problem.panel_width(rows), tokens


def _not_for_blas(problem: GemmProblem) -> str | None:
    return not_for_a_library(problem, lambda: _split(problem)[0])


def _blas(problem: GemmProblem) -> Program:
    (rows, tokens), terms = _split(problem), problem.terms
    steps = problem.panels(rows, ElementKind.F32, lambda panel: blas.multiply(panel, tokens))
    scratch = 4 * (rows * terms + tokens * (terms + rows))
    return Program(problem.sku("blas", CPU), steps, problem.operations, scratch, 8 * problem.n * problem.k)


CANDIDATES = (
    Candidate(
        "dot",
        CPU,
        "decodes in registers, for f32 sums",
        lambda problem: wrong_element(problem) or only_along_rows(problem),
        _dot,
        _too_many_tokens,
    ),
    Candidate(
        "blas", CPU, "decodes panels into the workspace, for NumPy's BLAS", _not_for_blas, _blas, _too_few_tokens
    ),
)
