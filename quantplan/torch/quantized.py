"""The linear layers on what `quantize` and `mx_quantize` give. Their inputs stay floats."""

from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from quantplan.core.op import Fields, Like, Op
from quantplan.functional.affine import ScaleFields
from quantplan.functional.gemm import AffineWeightFields
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import Gemm
from quantplan.ops.microscaling import MxFormat, ScaleRounding
from quantplan.ops.quantized_gemm import AFFINE_GEMM, MX_GEMM, AffineGemmDescriptor, MxGemmDescriptor
from quantplan.planning.granularity import of_scaled_floats
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.autograd import scatter_add
from quantplan.torch.checkpoints import Layout
from quantplan.torch.functions.affine import dequantize, dynamic_quantize
from quantplan.torch.functions.microscaling import mx_dequantize, mx_quantize
from quantplan.torch.hooks import current_weight
from quantplan.torch.packed import PackedLinear, gemm_sizes, select_rows
from quantplan_kernels.formats.weights.microscaling import Microscaled

_OPTIONAL = "zero_point", "column_order"
_NVFP4_REACH = 6 * 448  # the largest code under the largest scale


class AffineLinear(PackedLinear):
    """`nn.Linear` on integer or FP8 weights. The fields are `AffineGemm`'s; `kind` is `per_channel` if none tells it.

    `zero_point` and `column_order` say whether it has those.
    """

    scale: Tensor
    zero_point: Tensor | None
    column_order: Tensor | None
    _op = AFFINE_GEMM
    _own: dict[str, Any]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        zero_point: bool = False,
        column_order: bool = False,
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **fields: Unpack[AffineWeightFields],
    ) -> None:
        desc = AffineGemmDescriptor(**gemm_sizes(in_features, out_features), **_with_kind(fields))
        operands = AFFINE_GEMM.operands(desc)
        if zero_point and "zero_point" not in operands:
            raise InvalidProblemError(f"zero_point: expected none, as {desc.quantized} has no zero points")
        present = {"weight": True, "scale": True, "zero_point": zero_point, "column_order": column_order}
        rows, columns = desc.block_shape or (1, desc.group_size or desc.k)
        parts = desc.quantized, desc.kind, *[f"{rows} rows"] * (rows > 1), *(one for one in _OPTIONAL if present[one])
        planes = {name: operands[name] if has else None for name, has in present.items()}
        super().__init__(Layout(" ".join(parts), desc.n, desc.k, columns), planes, bias, experts, device, dtype)
        own = {name: getattr(desc, name) for name in AffineWeightFields.__annotations__}
        self._own = {name: str(one) if isinstance(one, str) else one for name, one in own.items() if one is not None}

    @classmethod
    def from_linear(cls, linear: nn.Linear, **fields: Unpack[ScaleFields]) -> Self:
        """Encodes the weight with `dynamic_quantize`, on its own device. Unsigned codes are asymmetric unless told.

        A layer on the meta device gives an empty one there.
        """
        dense, given = current_weight(linear), weight_fields(fields)
        codes, scale, zero_point = dynamic_quantize(dense.float() if dense.itemsize > 4 else dense, **given)
        if _is_unsigned(given) and zero_point is not None:
            zero_point = zero_point.to(torch.uint8)
        own = {name: value for name, value in given.items() if name in AffineWeightFields.__annotations__}
        layer = cls.from_codes(codes, scale, zero_point, linear.bias, dtype=dense.dtype, **own)
        return layer.train(linear.training)

    @classmethod
    def from_codes(
        cls,
        weight: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        column_order: Tensor | None = None,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
        **fields: Unpack[AffineWeightFields],
    ) -> Self:
        """Shares the tensors that `affine_gemm` would take, and infers what it would."""
        planes = {"weight": weight, "scale": scale, "zero_point": zero_point, "column_order": column_order}
        own = _inferred(AFFINE_GEMM, planes, fields, in_features)
        own |= {name: planes[name] is not None for name in _OPTIONAL}
        return cls(bias=False, device="meta", dtype=dtype, **own)._holding(bias, **planes)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {name: getattr(self, name) is not None for name in _OPTIONAL}

    def _format_fields(self) -> Fields:
        return self._own

    @property
    def _ends_whole(self) -> bool:
        return not self.out_features % self._own.get("block_shape", (1,))[0]

    def _decoded(self, **fields: Any) -> Any:
        return self._values(self.weight, self.scale, self.zero_point, fields["element"], self._own)

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        own, scales = dict(self._own), (self.scale, self.zero_point)
        rows, own["group_size"] = own.pop("block_shape", (1, self.block_size))
        if own.pop("kind") == "per_tensor":
            rows = self.out_features
        own |= {"kind": "per_group", "axis": -1}
        codes, down = select_rows(self.weight, ids), -(-self.out_features // rows)
        scale, zero_point = (None if one is None else select_rows(one.view(down, -1), ids // rows) for one in scales)
        return self._values(codes, scale, zero_point, element, own)

    def _values(self, codes: Tensor, scale: Any, zero_point: Any, element: torch.dtype, own: Fields) -> Any:
        """In the activation's order of columns."""
        fields = {name: value for name, value in own.items() if not name.endswith("_element")}
        values = dequantize(codes, scale, zero_point, element=element, **fields)
        return values if self.column_order is None else scatter_add(values, self.column_order)


class MxLinear(PackedLinear):
    """`nn.Linear` on MXFP8, MXFP4 or NVFP4 weights. Only NVFP4 has a `global_scale`."""

    scale: Tensor
    global_scale: Tensor | None
    _op = MX_GEMM

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: MxFormat,
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = MxGemmDescriptor(**gemm_sizes(in_features, out_features), format=format)
        operands = MX_GEMM.operands(desc)
        planes = {name: operands.get(name) for name in ("weight", "scale", "global_scale")}
        layout = Layout(desc.format, desc.n, desc.k, Microscaled(desc.format).block_size)
        super().__init__(layout, planes, bias, experts, device, dtype)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        format: MxFormat,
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
        format: MxFormat,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Shares the tensors that `mx_gemm` would take."""
        planes: dict[str, Any] = {"weight": weight, "scale": scale}
        layer = cls(
            bias=False, device="meta", dtype=dtype, **_inferred(MX_GEMM, planes, {"format": format}, in_features)
        )
        if scale.dtype == torch.float8_e8m0fnu:
            planes["scale"] = scale.view(torch.uint8)
        if layer.global_scale is not None:
            planes["global_scale"] = torch.as_tensor(1.0 if global_scale is None else global_scale, dtype=torch.float32)
        elif global_scale is not None:
            raise InvalidProblemError(f"global_scale: expected None, as {layer.format} has none")
        return layer._holding(bias, **planes)

    def _format_fields(self) -> Fields:
        return {"format": self.format}

    def _decoded(self, **fields: Any) -> Any:
        return mx_dequantize(self.weight, self.scale, self.global_scale, **fields)

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        codes, scale = (select_rows(plane, ids) for plane in (self.weight, self.scale))
        return mx_dequantize(codes, scale, self.global_scale, element=element, format=self.format)


def nvfp4_global_scale(weight: Tensor) -> Tensor:
    amax = torch.linalg.vector_norm(weight.detach(), torch.inf) if weight.numel() else weight.new_zeros(())
    return torch.where(amax > 0, (amax.float() / _NVFP4_REACH).clamp(min=2.0**-120), 1)


def weight_fields(fields: Fields) -> dict[str, Any]:
    """With a scale for each row, and a zero point for unsigned codes, unless they say otherwise."""
    return {"mode": "asymmetric" if _is_unsigned(fields) else "symmetric", **_with_kind(fields)}


def _is_unsigned(fields: Fields) -> bool:
    return ElementKind(fields.get("quantized", "s8")) in (ElementKind.U4, ElementKind.U8)


def _with_kind(fields: Fields) -> dict[str, Any]:
    kind = of_scaled_floats(fields, Like((), None))["kind"]
    if kind == "per_tensor" and "kind" not in fields:
        kind = "per_channel"
    return {"axis": 0, **fields, "kind": kind} if kind == "per_channel" else {**fields, "kind": kind}


def _inferred(op: Op, planes: Fields, fields: Fields, in_features: int | None) -> dict[str, Any]:
    """A layer's keywords, from its planes."""
    assert op.function
    likes = (Like.of(planes.get(name)) for name in op.function.inputs[1:])
    own = dict(op.function.infer({**fields, "transposed": True}, Like((1, len(planes["weight"])), None), *likes))
    sizes = {"in_features": own["k"] if in_features is None else in_features, "out_features": own["n"]}
    return sizes | {name: value for name, value in own.items() if name not in Gemm.model_fields}
