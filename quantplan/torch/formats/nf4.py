"""NF4 and FP4, as bitsandbytes stores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from quantplan.ops.gemm import NF4_GEMM, Nf4GemmDescriptor
from quantplan.ops.nf4 import Levels
from quantplan.torch.functions.nf4 import nf4_dequantize, nf4_quantize
from quantplan.torch.nn.hooks import current_weight
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.format import Cell, Format
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import PackedWeight


@dataclass(frozen=True)
class Nf4Format(Format):
    block_size: int
    levels: Levels
    op = NF4_GEMM

    def cells(self, k: int) -> dict[str, Cell]:
        """Where blocks run on into the next row, a cell is the fewest rows that hold whole blocks."""
        size = self.block_size
        if k % size == 0:
            return {"weight": Cell(1, 2), "absmax": Cell(1, size)}
        rows = size // gcd(k, size)
        return {"weight": Cell(rows, k, rows * k // 2), "absmax": Cell(rows, k, rows * k // size)}

    def layout(self, n: int, k: int) -> Layout:
        return Layout(self.levels.upper(), n, k, self.block_size)

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        codes, absmax = weight.planes.values()
        return nf4_dequantize(codes, absmax, element=dtype, shape=weight.shape, **self.settings())

    def decode_rows(self, weight: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Any:
        (n, k), (codes, absmax) = weight.shape, weight.planes.values()
        if k % self.block_size == 0:
            return super().decode_rows(weight, ids, dtype)
        # Blocks and bytes run on into the next row, so each weight is looked up on its own.
        rows, columns = (torch.arange(extent, device=ids.device) for extent in (n, k))
        index = rows.index_select(0, ids)[:, None] * k + columns
        every = torch.arange(16, dtype=torch.uint8, device=ids.device) * 17
        levels = nf4_dequantize(every, absmax.new_ones(1), shape=(32,), **self.settings())[::2]
        return (levels[codes[index // 2] >> 4 * (1 - index % 2) & 15] * absmax[index // self.block_size]).to(dtype)


class Nf4Linear(PackedLinear, format=Nf4Format):
    """`nn.Linear` on NF4 or FP4 weights. `load_state_dict` also takes the tensors of a bitsandbytes `Linear4bit`."""

    absmax: Tensor
    _presets: ClassVar = {"nf4": {}}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block_size: int = 64,
        levels: Levels = "nf4",
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = Nf4GemmDescriptor(
            element="f32", m=1, n=out_features, k=in_features, block_size=block_size, levels=levels
        )
        super().__init__(Nf4Format(desc.block_size, desc.levels), desc.k, desc.n, bias, experts, device, dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, block_size: int = 64) -> Self:
        """Encodes the weight on its own device. A layer on the meta device gives an empty one there."""
        dense = current_weight(linear)
        layer = cls(dense.shape[1], dense.shape[0], False, block_size=block_size, device="meta", dtype=dense.dtype)
        codes, absmax = nf4_quantize(dense, block_size=block_size)
        return layer._holding(linear.bias, weight=codes, absmax=absmax).train(linear.training)

    @classmethod
    def from_bitsandbytes(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The layer whose tensors in a bitsandbytes checkpoint are `<prefix>weight` and the like."""
        from quantplan.checkpoints.bitsandbytes import read_4bit  # which is built on the layers

        return cls.from_packed(read_4bit(state, prefix), state.get(f"{prefix}bias"))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if any(f"{prefix}weight.quant_state.bitsandbytes__{levels}" in state for levels in ("nf4", "fp4")):
            ours = dict(self.from_bitsandbytes(state, prefix).named_buffers(prefix.removesuffix(".")))
            state = {name: tensor for name, tensor in state.items() if not name.startswith(f"{prefix}weight.")} | ours
        super()._load_from_state_dict(state, prefix, *others)
