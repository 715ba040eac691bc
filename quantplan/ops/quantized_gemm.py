"""GEMMs on what `Quantize` and `MxQuantize` write. They are two more weight formats for the kernels of `ops/gemm`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from quantplan.core.accepts import Accepts, default
from quantplan.core.op import Fields, Like, every
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase, Element, FloatElement, Integer, PositiveExtent
from quantplan.core.vocabulary import QuantizeKind, QuantizeKindLike
from quantplan.interop.elements import FP8, TRAITS, ElementKind, dtype_name
from quantplan.ops.affine import DEQUANTIZE, DequantizeDescriptor
from quantplan.ops.gemm.definition import Packing, define_gemm
from quantplan.ops.gemm.descriptor import Gemm, GemmArgs
from quantplan.ops.microscaling import MX_DEQUANTIZE, MxDequantizeDescriptor, MxFormat
from quantplan.planning.granularity import of_scaled_floats
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights import affine
from quantplan_kernels.formats.weights.microscaling import Microscaled
from quantplan_kernels.formats.weights.row_scaled import LARGEST_EXTENT, RUNS

_GRANULARITY = "kind", "axis", "group_size", "block_shape"
_ORDER = OperandRules("count")
_ELEMENT_OF_DTYPE = {traits.dtype.name: element for element, traits in TRAITS.items()}


class _RowScaledGemm(Gemm):
    @model_validator(mode="after")
    def _check_extents(self) -> Self:
        if max(self.n, self.k) > LARGEST_EXTENT:
            raise ValueError(f"n {self.n} or k {self.k} is past the limit of 2^30")
        return self


class AffineGemmDescriptor(_RowScaledGemm, Descriptor["AffineGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for a weight that `Quantize` wrote."""

    kind: Accepts[QuantizeKindLike, QuantizeKind]
    """Which weights share a scale."""
    axis: Integer | None = None
    """Channels are rows, and groups run along `k`. So it can only be what it is unless given: 0, or -1 for groups."""
    group_size: PositiveExtent | None = None
    """For `per_group`: the neighbours in a row that share a scale. The last group may be short."""
    block_shape: Accepts[Sequence[int] | None, tuple[PositiveExtent, PositiveExtent] | None] = default(None)
    """For `per_block`: the rows and columns that share a scale."""
    quantized: Element = default(ElementKind.S8)
    """The type of the codes: s8, u8, s4, u4, fp8e4m3 or fp8e5m2."""
    scale_element: FloatElement = default(ElementKind.F32)
    """f16, bf16 or f32, whatever `element` is."""
    zero_point_element: Annotated[Literal["i32", "u8"], BeforeValidator(lambda name: ElementKind(name).value)] = "i32"
    """The type of the zero points. FP8 has none."""

    @model_validator(mode="after")
    def _check_weight(self) -> Self:
        if self.scale_element not in affine.SCALES:
            raise ValueError(f"scale_element must be one of {', '.join(affine.SCALES)}, not {self.scale_element}")
        if self.quantized in FP8 and self.zero_point_element != "i32":
            raise ValueError(f"{self.quantized} has no zero points, and so does not use zero_point_element")
        axis = {QuantizeKind.PER_CHANNEL: 0, QuantizeKind.PER_GROUP: -1}.get(self.kind)
        if axis is not None and (self._default("axis", axis) or 0) % 2 != axis % 2:
            raise ValueError(
                f"channels are rows and groups run along k: {self.kind} needs axis {axis}, not {self.axis}"
            )
        DequantizeDescriptor(**decoding_fields(self))
        return self


class MxGemmDescriptor(_RowScaledGemm, Descriptor["MxGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for a weight that `MxQuantize` wrote."""

    format: Annotated[MxFormat, AnyCase]
    """`mxfp8`, `mxfp4` or `nvfp4`. Groups run along `k`, and the last may be short."""

    @model_validator(mode="after")
    def _check_weight(self) -> Self:
        MxDequantizeDescriptor(**decoding_fields(self))
        return self


@dataclass(kw_only=True, slots=True)
class AffineGemmArgs(GemmArgs):
    """`weight`, `scale` and `zero_point` are as `Dequantize` takes them for shape `(n, k)`."""

    scale: Any
    """One for each block of weights. It may be negative."""
    zero_point: Any = None
    """As many as scales; 0 if there are none."""
    column_order: Any = None
    """`k` of i32: the weight's column `j` meets the activation's column `column_order[j]`, or 0 if there is none."""


@dataclass(kw_only=True, slots=True)
class MxGemmArgs(GemmArgs):
    """`weight`, `scale` and `global_scale` are as `MxDequantize` takes them for shape `(n, k)`."""

    scale: Any
    """A byte for each group."""
    global_scale: Any = None
    """For NVFP4: multiplies every scale. A number, or one f32; 1 if there is none."""


class AffineGemmPlan(Plan[AffineGemmDescriptor, AffineGemmArgs]):
    """A linear layer on integer or FP8 weights."""


class MxGemmPlan(Plan[MxGemmDescriptor, MxGemmArgs]):
    """A linear layer on MXFP8, MXFP4 or NVFP4 weights."""


def decoding_fields(desc: AffineGemmDescriptor | MxGemmDescriptor) -> dict[str, Any]:
    """Those of the op that decodes the weight."""
    if isinstance(desc, MxGemmDescriptor):
        return {"format": desc.format, "element": ElementKind.F32, "shape": (desc.n, desc.k)}
    own = {name: getattr(desc, name) for name in (*_GRANULARITY, "quantized", "scale_element")}
    return {**own, "element": desc.scale_element, "shape": (desc.n, desc.k)}


def _of_weight(decoding: dict[str, Operand]) -> dict[str, Operand]:
    """A decoder's inputs, by the names that a GEMM has for them."""
    return {"weight" if name == "input" else name: one for name, one in decoding.items() if one.role == "input"}


def _affine_operands(desc: AffineGemmDescriptor) -> dict[str, Operand]:
    operands = _of_weight(DEQUANTIZE.operands(DequantizeDescriptor.model_construct(**decoding_fields(desc))))
    if zero := operands.get("zero_point"):
        operands["zero_point"] = Operand(zero.shape, ElementKind(desc.zero_point_element), "input", True, zero._rules)
    if not desc.transposed:
        operands["column_order"] = Operand((desc.k,), ElementKind.I32, "input", True, _ORDER)
    return operands


def _affine_format(desc: AffineGemmDescriptor) -> affine.Affine:
    """A block that spans all the rows or all the columns is as large as any can be, and so is whole runs."""
    n, k = desc.n, desc.k
    rows, columns = desc.block_shape or (n if desc.kind is QuantizeKind.PER_TENSOR else 1, desc.group_size or k)
    rows, columns = rows if rows < n else LARGEST_EXTENT, columns if columns < k else LARGEST_EXTENT
    return affine.Affine(desc.quantized, desc.scale_element, columns, rows, k, desc.zero_point_element == "u8")


def _of_matrix(fields: Fields, weight: Like, bits: int) -> Fields:
    if len(weight.shape) != 2:
        raise InvalidProblemError(f"weight: expected a row for each output feature, got shape {weight.shape}")
    return {"n": weight.shape[0], "k": weight.shape[1] * 8 // bits, **fields}


def _infer_affine(fields: Fields, likes: Mapping[str, Any]) -> Fields:
    """The types are the operands' own. With no field to tell the kind, more scales than one are one for each row."""
    weight, scale, zero_point = (likes.get(name) or Like((), None) for name in ("weight", "scale", "zero_point"))
    codes, scales, zero_points = (_ELEMENT_OF_DTYPE.get(dtype_name(one.dtype)) for one in (weight, scale, zero_point))
    told = {"quantized": codes or weight.dtype, "kind": of_scaled_floats(fields, weight)["kind"]}
    if told["kind"] == "per_tensor" and prod(scale.shape) != 1:
        told["kind"] = "per_channel"
    if scales in affine.SCALES:
        told["scale_element"] = scales
    if zero_points is ElementKind.U8 and codes not in FP8:
        told["zero_point_element"] = zero_points
    fields = {**told, **fields}
    return _of_matrix(fields, weight, 4 if str(fields["quantized"]).endswith("4") else 8)


AFFINE_GEMM = define_gemm(
    "affine_gemm",
    AffineGemmPlan,
    Packing(
        ("activation", "weight", "scale", "zero_point", "bias", "column_order"),
        _affine_format,
        _affine_operands,
        _infer_affine,
        ("scale", "zero_point"),
    ),
    every(kind=["per_group"], group_size=RUNS, quantized=affine.CODES, scale_element=affine.SCALES),
)
MX_GEMM = define_gemm(
    "mx_gemm",
    MxGemmPlan,
    Packing(
        ("activation", "weight", "scale", "global_scale", "bias"),
        lambda desc: Microscaled(desc.format, desc.k),
        lambda desc: _of_weight(
            MX_DEQUANTIZE.operands(MxDequantizeDescriptor.model_construct(**decoding_fields(desc)))
        ),
        lambda fields, likes: _of_matrix(fields, likes["weight"], 4 if "4" in str(fields.get("format")) else 8),
        ("scale", "global_scale"),
    ),
    every(format=get_args(MxFormat)),
)
