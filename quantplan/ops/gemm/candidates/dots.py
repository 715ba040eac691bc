"""The GPU's GEMMs that use no tensor cores. They serve any shape, in one launch and with no workspace."""

from typing import Any

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.ops.gemm.candidates.objections import only_along_rows, wrong_element
from quantplan.ops.gemm.guarantees import Kernel, sku_of
from quantplan.ops.gemm.heuristics.cost_model import Estimate, Terms
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import divisor

LANES = 8  # weights that a thread decodes at once

_ROWS, _WARPS = 4, 4
_COLUMNS = 64  # for each CTA of the transposed GEMM


def _block_m(problem: GemmProblem) -> int:
    return 1 if problem.m <= 1 or problem.routing or problem.transposed else 4


def _program(problem: GemmProblem, schedule: str, block_n: int, options: dict[str, Any]) -> Program:
    m_tiles, details = (
        problem.m_tiles(_block_m(problem)),
        () if problem.transposed else (f"{_ROWS}x{_block_m(problem)}",),
    )
    launch = problem.launch(
        schedule, options, m_tiles * ceil_div(problem.gemm_n, block_n), {"m_tiles": divisor(m_tiles or 1)}
    )
    return Program(sku_of(problem, Kernel("dot", details)), [launch] if launch.work else [], problem.operations)


def _of_floats(problem: GemmProblem) -> Program:
    if problem.transposed:
        return _program(problem, "gemm.column_dot", _COLUMNS, {"threads": _COLUMNS})
    return _program(
        problem, "gemm.dot", _ROWS, {"threads": 32 * _WARPS, "lanes": LANES, "rows": _ROWS, "tokens": _block_m(problem)}
    )


def _of_codes(problem: GemmProblem) -> Program:
    return _program(
        problem, "gemm.code_dot", _ROWS * _WARPS, {"threads": 32 * _WARPS, "rows": _ROWS, "tokens": _block_m(problem)}
    )


def terms(problem: GemmProblem) -> Terms:
    """Rows that are not whole vectors are decoded weight by weight."""
    block_m, is_singly = _block_m(problem), problem.k % LANES or problem.transposed
    each = (0.45 if block_m == 1 else 0.67) * (3.7 if is_singly else 1) * (2 if problem.quantized else 1)
    multiplying = problem.m_tiles(block_m) * problem.n * problem.k / 1e6 * each
    return {
        "launches": 3.0,
        "routing": 1.5 * bool(problem.routing),
        "multiplying": multiplying,
        "finding_scales": multiplying * bool(problem.format and problem.format.operands),
    }


OF_FLOATS = Candidate(
    "dot",
    BackendKind.CUDA,
    "decodes in registers, for f32 sums",
    lambda problem: wrong_element(problem) or (None if problem.routing else only_along_rows(problem)),
    _of_floats,
    estimate=Estimate("dot", terms),
)
OF_CODES = Candidate(
    "dot",
    BackendKind.CUDA,
    "dot products in registers",
    lambda problem: wrong_element(problem) or only_along_rows(problem),
    _of_codes,
    lambda problem: None if problem.is_exact else "its bits depend on the operands' alignment",
    estimate=Estimate("code_dot", terms),
)
