"""The precision that `select` gives by default. Guarantees only tighten, so no threshold here may rise."""

from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div

QUICK_ROUNDINGS = 4  # of a weight that is decoded in the activation's 16 bits


def most_roundings(problem: GemmProblem) -> int:
    """Return how often a weight may be rounded to `element` for the tensor cores, going by the tokens alone."""
    if problem.element is ElementKind.F32:
        return 0
    m = problem.whole_m or problem.m
    if problem.raggedness:
        return int(problem.transposed or m > (4 if problem.k % 8 else 8))
    return 1 if problem.transposed or m > (128 if problem.context.has_sm90 else 64) else QUICK_ROUNDINGS


def promises_f32_dot(problem: GemmProblem, microseconds: float) -> bool:
    """Tell whether f32 sums that take so long are promised, as they cost little beside the tensor cores' latency."""
    if problem.context.has_sm90:
        return microseconds <= (0.75 if problem.m <= 16 else 1.5) + 1.5e-4 * problem.k
    return microseconds <= 4 + 2.5e-4 * problem.k


def tokens_per_weight(problem: GemmProblem) -> int:
    """With experts this is twice their mean, which leaves few with more."""
    routing = problem.routing
    return (
        min(problem.bucket, ceil_div(2 * problem.bucket * routing.top_k, routing.experts))
        if routing
        else problem.bucket
    )


def fp8_accumulation_drawback(problem: GemmProblem) -> str | None:
    """A few tokens' FP8 products are added up in full f32, unless Hopper has a tile for nearly every SM."""
    if problem.quantized is not ElementKind.FP8E4M3:
        return None
    fills = ceil_div(problem.n, 32) >= 0.9 * problem.context.device.sm_count
    most = 32 if problem.routing or not problem.on_hopper else 0 if fills else 8
    return f"up to {most} tokens are promised sums in full f32" if tokens_per_weight(problem) <= most else None
