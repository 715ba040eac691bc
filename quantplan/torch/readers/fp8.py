"""`quant_method: fp8`, as DeepSeek's and Qwen's own checkpoints have it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.planning.granularity import ceil_div
from quantplan.torch import ScaledLinear
from quantplan.torch.readers.stored import FLOATS, Stored, blaming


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
