"""The CPU's GEMMs, all in f32: dot products for a few tokens, outer products for more, and NumPy's BLAS."""

from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.selection import Candidate, Program, SelectContext, choose
from quantplan.core.sku import PlanPreference
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.problem import GemmProblem, not_for_a_library, only_along_rows, token_buckets, wrong_element
from quantplan.ops.gemm.reordering import in_order
from quantplan.planning.by_expert import BATCH, by_expert
from quantplan.planning.granularity import ceil_div
from quantplan.runtime import blas
from quantplan.runtime.launch import Launch
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK

CPU = BackendKind.CPU
_DOT_ROWS = 4
_BLOCK_ROWS, _BLOCK_TOKENS = 96, 128  # 48 KiB of sums, and a weight's decoding is then a fifteenth of its cost
_TOKEN_GRAIN = 32  # the widest pair of registers
_MOST_TILED_TOKENS = 2**13  # a plan holds two launches for each block of them, and a BLAS comes close by then
_LEAST_ROOM = 2048  # bytes for each term and output, which hold the narrowest panel
_PANEL_BYTES, _WIDENED_TOKENS = 2**26, 512


def _ragged(problem: GemmProblem) -> str | None:
    return problem.raggedness and f"{problem.raggedness}, so weights decode singly"


def _dot_objection(problem: GemmProblem) -> str | None:
    return wrong_element(problem) or only_along_rows(problem)


def _dot_drawback(problem: GemmProblem) -> str | None:
    """`tiled` takes as long for one token as for two registers of them, and `blas` writes every weight out."""
    most = 16 if cpu_has("avx512f") else 8 if cpu_has("avx2") else 32
    return _ragged(problem) or (f"for an m over {most} it decodes each weight too often" if problem.m > most else None)


def _dot(problem: GemmProblem) -> Program:
    tokens = min(problem.bucket, 8) or 1
    schedule, work = "ragged_dot" if _ragged(problem) else "dot", ceil_div(problem.n, _DOT_ROWS)
    launch = problem.launch(schedule, {"rows": _DOT_ROWS, "tokens": tokens}, work, {})
    sku = problem.sku("dot", CPU, f"{_DOT_ROWS}x{tokens}")
    return Program(sku, [launch] if problem.m and problem.n else [], problem.operations)


def _tiled_objection(problem: GemmProblem) -> str | None:
    if not (0 < problem.m <= _MOST_TILED_TOKENS and problem.n and problem.k):
        return wrong_element(problem) or f"m must be from 1 to {_MOST_TILED_TOKENS}, and n and k at least 1"
    return _dot_objection(problem) or _ragged(problem)


def _tiled_drawback(problem: GemmProblem) -> str | None:
    return None if cpu_has("avx2") else "it is tuned for AVX2 and AVX-512, and a BLAS is tuned for this CPU"


def _tiled(problem: GemmProblem) -> Program:
    block, launches = {"rows": _BLOCK_ROWS, "tokens": _BLOCK_TOKENS}, list[Launch]()
    for first in range(0, problem.m, _BLOCK_TOKENS):
        tokens = {"first_token": first, "m": min(problem.m, first + _BLOCK_TOKENS)}
        launches.append(problem.launch("token_lanes", {}, problem.k // SHORTEST_BLOCK, tokens))
        launches.append(problem.launch("tiled", block, ceil_div(problem.n, _BLOCK_ROWS), tokens))
    scratch = 4 * problem.k * min(_BLOCK_TOKENS, ceil_div(problem.bucket, _TOKEN_GRAIN) * _TOKEN_GRAIN)
    return Program(
        problem.sku("tiled", CPU), launches, problem.operations, scratch, can_do_without=problem.can_do_without
    )


def _split(problem: GemmProblem) -> tuple[int, int]:
    """The rows of a panel, and how many tokens of a 16-bit type are widened at a time.

    If even the fewest rows do not fit, `select` finds that the workspace is over its limit.
    """
    room, row_bytes = problem.room - problem.reordered_bytes - WORKSPACE_ALIGNMENT * problem.reorders, 4 * problem.terms
    narrow = problem.element is not ElementKind.F32
    tokens = max(1, min(problem.bucket, _WIDENED_TOKENS, room // 4 // row_bytes)) if narrow else 0
    rows = min(room - tokens * row_bytes, _PANEL_BYTES + 4 * tokens * problem.outputs) // (row_bytes + 4 * tokens)
    return problem.panel_width(rows), tokens


def _not_for_blas(problem: GemmProblem) -> str | None:
    return not_for_a_library(problem, lambda: _split(problem)[0])


def _blas(problem: GemmProblem) -> Program:
    (rows, tokens), terms = _split(problem), problem.terms
    scratch = 4 * (rows * terms + tokens * (terms + rows))
    steps = in_order(problem, rows, ElementKind.F32, lambda panel: blas.multiply(panel, tokens), aligned(scratch))
    scratch = aligned(scratch) + problem.reordered_bytes if problem.reorders else scratch
    return Program(
        problem.sku("blas", CPU), steps, problem.operations, scratch, 8 * problem.n * problem.k, problem.can_do_without
    )


CANDIDATES = (
    Candidate("dot", CPU, "decodes in registers, for f32 sums", _dot_objection, _dot, _dot_drawback),
    Candidate("tiled", CPU, "decodes tiles into L1, for outer products", _tiled_objection, _tiled, _tiled_drawback),
    Candidate("blas", CPU, "decodes panels into the workspace, for NumPy's BLAS", _not_for_blas, _blas),
)


def _by_expert(problem: GemmProblem) -> Program:
    """The dense GEMM may have half of the workspace, unless it cannot work in so little."""
    assert problem.routing
    size, batch = problem.element_bytes, min(BATCH, problem._replace(m=problem.bucket).slots)
    room = max(problem.room // 2, _LEAST_ROOM * (problem.terms + problem.outputs))
    context = SelectContext(problem.context.device, PlanPreference(max_workspace_bytes=room))

    def dense(count: int) -> Program:
        return choose(CANDIDATES, problem._replace(m=count, context=context, routing=None), context)

    rows = {"activation": (problem.terms * size, size), "output": (problem.outputs * size, size)}
    sku = problem.sku("by_expert", CPU)
    return by_expert(sku, problem.routing, problem.slots, rows, token_buckets(batch), dense, problem.weight_bytes)


FOR_EXPERTS = (Candidate("by_expert", CPU, "gathers each expert's rows for a dense GEMM", wrong_element, _by_expert),)
