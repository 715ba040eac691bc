"""Multiplying each routed token by its own expert's dense matrix, in torch's ops and with no wait for the GPU."""

import torch
from torch import Tensor
from torch.nn.functional import embedding


def grouped_linear(input: Tensor, expert_ids: Tensor, *weights: Tensor) -> Tensor:
    """Do what a packed stack does, with each of some `(experts, n, k)` weights in turn, such as LoRA's A and B.

    The slots are sorted into tiles of one size, which each meet one expert. Padding at most doubles them.
    """
    experts, ids = len(weights[0]), expert_ids.flatten().long()
    if input.dim() == expert_ids.dim():  # a token's experts share its input
        input = input.unsqueeze(-2).expand(*expert_ids.shape, -1)
    is_routed = ((ids >= 0) & (ids < experts)).unsqueeze(1)
    size = len(ids) // experts + 1
    rows, tile_experts = _tiled(ids.clamp(0, experts - 1), experts, size)
    tiles = input.new_zeros(len(tile_experts) * size, input.shape[-1])
    tiles = tiles.index_copy(0, rows, input.flatten(0, -2).where(is_routed, 0)).unflatten(0, (-1, size))
    for weight in weights:  # the gradient of `embedding` has a fixed order of sums, unlike that of an index
        tiles = tiles @ embedding(tile_experts, weight.flatten(1)).unflatten(1, weight.shape[1:]).to(tiles.dtype).mT
    return torch.index_select(tiles.flatten(0, 1), 0, rows).view(*expert_ids.shape, tiles.shape[-1])


def _tiled(ids: Tensor, experts: int, size: int) -> tuple[Tensor, Tensor]:
    """Return each slot's row among the tiles, and each tile's expert, for the most tiles that any routing needs."""
    slots = torch.arange(len(ids), device=ids.device)
    in_order, order = ids.sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(experts + 1, device=ids.device))
    counts = (starts.diff() + size - 1) // size
    ends = counts.cumsum(0)
    rows = (ends - counts)[in_order] * size + slots - starts[in_order]
    tile_experts = torch.searchsorted(ends, slots[: 2 * experts], right=True).clamp(max=experts - 1)
    return rows.scatter(0, order, rows), tile_experts
