"""The string enums that descriptors and SKUs are written in."""

from enum import StrEnum
from typing import Literal, Self, TypeAlias


class Term(StrEnum):
    """An enum that reads its values in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((term for term in cls if isinstance(value, str) and term.lower() == value.lower()), None)


class OpCategory(Term):
    """What sort of op a kernel is for."""

    QUANTIZATION = "quantization"
    UNARY_ELEMENTWISE = "unary_elementwise"
    GATED_ACTIVATION = "gated_activation"
    GEMM = "gemm"


class ArchSku(Term):
    """The instructions that a kernel needs. It also runs on any later GPU, unless that is `sm_90a`."""

    CPU = "cpu"
    SM80 = "sm_80"
    SM89 = "sm_89"
    SM90 = "sm_90"
    SM90A = "sm_90a"


class BackendKind(Term):
    """Whose kernel does the work."""

    CPU = "cpu"
    CUDA = "cuda"
    CUBLAS = "cublas"


class MathPrecision(Term):
    """The type that a kernel multiplies in."""

    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    S8 = "s8"
    FP8E4M3 = "fp8e4m3"


class QuantizeKind(Term):
    """Which elements share a scale."""

    PER_TENSOR = "per_tensor"
    PER_CHANNEL = "per_channel"
    PER_TOKEN = "per_token"
    PER_GROUP = "per_group"
    PER_BLOCK = "per_block"


QuantizeKindLike: TypeAlias = QuantizeKind | Literal["per_tensor", "per_channel", "per_token", "per_group", "per_block"]
BackendLike: TypeAlias = BackendKind | Literal["cpu", "cuda", "cublas"]
CategoryLike: TypeAlias = OpCategory | Literal["quantization", "unary_elementwise", "gated_activation", "gemm"]
