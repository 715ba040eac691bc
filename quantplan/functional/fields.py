"""The descriptor fields that each function takes as keywords, and how the rest follow from its first operand.

A shape may be symbolic here, since `torch.compile` asks for the shapes of results the same way.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Required, TypeAlias, TypedDict

from quantplan.elements import TRAITS, ElementKind
from quantplan.errors import InvalidProblemError
from quantplan.ops.gguf import GgufBlockFormat

Fields: TypeAlias = Mapping[str, Any]
Shape: TypeAlias = tuple[int, ...]


class _Tensor(TypedDict, total=False):
    element: Any
    shape: Sequence[int]


class AffineFields(_Tensor, total=False):
    kind: str
    axis: int | None
    group_size: int | None
    block_shape: Sequence[int] | None
    quantized: Any
    q_min: int | None
    q_max: int | None
    scale_element: Any
    division: str


class ScaleFields(AffineFields, total=False):
    mode: str


class GatedQuantizeFields(AffineFields, total=False):
    activation: str
    dynamic: bool


class MxFields(_Tensor, total=False):
    format: Required[str]
    scale_rounding: str | None


class UnaryFields(_Tensor, total=False):
    kind: Required[str]
    params: Sequence[float] | None


class GatedFields(_Tensor, total=False):
    kind: Required[str]
    axis: int


class Nf4Fields(_Tensor, total=False):
    block_size: int


class GgufFields(_Tensor, total=False):
    format: Required[Any]


class _Product(TypedDict, total=False):
    element: Any
    m: int
    n: int
    k: int


class Nf4GemmFields(_Product, total=False):
    block_size: int


class GgufGemmFields(_Product, total=False):
    format: Required[Any]


def of_floats(shape: Shape, dtype: Any, given: Fields) -> Fields:
    return {"element": dtype, "shape": shape, **given}


def of_scaled_floats(shape: Shape, dtype: Any, given: Fields) -> Fields:
    kinds = {"block_shape": "per_block", "group_size": "per_group", "axis": "per_channel"}
    kind = next((kind for field, kind in kinds.items() if given.get(field) is not None), "per_tensor")
    return {"kind": kind, **of_floats(shape, dtype, given)}


def of_codes(shape: Shape, dtype: Any, given: Fields) -> Fields:
    quantized = given.get("quantized", dtype)
    packed = TRAITS[ElementKind(quantized)].bits == 4
    return {"quantized": quantized, **of_scaled_floats(_widened(shape, 1 + packed), ElementKind.F32, given)}


def of_mx_codes(shape: Shape, dtype: Any, given: Fields) -> Fields:
    packed = str(given.get("format")).lower() != "mxfp8"
    return of_floats(_widened(shape, 1 + packed), ElementKind.F32, given)


def of_nf4_codes(shape: Shape, dtype: Any, given: Fields) -> Fields:
    return of_floats((2 * prod(shape),), ElementKind.F32, given)


def of_gguf_blocks(shape: Shape, dtype: Any, given: Fields) -> Fields:
    if "shape" not in given and shape:
        format = GgufBlockFormat(given.get("format", ""))
        if shape[-1] % format.block_bytes:
            raise InvalidProblemError(
                f"input: expected rows of whole {format} blocks of {format.block_bytes} bytes, got {shape[-1]} bytes"
            )
        shape = (*shape[:-1], shape[-1] // format.block_bytes * format.block_size)
    return of_floats(shape, ElementKind.F32, given)


def of_activation(shape: Shape, dtype: Any, given: Fields) -> Fields:
    """`given` has `weight_bytes`, which is no field but tells `n`."""
    fields = {"element": dtype, "m": prod(shape[:-1]), "k": shape[-1], **given}
    size, k = fields.pop("weight_bytes"), fields["k"]
    if "n" not in fields:
        format = GgufBlockFormat(fields["format"]) if "format" in fields else None
        if k == 0 or (k == 1 and not format):
            raise InvalidProblemError(f"n: expected a number, as the weight's size does not tell it where k is {k}")
        fields["n"] = size * format.block_size // (k * format.block_bytes) if format else 2 * size // k
    return fields


def _widened(shape: Shape, factor: int) -> Shape:
    return (*shape[:-1], factor * shape[-1]) if shape else shape
