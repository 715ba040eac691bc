"""The reasons for not serving a problem that several candidates share."""

from quantplan.ops.gemm.guarantees import UNIT_ROUNDOFF
from quantplan.ops.gemm.problem import GemmProblem

_LONGEST_ROW = 2**22  # so that a CTA's rows are within 2^31 bytes
_LONGEST_EXACT_ROW = 2**17 - 1  # whose sum fits i32
_MOST_ROW_SCALED = 2**36
_MOST_COUNTED = 2**30  # rows, tokens or tiles: the kernels count in 31 bits


def wrong_element(problem: GemmProblem) -> str | None:
    return None if problem.element in UNIT_ROUNDOFF else f"products are in f16, bf16 or f32, not {problem.element}"


def only_along_rows(problem: GemmProblem) -> str | None:
    return "it sums along the weight's rows" if problem.transposed else None


def nothing_to_multiply(problem: GemmProblem) -> str | None:
    return None if problem.operations else "there is nothing to multiply"


def too_large(problem: GemmProblem, tiles: int) -> str | None:
    rows = problem.n * (problem.routing.experts if problem.routing else 1)
    is_past = max(tiles, rows, problem.bucket, problem.k) > _MOST_COUNTED
    return f"it counts rows and tiles up to {_MOST_COUNTED}" if is_past else None


def not_for_tensor_cores(problem: GemmProblem) -> str | None:
    if problem.raggedness:
        return f"{problem.raggedness}, so scales would change within a thread's span"
    if problem.is_exact and problem.gemm_k > _LONGEST_EXACT_ROW:
        return f"a sum of more than {_LONGEST_EXACT_ROW} terms could overflow i32"
    if problem.format and problem.format.operands and problem.n * problem.k > _MOST_ROW_SCALED:
        return f"it counts scales in 32 bits, which is enough for {_MOST_ROW_SCALED} weights"
    if problem.format and problem.k > _LONGEST_ROW:
        return f"a row of {problem.k} is more than {_LONGEST_ROW}"
    return wrong_element(problem)
