"""Which candidates on float activations would promise less than `select` does for a problem, or slow the next kernel.

Estimates differ by card and are fitted again, and guarantees may do neither. So these rules use the models' nominal
terms, and the fitted ones choose only among the candidates that pass.
"""

from functools import lru_cache

from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.candidates import dots, few_tokens, library, persistent
from quantplan.ops.gemm.heuristics.few_tokens import choose as choose_tiling
from quantplan.ops.gemm.heuristics.persistent import choose
from quantplan.ops.gemm.heuristics.promises import QUICK_ROUNDINGS, most_roundings, promises_f32_dot
from quantplan.ops.gemm.problem import GemmProblem
from quantplan_kernels.schedules.cuda.gemm.configs import SPAN_SUM_TOKENS

_TOO_OFTEN = "it rounds the weights more often than this problem is promised"


def of_few_tokens(problem: GemmProblem) -> str | None:
    return _TOO_OFTEN if _promised_roundings(problem.largest) < QUICK_ROUNDINGS else None


def of_persistent(problem: GemmProblem) -> str | None:
    if _promised_roundings(largest := problem.largest) < most_roundings(largest):
        return _TOO_OFTEN
    if largest.m <= SPAN_SUM_TOKENS and not few_tokens.PACKED.objection(largest) and _shares_sm(largest):
        return "it takes whole SMs, which slows the `mma` kernel that follows it"
    return None


def _shares_sm(problem: GemmProblem) -> bool:
    return bool((choice := choose_tiling(problem)) and choice.config.shares_sm)


def of_cublas(problem: GemmProblem) -> str | None:
    if _promised_roundings(largest := problem.largest) < 1:
        return _TOO_OFTEN
    return "its bits depend on the operands' alignment" if _is_cublas_faster(largest) is False else None


@lru_cache(maxsize=4096)
def _promised_roundings(problem: GemmProblem) -> int:
    """Return the most that any candidate may have. f32 is never rounded, so there nothing is ruled out.

    Where the workspace leaves cuBLAS narrow panels, the promise is that of the kernel which needs none.
    """
    if problem.element is ElementKind.F32 or not problem.operations:
        return QUICK_ROUNDINGS
    if problem.routing or problem.transposed:
        return most_roundings(problem)
    if promises_f32_dot(problem, dots.terms(problem)["multiplying"]):
        return 0
    if problem.raggedness:  # a bucket's fewest tokens are over half its most
        return 0 if library.has_narrow_panels(problem, 2 * library.FILLING_OUTPUTS) else most_roundings(problem)
    if library.has_narrow_panels(problem):
        return QUICK_ROUNDINGS
    return 1 if _is_cublas_faster(problem) else most_roundings(problem)


@lru_cache(maxsize=4096)
def _is_cublas_faster(problem: GemmProblem) -> bool | None:
    """Compare it with the persistent kernel, if both serve.

    Below `min_tokens` the few-token kernel would beat both, and cuBLAS does not count as faster.
    """
    own = persistent.PACKED[not problem.on_hopper]
    if own.objection(problem) or library.CUBLAS.objection(problem):
        return None
    if not (choice := choose(problem)) or choice.workspace(problem).end > problem.room:
        return None
    m, n, k = problem.m, problem.n, problem.k
    min_tokens = 8 if n <= 1024 and k > 8192 else 16 if n <= 1024 else 32 if n <= 8192 or k <= 256 else 128
    is_eligible = m > min_tokens or problem.transposed or problem.element is ElementKind.F32
    return is_eligible and sum(library.cublas_terms(problem).values()) < sum(choice.terms(problem).values())
