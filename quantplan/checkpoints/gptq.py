"""GPTQ, which stores the weight's transpose."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.integers import affine_layer, as_bytes, codes_per_word, count_groups, unpack
from quantplan.checkpoints.scheme import Scheme, expect, matches
from quantplan.checkpoints.stored import FLOATS, Stored, blaming
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch import AffineLinear


class Gptq(Scheme):
    method = "gptq"
    bits: int
    group_size: int = -1
    checkpoint_format: str | None = None
    format: str | None = None  # its other name
    is_marlin_format: bool = False
    rotation: str | None = None
    dynamic: dict[str, dict[str, Any]] | None = None  # for layers that differ, by a pattern of their names

    def model_post_init(self, context: Any) -> None:
        expect("checkpoint_format", self._format, "gptq", "gptq_v2")
        expect("rotation", self.rotation, None)
        codes_per_word(self.bits)

    @property
    def _format(self) -> str:
        return "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> AffineLinear:
        rules = (self.dynamic or {}).items()
        own = next((rule for pattern, rule in rules if matches(pattern.removeprefix("+:"), prefix[:-1])), {})
        fields = {"bits": own.get("bits", self.bits), "group_size": own.get("group_size", self.group_size)}
        return read_gptq(tensors, prefix, version=2 if self._format == "gptq_v2" else 1, **fields)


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
