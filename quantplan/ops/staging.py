"""Choosing how the tensor-core product cuts up a problem. The shapes and the weights are measured on an H100."""

from functools import cache

from quantplan.devices import Device
from quantplan.ops.granularity import ceil_div
from quantplan.ops.products import Product
from quantplan.ops.weights import NF4
from quantplan_kernels.weights.staging import SPAN, Staging

# A block's tiles for each warp, its warps down and across, its stages, and the blocks in a cluster.
_FOR_FEW_TOKENS = (2, 1, 4, 3, 1), (2, 2, 2, 3, 2), (1, 7, 2, 3, 1), (1, 7, 1, 2, 2)
_FOR_MANY_TOKENS = (2, 2, 2, 2, 2), (2, 4, 1, 2, 2), (2, 7, 1, 2, 2), (2, 4, 1, 2, 1)
_FOR_LITTLE_SHARED_MEMORY = (1, 7, 2, 2, 1), (1, 7, 1, 2, 1), (1, 2, 2, 2, 1), (1, 2, 1, 2, 1)

_TOKEN_IN_ROWS = 1.5  # every block reads its tokens from L2, and each costs as much as this many rows of weights
_RESERVED_BYTES = 1024  # of shared memory, for each block


def choose(problem: Product) -> Staging:
    """The layout that leaves the busiest processor the least to read.

    Of equals the first wins, but blocks that copy in one batch do better in halves, which overlap.
    """
    packed, _, m, _, k, setting = problem
    tokens = next(size for size in (8, 16, 32, 64) if m <= size or size == 64)
    scales = 0 if packed.format != NF4 else 2 if (packed.block_size | k) % SPAN else 1

    def cost(layout: Staging) -> tuple[float, bool]:
        each = (layout.rows + _TOKEN_IN_ROWS * min(m, layout.tokens)) / layout.parts
        share = _fair_share(problem.tiles(layout.rows, layout.tokens) * layout.parts, setting.device)
        return share * each, layout.batches == layout.parts == 1

    return min(_layouts(packed.format, tokens, scales, setting.has_sm90, setting.device.shared_bytes), key=cost)


@cache
def _layouts(format: str, tokens: int, scales: int, clusters: bool, shared_bytes: int) -> list[Staging]:
    def fitting(shapes: tuple[tuple[int, int, int, int, int], ...]) -> list[Staging]:
        layouts = [Staging(format, tokens, *shape, scales) for shape in shapes]
        return [one for one in layouts if one.shared_bytes <= shared_bytes and (clusters or one.parts == 1)]

    best = fitting(_FOR_MANY_TOKENS if tokens > 16 else _FOR_FEW_TOKENS)
    layouts = best if len(best) > 2 else best + fitting(_FOR_LITTLE_SHARED_MEMORY)
    return layouts or _layouts(format, tokens // 2, scales, clusters, shared_bytes)


def crowding_out(layout: Staging, blocks: int, device: Device) -> int:
    """Shared bytes that leave a processor no room for more than its fair share of the blocks.

    The blocks of a kernel that starts early would otherwise pile up on whichever processors fall idle first.
    """
    return max(layout.shared_bytes, (device.shared_bytes + _RESERVED_BYTES) // (_fair_share(blocks, device) + 1))


def _fair_share(blocks: int, device: Device) -> int:
    return ceil_div(blocks, device.processors) or 1
