"""A packed embedding that multiplies its rows by a constant, as Gemma's and BART's do."""

from typing import Any

import torch
from torch import Tensor, nn

from quantplan.torch import PackedEmbedding, PackedLinear


class ScaledEmbedding(PackedEmbedding):
    """`weight` and a tied head have the table as it is stored. PEFT scales an adapter by `embed_scale` too."""

    def __init__(self, layer: PackedLinear, dense: Any) -> None:
        super().__init__(layer, dense.padding_idx)
        self._dense_class, self._rounds_scale = type(dense), isinstance(dense.embed_scale, Tensor)
        self._scale = float(dense.scalar_embed_scale if self._rounds_scale else dense.embed_scale)
        self.embed_scale = torch.tensor(self._scale, device="cpu") if self._rounds_scale else self._scale

    @staticmethod
    def stands_for(module: nn.Module) -> bool:
        is_named = isinstance(module, nn.Embedding) and type(module).__name__.endswith("ScaledWordEmbedding")
        return is_named and [name for name, _ in module.named_parameters()] == ["weight"]

    def forward(self, input: Tensor) -> Any:
        rows = super().forward(input)
        if self._rounds_scale:  # to the rows' type, as Gemma was trained
            return rows * torch.full((), self._scale, dtype=rows.dtype, device=rows.device)
        return rows * self._scale

    def to_embedding(self, dtype: torch.dtype | None = None) -> nn.Embedding:
        with torch.device("meta"):
            dense: Any = self._dense_class(self.num_embeddings, self.embedding_dim, self.padding_idx, self._scale)
        dense.weight = super().to_embedding(dtype).weight
        if self._rounds_scale:
            dense.embed_scale = torch.tensor(self._scale, device=dense.weight.device)
        embedding: nn.Embedding = dense.train(self.training)
        return embedding
