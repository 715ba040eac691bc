"""GGUF's formats, and any other whose blocks hold their scales beside their codes."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from quantplan.core.names import GgufBlockFormat, GgufFormatLike
from quantplan.core.op import Fields, Like
from quantplan.ops.gemm import GGUF_GEMM, GgufGemmDescriptor
from quantplan.ops.gguf import check_whole_blocks, of_blocks
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.functions.gguf import gguf_dequantize, gguf_quantize
from quantplan.torch.nn.hooks import current_weight
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.format import Cell, Format
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import PackedWeight
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS

_BLOCKS = {str(name): WEIGHT_FORMATS[name].planes[0] for name in GgufBlockFormat}


@dataclass(frozen=True)
class GgufFormat(Format):
    format: Any
    op = GGUF_GEMM

    def cells(self, k: int) -> dict[str, Cell]:
        return {"weight": Cell(1, _BLOCKS[self.format].weights, _BLOCKS[self.format].items)}

    def layout(self, n: int, k: int) -> Layout:
        return Layout(self.format, n, k, _BLOCKS[self.format].weights)

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        return gguf_dequantize(weight.planes["weight"], element=dtype, shape=weight.shape, format=self.format)


class GgufLinear(PackedLinear, format=GgufFormat):
    """`nn.Linear` on GGUF blocks. It stores a row of bytes for each output feature."""

    _presets: ClassVar = {name.lower(): {"format": name} for name in _BLOCKS if name not in ("MXFP4", "NVFP4")}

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
        desc = GgufGemmDescriptor(element="f32", m=1, n=out_features, k=in_features, format=format)
        super().__init__(GgufFormat(str(desc.format)), desc.k, desc.n, bias, experts, device, dtype)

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
        layer = cls(dense.shape[1], dense.shape[0], False, format=format, device="meta", dtype=dense.dtype)
        planes = layer._planes() if dense.is_meta else {"weight": gguf_quantize(dense, importance, format=format)}
        return layer._holding(linear.bias, **planes).train(linear.training)

    @classmethod
    def _from_preset(cls, linear: nn.Linear, preset: Fields, fields: Fields) -> Any:
        try:
            check_whole_blocks(GgufBlockFormat(preset["format"]), linear.in_features)
        except ValueError as error:
            raise InvalidProblemError(f"{error}: skip the layer, or take a format with smaller blocks") from None
        return super()._from_preset(linear, preset, fields)
