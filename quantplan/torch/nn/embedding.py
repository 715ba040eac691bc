"""An embedding whose table is packed."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.linear import PackedLinear, linear_with


class PackedEmbedding(nn.Module):
    """`nn.Embedding` on the weight of any packed linear layer, which it holds as `layer`. So a tied head is that layer.

    It decodes only the rows that are asked for, to the layer's float type. The table is frozen.
    """

    def __init__(self, layer: PackedLinear, padding_idx: int | None = None) -> None:
        if not isinstance(layer, PackedLinear):
            raise InvalidProblemError(f"layer: expected a packed linear layer, got {type(layer).__name__}")
        if layer.experts:
            raise InvalidProblemError("layer: expected one matrix, got a stack of experts")
        super().__init__()
        self.layer, self.padding_idx = layer, padding_idx
        self.num_embeddings, self.embedding_dim = layer.out_features, layer.in_features

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, make: Callable[[nn.Linear], PackedLinear]) -> Self:
        """`make`, such as `Nf4Linear.from_linear`, packs a linear layer that has the table as its weight."""
        if embedding.max_norm is not None:
            raise UnsupportedError("max_norm: expected None, as a packed table cannot be renormalised in place")
        return cls(make(linear_with(embedding.weight)), embedding.padding_idx).train(embedding.training)

    @property
    def weight(self) -> Tensor:
        """The table's values, which are decoded for each computation and cannot be written to."""
        return self.layer.weight

    def forward(self, input: Tensor) -> Any:
        if input.dtype not in (torch.int32, torch.int64):
            raise InvalidProblemError(f"input: expected ids of torch.int32 or torch.int64, got {input.dtype}")
        table = self.layer.packed
        return table.format.decode_rows(table, input.reshape(-1), table.dtype).reshape(*input.shape, self.embedding_dim)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The whole table's values."""
        return self.layer.dequantize(dtype)

    def to_embedding(self, dtype: torch.dtype | None = None) -> nn.Embedding:
        """A dense embedding of those values, which trains."""
        embedding = nn.Embedding(self.num_embeddings, self.embedding_dim, self.padding_idx, device="meta")
        embedding.weight = self.layer.to_linear(dtype).weight
        return embedding.train(self.training)
