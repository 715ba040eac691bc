"""The linear layers on NF4 and on GGUF weights."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from quantplan.core.names import GgufFormatLike
from quantplan.core.op import Fields, Like
from quantplan.core.operands import Operand
from quantplan.ops.gemm import GGUF_GEMM, NF4_GEMM, GgufGemmDescriptor, Nf4GemmDescriptor
from quantplan.ops.gguf import of_blocks
from quantplan.ops.nf4 import Levels
from quantplan.planning.weights import weight_operands
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import checkpoints
from quantplan.torch.checkpoints import Layout
from quantplan.torch.functions.gguf import gguf_dequantize, gguf_quantize
from quantplan.torch.functions.nf4 import nf4_dequantize, nf4_quantize
from quantplan.torch.hooks import current_weight
from quantplan.torch.packed import PackedLinear, gemm_sizes, select_rows
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.nf4 import Nf4
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS


class Nf4Linear(PackedLinear):
    """`nn.Linear` on NF4 or FP4 weights. `load_state_dict` also takes the tensors of a bitsandbytes `Linear4bit`."""

    absmax: Tensor
    _op = NF4_GEMM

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
        desc = Nf4GemmDescriptor(**gemm_sizes(in_features, out_features), block_size=block_size, levels=levels)
        super().__init__(*_empty(Nf4(desc.block_size, desc.levels), desc.n, desc.k), bias, experts, device, dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, block_size: int = 64) -> Self:
        """Encodes the weight on its own device. A layer on the meta device gives an empty one there."""
        dense = current_weight(linear)
        layer = cls(
            linear.in_features, linear.out_features, False, block_size=block_size, device="meta", dtype=dense.dtype
        )
        codes, absmax = nf4_quantize(dense, block_size=block_size)
        return layer._holding(linear.bias, weight=codes, absmax=absmax).train(linear.training)

    @classmethod
    def from_bitsandbytes(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The layer whose tensors in a bitsandbytes checkpoint are `<prefix>weight` and the like."""
        tensors = checkpoints.from_bitsandbytes(state, prefix)
        name, rows, columns, block_size = Layout.read("layout", tensors["layout"])
        layer = cls(
            columns, rows, False, block_size=block_size, levels="fp4" if name == "FP4" else "nf4", device="meta"
        )
        return layer._holding(state.get(f"{prefix}bias"), **tensors)

    def _format_fields(self) -> Fields:
        return {"block_size": self.block_size, "levels": self.format.lower()}

    @property
    def _ends_whole(self) -> bool:
        return self.out_features * self.in_features % self.block_size == 0

    def _decoded(self, **fields: Any) -> Any:
        return nf4_dequantize(self.weight, self.absmax, **fields)

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        n, k, size = self.out_features, self.in_features, self.block_size
        fields: Any = {"shape": (len(ids), k), **self._format_fields()}
        if k % size == 0:
            codes, absmax = (select_rows(plane.view(n, -1), ids) for plane in (self.weight, self.absmax))
            return nf4_dequantize(codes, absmax, element=element, **fields)
        # Blocks and bytes run on into the next row, so each weight is looked up on its own.
        index = select_rows(torch.arange(n, device=ids.device), ids)[:, None] * k + torch.arange(k, device=ids.device)
        every = torch.arange(16, dtype=torch.uint8, device=ids.device) * 17
        levels = nf4_dequantize(every, self.absmax.new_ones(1), **fields | {"shape": (32,)})[::2]
        return (levels[self.weight[index // 2] >> 4 * (1 - index % 2) & 15] * self.absmax[index // size]).to(element)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if checkpoints.is_from_bitsandbytes(state, prefix):
            ours = {prefix + name: tensor for name, tensor in checkpoints.from_bitsandbytes(state, prefix).items()}
            state = {name: tensor for name, tensor in state.items() if not name.startswith(f"{prefix}weight.")} | ours
        super()._load_from_state_dict(state, prefix, *others)


class GgufLinear(PackedLinear):
    """`nn.Linear` on GGUF blocks. `weight` has a row of bytes for each output feature."""

    _op = GGUF_GEMM

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: GgufFormatLike,
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = GgufGemmDescriptor(**gemm_sizes(in_features, out_features), format=format)
        super().__init__(*_empty(WEIGHT_FORMATS[desc.format], desc.n, desc.k), bias, experts, device, dtype)

    @classmethod
    def from_blocks(cls, blocks: Any, bias: Tensor | None = None, *, format: GgufFormatLike) -> Self:
        """`blocks` is a matrix of u8: the `data` of a `gguf.GGUFReader`'s tensor, or a tensor, which is shared."""
        weight = blocks if isinstance(blocks, Tensor) else torch.from_numpy(np.array(blocks))
        if weight.dim() != 2:
            raise InvalidProblemError(
                f"blocks: expected a row for each output feature, got shape {tuple(weight.shape)}"
            )
        rows, columns = of_blocks({"format": format}, Like(tuple(weight.shape), weight.dtype))["shape"]
        return cls(columns, rows, False, format=format, device="meta")._holding(bias, weight=weight)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, format: GgufFormatLike = "Q8_0", importance: Tensor | None = None
    ) -> Self:
        """Encodes the weight on its own device. A layer on the meta device gives an empty one there.

        `importance` weighs the squared error of each input feature's weights.
        """
        dense = current_weight(linear)
        layer = cls(linear.in_features, linear.out_features, False, format=format, device="meta", dtype=dense.dtype)
        weight = layer.weight if dense.is_meta else gguf_quantize(dense, importance, format=format)
        return layer._holding(linear.bias, weight=weight).train(linear.training)

    def _format_fields(self) -> Fields:
        return {"format": self.format}

    def _decoded(self, **fields: Any) -> Any:
        return gguf_dequantize(self.weight, **fields)

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        return gguf_dequantize(select_rows(self.weight, ids), element=element, format=self.format)


def _empty(format: WeightFormat, n: int, k: int) -> tuple[Layout, dict[str, Operand]]:
    return Layout(format.name, n, k, format.block_size), weight_operands(format, (n, k), "input")
