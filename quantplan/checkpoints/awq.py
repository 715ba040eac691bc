"""AWQ, which stores the weight's transpose, with the outputs of each word in an order of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.integers import affine_layer, count_groups, pack, unpack
from quantplan.checkpoints.scheme import Scheme, expect
from quantplan.checkpoints.stored import FLOATS, Stored, blaming
from quantplan.torch import AffineLinear

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs


class Awq(Scheme):
    method = "awq"
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # its other name

    def model_post_init(self, context: Any) -> None:
        expect("version", (self.version or self.format or "gemm").lower(), "gemm")
        expect("bits", self.bits, 4)

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> AffineLinear:
        return read_awq(tensors, prefix, group_size=self.group_size)


def read_awq(tensors: Mapping[str, Tensor], prefix: str = "", *, group_size: int = 128) -> AffineLinear:
    """From the `qweight`, `qzeros` and `scales` of AWQ's `gemm` version."""

    def by_output(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, 8))[:, _NIBBLES].flatten(0, 1)

    with blaming(prefix):
        stored = Stored(tensors, prefix)
        packed = by_output(pack(unpack(stored.take("qweight", (None, None), torch.int32), 4).T, 4))
        n, count = len(packed), count_groups(2 * packed.shape[1], group_size)
        scale = stored.take("scales", (count, n), *FLOATS)
        zero_point = by_output(unpack(stored.take("qzeros", (count, n // 8), torch.int32), 4).T)
        return affine_layer(packed, scale.T, zero_point, stored.bias(n), bits=4, group_size=group_size)
