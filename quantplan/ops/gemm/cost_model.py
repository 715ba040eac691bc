"""Choosing among the GPU's GEMMs, by an estimate of each one's time in microseconds.

The figures are fitted to an H100. Another card's memory and tensor cores are taken to be slower in proportion.
"""

from functools import lru_cache, partial

from quantplan.core.selection import Candidate, Program, judge
from quantplan.core.sku import PlanPreference
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import dequant_blas, fused, mma_configs, persistent, persistent_configs
from quantplan.ops.gemm.persistent_configs import overlapped
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div

_FILLING_OUTPUTS = 2**19  # a panel's GEMM with fewer outputs leaves most of a GPU idle


def _mma(problem: GemmProblem) -> float:
    config, sm_count = mma_configs.choose(problem), problem.context.device.sm_count
    ctas = problem.tiles(config.block_n, config.block_m) * config.split_k
    busiest = ceil_div(ctas, sm_count)
    columns = busiest * ceil_div(problem.k, config.block_k * config.split_k) * config.block_k / 1e6
    each = config.block_n * (17.8 + 0.64 * config.block_m) + 42 * min(problem.m, config.block_m)
    reading = problem.weight_bytes / 2.64e6 * (busiest * sm_count / ctas) ** 0.69
    return (2.8 if problem.context.has_sm90 else 3.6) + overlapped(columns * each, reading)


def _dot(problem: GemmProblem) -> float:
    """Rows that are not whole vectors are decoded weight by weight."""
    each = 0.45 if problem.m == 1 else 0.67 * ceil_div(problem.m, 4)
    return 3 + problem.n * problem.k / 1e6 * each * (3.7 if problem.k % fused.DOT_LANES else 1)


def _cublas(problem: GemmProblem) -> float:
    weights, width = problem.n * problem.k / 1e6, dequant_blas.panel_width(problem)
    if problem.element is ElementKind.F32:
        each = 1.75 + max(2.5, 0.04 * problem.m)
    else:  # cuBLAS has more than `mma.sync` only on the largest cards from Hopper on
        each = 1.04 + 0.0024 * max(problem.m, 256) * (1 if 90 <= problem.context.device.sm < 120 else 1.5)
    idle = _FILLING_OUTPUTS / (width * problem.m) if _narrow_panels(problem) else 1
    return 4.4 * ceil_div(problem.outputs, width) + weights * each * idle * (1.5 if problem.k % fused.DOT_LANES else 1)


def _narrow_panels(problem: GemmProblem, outputs: int = _FILLING_OUTPUTS) -> bool:
    width = dequant_blas.panel_width(problem)
    return width < problem.outputs and width * problem.m < outputs


def _persistent(problem: GemmProblem) -> float:
    choice = persistent_configs.choose(problem)
    assert choice
    return choice.microseconds(problem)


_ESTIMATES = {"mma": _mma, "wgmma": _persistent, "persistent_mma": _persistent, "dot": _dot, "cublas": _cublas}
_ROUNDINGS = {"mma": 4, "cublas": 1}  # the others round as little as the problem asks
_TABLE = (*fused.CANDIDATES, *persistent.CANDIDATES, *dequant_blas.CANDIDATES)


def _most_roundings(problem: GemmProblem) -> int:
    """Where cuBLAS's panels are narrow, the promise is that of the kernel which needs no workspace."""
    if problem.raggedness and not problem.transposed:  # a bucket's fewest tokens are over half its most
        return 0 if _narrow_panels(problem, 2 * _FILLING_OUTPUTS) else problem.most_roundings
    return 4 if _narrow_panels(problem) else problem.most_roundings


@lru_cache(maxsize=4096)
def _drawbacks(problem: GemmProblem) -> dict[str, str]:
    limit = PlanPreference(max_workspace_bytes=problem.context.preference.max_workspace_bytes)
    serving = [one.variant for one in _TABLE if isinstance(judge(one, problem, limit), Program)]
    times = {variant: _ESTIMATES[variant](problem) for variant in serving}
    most = _most_roundings(problem) if "cublas" in times and problem.element is not ElementKind.F32 else 4
    rough = [variant for variant in times if _ROUNDINGS.get(variant, 0) > most]
    best = min((time for variant, time in times.items() if variant not in rough), default=0)
    slower = {
        variant: f"it should take {time / best:.2f} times as long" for variant, time in times.items() if time > best > 0
    }
    return slower | dict.fromkeys(rough, "it rounds the weights more often than this many tokens are promised")


def _drawback(variant: str, problem: GemmProblem) -> str | None:
    return _drawbacks(problem._replace(m=problem.bucket)).get(variant) if problem.operations else None


def _drawback_for_experts(variant: str, problem: GemmProblem) -> str | None:
    if variant == "dot":
        return "it leaves the tensor cores idle"
    return "it reads an expert again for each of its tokens" if variant == "mma" and problem.m > 1 else None


CANDIDATES: tuple[Candidate[GemmProblem], ...] = tuple(
    one._replace(drawback=partial(_drawback, one.variant)) for one in _TABLE
)
FOR_EXPERTS: tuple[Candidate[GemmProblem], ...] = tuple(
    one._replace(drawback=partial(_drawback_for_experts, one.variant))
    for one in (*fused.CANDIDATES, *persistent.CANDIDATES)
)
