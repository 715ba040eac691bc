"""A matrix of a GGUF file."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import GgufLinear


def read_gguf(tensor: Any, bias: Tensor | None = None, *, rotary_heads: int | None = None) -> GgufLinear:
    """From a tensor of a `gguf.GGUFReader`, which is copied.

    `rotary_heads` is for the `attn_q` and `attn_k` of a Llama: with their number of heads, the rows and the bias go
    from llama.cpp's order back to that of transformers.
    """
    with blaming(tensor.name):
        blocks = tensor.data if isinstance(tensor.data, Tensor) else torch.from_numpy(np.array(tensor.data))
        if rotary_heads is not None:
            blocks, bias = unpermute(blocks, rotary_heads), None if bias is None else unpermute(bias, rotary_heads)
        return GgufLinear.from_blocks(blocks, bias, format=tensor.tensor_type.name)


def unpermute(rows: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head together, and transformers rows that are half a head apart."""
    if heads < 1 or len(rows) % (2 * heads):
        raise InvalidProblemError(f"expected an even number of rows for each of {heads} heads, got {len(rows)} in all")
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
