"""The GEMMs of codes that use no tensor cores, and serve any shape."""

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.ops.gemm.problem import token_buckets
from quantplan.ops.scaled_gemm.problem import GROUP, ScaledProblem, Sums, wrong_element
from quantplan.planning.by_expert import BATCH, by_expert
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import divisor

_METHOD = "dot products in registers"
_ROWS, _WARPS = 4, 4


def _tile(problem: ScaledProblem) -> dict[str, int]:
    return {"rows": _ROWS, "tokens": 1 if problem.m <= 1 or problem.routing else 4}


def _on_cpu(problem: ScaledProblem) -> Program:
    tile = _tile(problem)
    launch = problem.launch("scaled_dot", tile, ceil_div(problem.n, _ROWS), {})
    return problem.program(problem.sku("dot", Sums.IN_F32, f"{_ROWS}x{tile['tokens']}"), launch)


def _on_gpu(problem: ScaledProblem) -> Program:
    tile = _tile(problem)
    token_tiles = ceil_div(problem.slots, tile["tokens"])
    ctas, own = token_tiles * ceil_div(problem.n, _ROWS * _WARPS), {"token_tiles": divisor(token_tiles or 1)}
    launch = problem.launch("scaled_gemm.dot", {"threads": 32 * _WARPS, **tile}, ctas, own)
    return problem.program(problem.sku("dot", Sums.IN_F32, f"{_ROWS}x{tile['tokens']}"), launch)


def _by_expert(problem: ScaledProblem) -> Program:
    assert problem.routing
    rows, size = {"activation": (problem.k, 1)}, problem.element_bytes
    if problem.grouped or problem.per_token:
        rows["activation_scale"] = 4 * (ceil_div(problem.k, GROUP) if problem.grouped else 1), 0
    if problem.exact and problem.per_token:
        rows["activation_zero_point"] = 4, 0
    rows["output"] = problem.n * size, size
    counts = token_buckets(min(BATCH, problem.bucket * problem.routing.top_k))

    def dense(count: int) -> Program:
        return _on_cpu(problem._replace(m=count, routing=None))

    sku = problem.sku("by_expert", Sums.IN_F32)
    return by_expert(sku, problem.routing, problem.slots, rows, counts, dense, problem.n * problem.k)


ON_A_GPU = Candidate(
    "dot", BackendKind.CUDA, _METHOD, wrong_element, _on_gpu, lambda _: "it leaves the tensor cores idle"
)
ON_THE_CPU = Candidate("dot", BackendKind.CPU, _METHOD, wrong_element, _on_cpu)
BY_EXPERT = Candidate(
    "by_expert", BackendKind.CPU, "gathers each expert's rows for a dense GEMM", wrong_element, _by_expert
)
