"""`quant_method: fp8`, as DeepSeek's and Qwen's own checkpoints have it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.scheme import Scheme, expect
from quantplan.checkpoints.stored import FLOATS, Stored, reading
from quantplan.planning.granularity import ceil_div
from quantplan.torch import ScaledLinear


class Fp8(Scheme):
    method = "fp8"
    harmless = "act_per_tensor weight_per_tensor"  # the shapes of the scales tell
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    fmt: str = "e4m3"
    scale_fmt: str | None = None
    expert_dtype: str | None = None
    store_dtype: str | None = None  # its other name

    def model_post_init(self, context: Any) -> None:
        expect("activation_scheme", self.activation_scheme, "dynamic", "static")
        expect("weight_block_size", self.weight_block_size, (128, 128), None)
        expect("fmt", self.fmt, "e4m3")
        expect("scale_fmt", self.scale_fmt or "float", "float", "ue8m0")
        for key in "expert_dtype", "store_dtype":
            expect(key, getattr(self, key) or "fp8", "fp8")

    def layer(self, stored: Stored, name: str) -> ScaledLinear:
        weight, blocks = stored.take("weight", (None, None), torch.float8_e4m3fn), self.weight_block_size
        shape = tuple(ceil_div(extent, 128) for extent in weight.shape) if blocks else ()
        key = "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"
        scale = stored.take(key, shape, *FLOATS, torch.float8_e8m0fnu).float()
        fields: dict[str, Any] = {"weight_kind": "per_block" if blocks else "per_tensor"}
        if self.activation_scheme == "static":
            key = "activation_scale" if stored.has("activation_scale") else "input_scale"
            fields["activation_scale"] = stored.take(key, (), *FLOATS)
        return ScaledLinear.from_codes(weight, scale, stored.bias(len(weight)), **fields)


def read_fp8(
    tensors: Mapping[str, Tensor], prefix: str = "", *, blocks: bool = True, static: bool = False
) -> ScaledLinear:
    """From `weight` and `weight_scale_inv` or `weight_scale`: one for each block of 128 × 128, or else one in all.

    With `static`, the input's scale is `input_scale` or `activation_scale`.
    """
    scheme = Fp8(activation_scheme="static" if static else "dynamic", weight_block_size=(128, 128) if blocks else None)
    with reading(tensors, prefix) as stored:
        return scheme.layer(stored, prefix)
