"""The descriptor fields that each function takes as keywords."""

from collections.abc import Sequence
from typing import Required, TypedDict

from quantplan.core.names import GgufFormatLike, UnaryKindLike
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.interop.elements import ElementLike, FloatLike
from quantplan.ops.dynamic import Activation, Mode
from quantplan.ops.gated import GatedKindLike
from quantplan.ops.microscaling import MxFormat, ScaleRounding
from quantplan.planning.quantization import Division


class _Tensor(TypedDict, total=False):
    element: FloatLike
    shape: Sequence[int]


class AffineFields(_Tensor, total=False):
    kind: QuantizeKindLike
    axis: int | None
    group_size: int | None
    block_shape: Sequence[int] | None
    quantized: ElementLike
    q_min: int | None
    q_max: int | None
    scale_element: FloatLike | None
    division: Division


class ScaleFields(AffineFields, total=False):
    mode: Mode


class GatedQuantizeFields(AffineFields, total=False):
    activation: Activation
    dynamic: bool


class MxFields(_Tensor, total=False):
    format: Required[MxFormat]
    scale_rounding: ScaleRounding | None


class UnaryFields(_Tensor, total=False):
    kind: Required[UnaryKindLike]
    params: Sequence[float] | None


class GatedFields(_Tensor, total=False):
    kind: Required[GatedKindLike]
    axis: int


class Nf4Fields(_Tensor, total=False):
    block_size: int


class GgufFields(_Tensor, total=False):
    format: Required[GgufFormatLike]


class _Gemm(TypedDict, total=False):
    element: FloatLike
    m: int
    n: int
    k: int
    transposed: bool


class Nf4GemmFields(_Gemm, total=False):
    block_size: int


class GgufGemmFields(_Gemm, total=False):
    format: Required[GgufFormatLike]
