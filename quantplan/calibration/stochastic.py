"""Stochastic rounding under scales that are already chosen, which keeps a change that is far smaller than a step."""

import torch
from torch import Tensor

from quantplan.calibration.codebooks import codebook_of
from quantplan.torch.weights.packed_weight import PackedWeight

_SURE = 2.0**-12  # of a step. A value this near to a level is that level, but for rounding.


def rounded_stochastically(values: Tensor, under: PackedWeight, seed: int) -> PackedWeight:
    """Round each value of a matrix or a stack to one of its two nearest levels, so that it is right on average."""
    if values.dim() == 3:
        return PackedWeight.stack(
            [rounded_stochastically(one, under.expert(n), seed + n) for n, one in enumerate(values)]
        )
    codebook = codebook_of(under.format)
    assert codebook
    scale, offset = codebook.scales_and_offsets(under)
    levels, steps = codebook.levels.to(values.device), ((values - offset) / scale).nan_to_num_().contiguous()
    lower = torch.bucketize(steps, levels[1:-1], out_int32=True)
    share = (steps - levels[lower]) / levels.diff()[lower]
    generator = torch.Generator().manual_seed(seed)  # the CPU's, so that every device has the same draws
    draws = torch.empty_like(share, device="cpu").uniform_(_SURE, 1 - _SURE, generator=generator).to(share.device)
    return codebook.recoded(under, lower + (draws < share))
