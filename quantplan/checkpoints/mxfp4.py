"""`quant_method: mxfp4`, in which gpt-oss has its experts."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantplan.checkpoints.scheme import Scheme
from quantplan.checkpoints.stored import Stored, blaming
from quantplan.torch import MxLinear


class Mxfp4(Scheme):
    method = "mxfp4"

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> MxLinear:
        with blaming(prefix):
            stored = Stored(tensors, prefix)
            blocks = stored.take("blocks", (None, None, 16), torch.uint8)
            scales = stored.take("scales", blocks.shape[:2], torch.uint8)
            return MxLinear.from_codes(blocks.flatten(1), scales, None, stored.bias(len(blocks)), format="mxfp4")
