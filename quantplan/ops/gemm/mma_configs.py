"""Choosing how the `mma.sync` GEMM cuts up a problem. The shapes and the weights are measured on an H100."""

from functools import cache

from quantplan.interop.devices import Device
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan_kernels.schedules.cuda.gemm.mma_config import SPAN, MmaConfig

# warp_tiles, warps_n, warps_k, num_stages, split_k
_FOR_FEW_TOKENS = (2, 1, 4, 3, 1), (2, 2, 2, 3, 2), (1, 7, 2, 3, 1), (1, 7, 1, 2, 2), (1, 9, 2, 3, 1)
_FOR_FEW_ROWS = 1, 1, 4, 3, 2
_FOR_EXPERTS = 1, 4, 2, 2, 1  # an SM holds several CTAs, which hides their waits for an id
_FOR_MANY_TOKENS = (2, 2, 2, 2, 2), (2, 4, 1, 2, 2), (2, 7, 1, 2, 2), (2, 4, 1, 2, 1)
_FOR_LITTLE_SHARED_MEMORY = (1, 7, 2, 2, 1), (1, 7, 1, 2, 1), (1, 2, 2, 2, 1), (1, 2, 1, 2, 1)

_TOKEN_IN_ROWS = 1.5  # every CTA reads its tokens from L2, and each costs as much as this many rows of weights
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


def choose(problem: GemmProblem) -> MmaConfig:
    """The config that leaves the busiest SM the least to read.

    Of equals the first wins, but CTAs that copy in one batch do better in halves, which overlap.
    """
    format, m, k, context = problem.format, problem.bucket or 1, problem.k, problem.context
    in_a_tile, problem = 1 if problem.routing else m, problem._replace(m=m)
    tokens = next(size for size in (8, 16, 32, 64) if in_a_tile <= size or size == 64)
    scales = format.staged_scales(SPAN, k)

    narrowest = MmaConfig(format.name, tokens, *_FOR_FEW_ROWS, scales)
    fits = context.has_sm90 and narrowest.shared_bytes <= context.device.shared_bytes and tokens <= 16
    if fits and k >= 2 * narrowest.block_k and 2 * problem.tiles(narrowest.block_n, tokens) <= context.device.sm_count:
        return narrowest
    for_experts = MmaConfig(format.name, tokens, *_FOR_EXPERTS, scales)
    if problem.routing and for_experts.shared_bytes <= context.device.shared_bytes:
        return for_experts

    def cost(config: MmaConfig) -> tuple[float, bool]:
        each = (config.block_n + _TOKEN_IN_ROWS * min(in_a_tile, config.block_m)) / config.split_k
        share = _fair_share(problem.tiles(config.block_n, config.block_m) * config.split_k, context.device)
        return share * each, config.batches == config.split_k == 1

    return min(_configs(format.name, tokens, scales, context.has_sm90, context.device.shared_bytes), key=cost)


@cache
def _configs(format: str, tokens: int, scales: int, clusters: bool, shared_bytes: int) -> list[MmaConfig]:
    def fitting(shapes: tuple[tuple[int, int, int, int, int], ...]) -> list[MmaConfig]:
        configs = [MmaConfig(format, tokens, *shape, scales) for shape in shapes]
        return [one for one in configs if one.shared_bytes <= shared_bytes and (clusters or one.split_k == 1)]

    best = fitting(_FOR_MANY_TOKENS if tokens > 16 else _FOR_FEW_TOKENS)
    configs = best if len(best) > 2 else best + fitting(_FOR_LITTLE_SHARED_MEMORY)
    return configs or _configs(format, tokens // 2, scales, clusters, shared_bytes)


def crowding_out(config: MmaConfig, ctas: int, device: Device) -> int:
    """Shared bytes that leave an SM no room for more than its fair share of the CTAs.

    The CTAs of a kernel that starts early would otherwise pile up on whichever SMs fall idle first.
    """
    return max(config.shared_bytes, (device.shared_bytes + _RESERVED_BYTES) // (_fair_share(ctas, device) + 1))


def _fair_share(ctas: int, device: Device) -> int:
    return ceil_div(ctas, device.sm_count) or 1
