"""GPTQ and AWQ, which both store the weight's transpose."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch import AffineLinear
from quantplan.torch.readers.integers import affine_layer, as_bytes, codes_per_word, count_groups, pack, unpack
from quantplan.torch.readers.stored import FLOATS, Stored, blaming

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs


def read_gptq(
    tensors: Mapping[str, Tensor], prefix: str = "", *, bits: int = 4, group_size: int = 128, version: int = 1
) -> AffineLinear:
    """From `qweight`, `qzeros`, `scales` and any `g_idx`. `version` is 2 for `checkpoint_format: gptq_v2`."""
    with blaming(prefix):
        if version not in (1, 2):
            raise UnsupportedError(f"version: expected 1 or 2, got {version!r}")
        stored, per_word = Stored(tensors, prefix), codes_per_word(bits)
        packed = as_bytes(stored.take("qweight", (None, None), torch.int32).T)
        n, k = len(packed), packed.shape[1] * 8 // bits
        count = count_groups(k, group_size)
        scale = stored.take("scales", (count, n), *FLOATS)
        zero_point = unpack(stored.take("qzeros", (count, ceil_div(n, per_word)), torch.int32), bits)[:, :n]
        if version == 1:  # less 1, which wraps around
            zero_point = (zero_point + 1) & (2**bits - 1)
        groups = stored.take("g_idx", (k,), torch.int32, torch.int64) if stored.has("g_idx") else None
        return affine_layer(
            packed, scale.T, zero_point.T, stored.bias(n), bits=bits, group_size=group_size, groups=groups
        )


def read_awq(tensors: Mapping[str, Tensor], prefix: str = "", *, group_size: int = 128) -> AffineLinear:
    """From the `qweight`, `qzeros` and `scales` of AWQ's `gemm` version."""

    def by_output(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, 8))[:, _AWQ_NIBBLES].flatten(0, 1)

    with blaming(prefix):
        stored = Stored(tensors, prefix)
        packed = by_output(pack(unpack(stored.take("qweight", (None, None), torch.int32), 4).T, 4))
        n, count = len(packed), count_groups(2 * packed.shape[1], group_size)
        scale = stored.take("scales", (count, n), *FLOATS)
        zero_point = by_output(unpack(stored.take("qzeros", (count, n // 8), torch.int32), 4).T)
        return affine_layer(packed, scale.T, zero_point, stored.bias(n), bits=4, group_size=group_size)
