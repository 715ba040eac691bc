"""Integer or FP8 codes under scales and zero points, as `quantize` gives them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, Unpack

import torch
from torch import Tensor, nn

from quantplan.core.op import Fields, Like, Op
from quantplan.functional.affine import ScaleFields
from quantplan.functional.gemm import AffineWeightFields
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import Gemm
from quantplan.ops.quantized_gemm import AFFINE_GEMM, AffineGemmDescriptor
from quantplan.planning.granularity import of_scaled_floats
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.dispatch.autograd import scatter_add
from quantplan.torch.functions.affine import dequantize, dynamic_quantize
from quantplan.torch.nn.hooks import current_weight
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.format import Cell, Format
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import PackedWeight

GRANULARITY = "kind", "axis", "group_size", "block_shape"
_OPTIONAL = "zero_point", "column_order"


@dataclass(frozen=True, kw_only=True)
class AffineFormat(Format):
    kind: str
    axis: int | None = None
    group_size: int | None = None
    block_shape: tuple[int, int] | None = None
    quantized: str
    scale_element: str = "f32"
    zero_point_element: str = "i32"
    zero_point: bool = False
    column_order: bool = False
    op = AFFINE_GEMM

    def cells(self, k: int) -> dict[str, Cell]:
        block = Cell(*self.block_shape or (None if self.kind == "per_tensor" else 1, self.group_size))
        cells = {"weight": Cell(1, 2 if self.quantized.endswith("4") else 1), "scale": block}
        optional = {"zero_point": block, "column_order": Cell(None, k, k)}
        return cells | {name: cell for name, cell in optional.items() if getattr(self, name)}

    def layout(self, n: int, k: int) -> Layout:
        rows, columns = self.block_shape or (1, self.group_size or k)
        optional = (name for name in _OPTIONAL if getattr(self, name))
        return Layout(" ".join([self.quantized, self.kind, *[f"{rows} rows"] * (rows > 1), *optional]), n, k, columns)

    def gemm_fields(self) -> Fields:
        return {name: value for name, value in self.settings().items() if name not in _OPTIONAL}

    def by_row(self) -> Self:
        if self.block_shape:
            return replace(self, kind="per_group", axis=-1, group_size=self.block_shape[1], block_shape=None)
        return replace(self, kind="per_channel", axis=0) if self.kind == "per_tensor" else self

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        """The columns come out in the activation's order."""
        planes, fields = weight.planes, {name: getattr(self, name) for name in (*GRANULARITY, "quantized")}
        values = dequantize(planes["weight"], planes["scale"], planes.get("zero_point"), element=dtype, **fields)
        return scatter_add(values, planes["column_order"]) if self.column_order else values


class AffineLinear(PackedLinear, format=AffineFormat):
    """`nn.Linear` on integer or FP8 weights. The fields are `AffineGemm`'s; `kind` is `per_channel` if none tells it.

    `zero_point` and `column_order` say whether it has those.
    """

    scale: Tensor
    zero_point: Tensor | None
    column_order: Tensor | None
    _presets: ClassVar = {"w4a16": {"quantized": "u4", "group_size": 128}, "w8a16": {"quantized": "s8", "axis": 0}}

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
        desc = AffineGemmDescriptor(element="f32", m=1, n=out_features, k=in_features, **_with_kind(fields))
        if zero_point and "zero_point" not in AFFINE_GEMM.operands(desc):
            raise InvalidProblemError(f"zero_point: expected none, as {desc.quantized} has no zero points")
        own = {name: getattr(desc, name) for name in AffineWeightFields.__annotations__}
        own = {name: str(value) if isinstance(value, str) else value for name, value in own.items()}
        format = AffineFormat(**own, zero_point=bool(zero_point), column_order=bool(column_order))
        super().__init__(format, desc.k, desc.n, bias, experts, device, dtype)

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
        own = inferred(AFFINE_GEMM, planes, fields, in_features)
        own |= {name: planes[name] is not None for name in _OPTIONAL}
        return cls(bias=False, device="meta", dtype=dtype, **own)._holding(bias, **planes)

    @classmethod
    def _from_preset(cls, linear: nn.Linear, preset: Fields, fields: Fields) -> Any:
        """Scales have the weight's own type, and a `mode` decides whether codes are signed."""
        own = {"quantized": preset["quantized"]} if fields.keys() & {*GRANULARITY} else {**preset}
        if mode := fields.get("mode"):
            own["quantized"] = ("s" if mode == "symmetric" else "u") + own["quantized"][1:]
        return super()._from_preset(linear, own | {"scale_element": linear.weight.dtype}, fields)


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


def inferred(op: Op, planes: Fields, fields: Fields, in_features: int | None) -> dict[str, Any]:
    """A layer's keywords, from its planes."""
    assert op.function
    likes = (Like.of(planes.get(name)) for name in op.function.inputs[1:])
    own = dict(op.function.infer({**fields, "transposed": True}, Like((1, len(planes["weight"])), None), *likes))
    sizes = {"in_features": own["k"] if in_features is None else in_features, "out_features": own["n"]}
    return sizes | {name: value for name, value in own.items() if name not in Gemm.model_fields}
