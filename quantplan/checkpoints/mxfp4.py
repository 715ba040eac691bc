"""`quant_method: mxfp4`, in which gpt-oss has its experts."""

import torch

from quantplan.checkpoints.scheme import Scheme
from quantplan.checkpoints.stored import Stored
from quantplan.torch import MxLinear


class Mxfp4(Scheme):
    method = "mxfp4"

    def layer(self, stored: Stored, name: str) -> MxLinear:
        blocks = stored.take("blocks", (None, None, 16), torch.uint8)
        scales = stored.take("scales", blocks.shape[:2], torch.uint8)
        return MxLinear.from_codes(blocks.flatten(1), scales, None, stored.bias(len(blocks)), format="mxfp4")
