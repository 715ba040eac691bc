"""`quant_method: fp8`, as DeepSeek's and Qwen's own checkpoints have it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.scheme import Scheme, expect
from quantplan.checkpoints.stored import FLOATS, Stored, blaming
from quantplan.planning.granularity import ceil_div
from quantplan.torch import ScaledLinear


class Fp8(Scheme):
    method = "fp8"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    fmt: str = "e4m3"

    def model_post_init(self, context: Any) -> None:
        expect("activation_scheme", self.activation_scheme, "dynamic", "static")
        expect("weight_block_size", self.weight_block_size, (128, 128), None)
        expect("fmt", self.fmt, "e4m3")

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> ScaledLinear:
        return read_fp8(tensors, prefix, blocks=bool(self.weight_block_size), static=self.activation_scheme == "static")


def read_fp8(
    tensors: Mapping[str, Tensor], prefix: str = "", *, blocks: bool = True, static: bool = False
) -> ScaledLinear:
    """From `weight` and `weight_scale_inv` or `weight_scale`: one for each block of 128 × 128, or else one in all.

    With `static`, the input's scale is `input_scale` or `activation_scale`.
    """
    with blaming(prefix):
        stored = Stored(tensors, prefix)
        weight = stored.take("weight", (None, None), torch.float8_e4m3fn)
        shape = tuple(ceil_div(extent, 128) for extent in weight.shape) if blocks else ()
        name = "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"
        scale = stored.take(name, shape, *FLOATS, torch.float8_e8m0fnu).float()
        fields: dict[str, Any] = {"weight_kind": "per_block" if blocks else "per_tensor"}
        if static:
            name = "activation_scale" if stored.has("activation_scale") else "input_scale"
            fields["activation_scale"] = stored.take(name, (), *FLOATS)
        return ScaledLinear.from_codes(weight, scale, stored.bias(len(weight)), **fields)
