"""AWQ, which stores the weight's transpose, with the outputs of each word in an order of its own."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.gptq import TransposedIntegers
from quantplan.checkpoints.integers import affine_layer, count_groups, pack, unpack
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Rewritten, expect
from quantplan.checkpoints.stored import FLOATS, Stored, keys_under, reading
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import AffineLinear

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
_DIVISORS = re.compile(r"(.*\.)(act|gelu_impl|activation_fn)\.scales")
_DOWN = "c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out"  # the layer that an MLP's activation feeds


class Awq(TransposedIntegers):
    method = "awq"
    harmless = "desc_act do_fuse fuse_max_seq_len meta modules_to_fuse sym"  # transformers adds GPTQ's defaults
    bits: int = 4
    w_bit: int = 4  # its older name
    group_size: int | None = None
    q_group_size: int = 128  # likewise
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # its other names
    checkpoint_format: str | None = None
    backend: str | None = None

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        for key in "version", "format", "checkpoint_format":
            expect(key, (getattr(self, key) or "gemm").lower(), "gemm")
        expect("bits", self.bits, 4)
        expect("w_bit", self.w_bit, 4)
        if self.backend == "llm-awq":  # the others name kernels, and this one a layout
            expect("backend", self.backend, "autoawq")

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        return repository.json("quant_config.json")

    def layer(self, stored: Stored, name: str) -> AffineLinear:
        def by_output(rows: Tensor) -> Tensor:
            return torch.unflatten(rows, 0, (-1, 8))[:, _NIBBLES].flatten(0, 1)

        size = self.q_group_size if self.group_size is None else self.group_size
        packed = by_output(pack(unpack(stored.take("qweight", (None, None), torch.int32), 4).T, 4))
        n, count = len(packed), count_groups(2 * packed.shape[1], size)
        scale = stored.take("scales", (count, n), *FLOATS)
        zero_point = by_output(unpack(stored.take("qzeros", (count, n // 8), torch.int32), 4).T)
        if not (self.zero_point or (zero_point == 8).all()):
            raise InvalidProblemError("qzeros: expected every zero point to be 8, as zero_point is false")
        return affine_layer(packed, scale.T, zero_point, stored.bias(n), bits=4, group_size=size)

    def rewritten(self, tensors: Mapping[str, Tensor]) -> dict[str, Rewritten]:
        """AutoAWQ divides the activation of an MLP with no gate by `scales`, which go into the next layer's columns."""
        found = {}
        for divisors in filter(None, map(_DIVISORS.fullmatch, tensors)):
            for prefix in (prefix for name in _DOWN if f"{(prefix := f'{divisors[1]}{name}.')}qweight" in tensors):
                keys = [divisors[0], *(key for key in keys_under(tensors, prefix) if key != f"{prefix}bias")]
                found[f"{prefix}weight"] = Rewritten(keys, partial(self._divided, tensors, prefix, divisors[0]))
        return found

    def _divided(self, tensors: Mapping[str, Tensor], prefix: str, divisors: str) -> Tensor:
        weight = self.read(tensors, prefix, prefix).dequantize(torch.float32)
        return weight / Stored(tensors, "").take(divisors, weight.shape[1:], *FLOATS)


def read_awq(tensors: Mapping[str, Tensor], prefix: str = "", *, group_size: int = 128) -> AffineLinear:
    """From the `qweight`, `qzeros` and `scales` of AWQ's `gemm` version."""
    with reading(tensors, prefix) as stored:
        return Awq(group_size=group_size).layer(stored, prefix)
