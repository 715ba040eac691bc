"""The GEMMs of codes that use no tensor cores, and serve any shape."""

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.ops.scaled_gemm.problem import ScaledProblem, Sums, wrong_element
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import divisor

_METHOD = "dot products in registers"
_ROWS, _WARPS = 4, 4


def _tile(problem: ScaledProblem) -> dict[str, int]:
    return {"rows": _ROWS, "tokens": 1 if problem.m <= 1 else 4}


def _on_cpu(problem: ScaledProblem) -> Program:
    tile = _tile(problem)
    launch = problem.launch("scaled_dot", tile, ceil_div(problem.n, _ROWS), {})
    return problem.program(problem.sku("dot", Sums.IN_F32, f"{_ROWS}x{tile['tokens']}"), launch)


def _on_gpu(problem: ScaledProblem) -> Program:
    tile = _tile(problem)
    token_tiles = ceil_div(problem.m, tile["tokens"])
    ctas, own = token_tiles * ceil_div(problem.n, _ROWS * _WARPS), {"token_tiles": divisor(token_tiles or 1)}
    launch = problem.launch("scaled_gemm.dot", {"threads": 32 * _WARPS, **tile}, ctas, own)
    return problem.program(problem.sku("dot", Sums.IN_F32, f"{_ROWS}x{tile['tokens']}"), launch)


CANDIDATES = (
    Candidate("dot", BackendKind.CUDA, _METHOD, wrong_element, _on_gpu, lambda _: "it leaves the tensor cores idle"),
    Candidate("dot", BackendKind.CPU, _METHOD, wrong_element, _on_cpu),
)
