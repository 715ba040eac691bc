"""MXFP8, MXFP4 and NVFP4, as `mx_quantize` gives them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

import torch
from torch import Tensor, nn

from quantplan.ops.microscaling import MxFormat as MxName
from quantplan.ops.microscaling import ScaleRounding
from quantplan.ops.quantized_gemm import MX_GEMM, MxGemmDescriptor
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.formats.affine import inferred
from quantplan.torch.functions.microscaling import mx_dequantize, mx_quantize
from quantplan.torch.nn.hooks import current_weight
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.format import Cell, Format
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import PackedWeight

_NVFP4_REACH = 6 * 448  # the largest code under the largest scale
_CELLS = {
    "mxfp8": {"weight": Cell(1, 1), "scale": Cell(1, 32)},
    "mxfp4": {"weight": Cell(1, 2), "scale": Cell(1, 32)},
    "nvfp4": {"weight": Cell(1, 2), "scale": Cell(1, 16), "global_scale": Cell(None, None)},
}


@dataclass(frozen=True)
class MxFormat(Format):
    format: MxName
    op = MX_GEMM

    def cells(self, k: int) -> dict[str, Cell]:
        return _CELLS[self.format]

    def layout(self, n: int, k: int) -> Layout:
        return Layout(self.format, n, k, _CELLS[self.format]["scale"].columns or k)

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        return mx_dequantize(*weight.planes.values(), element=dtype, shape=weight.shape, format=self.format)


class MxLinear(PackedLinear, format=MxFormat):
    """`nn.Linear` on MXFP8, MXFP4 or NVFP4 weights. Only NVFP4 has a `global_scale`."""

    scale: Tensor
    global_scale: Tensor | None
    _presets: ClassVar = {name: {"format": name} for name in get_args(MxName)}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: MxName,
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = MxGemmDescriptor(element="f32", m=1, n=out_features, k=in_features, format=format)
        super().__init__(MxFormat(desc.format), desc.k, desc.n, bias, experts, device, dtype)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        format: MxName,
        scale_rounding: ScaleRounding | None = None,
        global_scale: Tensor | float | None = None,
    ) -> Self:
        """Encodes the weight on its own device. A layer on the meta device gives an empty one there.

        Unless NVFP4 is given a `global_scale`, its largest weight gets the largest code under the largest scale.
        """
        dense = current_weight(linear)
        if global_scale is None and str(format).lower() == "nvfp4":
            global_scale = nvfp4_global_scale(dense)
        codes, scale = mx_quantize(dense, global_scale, format=format, scale_rounding=scale_rounding)
        layer = cls.from_codes(codes, scale, global_scale, linear.bias, format=format, dtype=dense.dtype)
        return layer.train(linear.training)

    @classmethod
    def from_codes(
        cls,
        weight: Tensor,
        scale: Tensor,
        global_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        *,
        format: MxName,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Shares the tensors that `mx_gemm` would take."""
        planes: dict[str, Any] = {"weight": weight, "scale": scale}
        layer = cls(
            bias=False, device="meta", dtype=dtype, **inferred(MX_GEMM, planes, {"format": format}, in_features)
        )
        if scale.dtype == torch.float8_e8m0fnu:
            planes["scale"] = scale.view(torch.uint8)
        if layer.global_scale is not None:
            planes["global_scale"] = torch.as_tensor(1.0 if global_scale is None else global_scale, dtype=torch.float32)
        elif global_scale is not None:
            raise InvalidProblemError(f"global_scale: expected None, as {layer.format} has none")
        return layer._holding(bias, **planes)


def nvfp4_global_scale(weight: Tensor) -> Tensor:
    amax = torch.linalg.vector_norm(weight.detach(), torch.inf) if weight.numel() else weight.new_zeros(())
    reach = amax.new_full((), _NVFP4_REACH, dtype=torch.float32)  # for a number, a GPU multiplies by its reciprocal
    return torch.where(amax > 0, (amax.float() / reach).clamp(min=2.0**-120), 1)
