"""bitsandbytes' NF4, FP4 and int8."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantplan.torch import AffineLinear, Nf4Linear
from quantplan.torch.readers.stored import FLOATS, Stored, blaming


def read_bitsandbytes(tensors: Mapping[str, Tensor], prefix: str = "") -> Nf4Linear | AffineLinear:
    """From the tensors of a `Linear4bit`, or of a `Linear8bitLt`, whose activations are then not quantized."""
    with blaming(prefix):
        stored = Stored(tensors, prefix)
        if not (stored.has("SCB") or stored.has("weight_format")):
            return Nf4Linear.from_bitsandbytes(tensors, prefix)
        weight = stored.take("weight", (None, None), torch.int8)
        scale = stored.take("SCB", (len(weight),), *FLOATS).double() / 127
        return AffineLinear.from_codes(weight, scale.float(), None, stored.bias(len(weight)), quantized="s8", axis=0)
