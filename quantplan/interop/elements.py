"""Element types: their names in every framework, their sizes and their ranges."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np


class ElementKind(StrEnum):
    """`ElementKind(x)` also takes a NumPy or torch dtype, or a usual spelling in any case, such as `"Float16"`."""

    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    S8 = "s8"
    U8 = "u8"
    S4 = "s4"
    U4 = "u4"
    I32 = "i32"
    I64 = "i64"
    FP8E4M3 = "fp8e4m3"
    FP8E5M2 = "fp8e5m2"

    if TYPE_CHECKING:

        def __new__(cls, value: object) -> "ElementKind": ...

    @classmethod
    def _missing_(cls, value: object) -> "ElementKind":
        name = dtype_name(value)
        spelling = fold(name)
        if spelling in _SPELLINGS:
            return _SPELLINGS[spelling]
        if spelling.startswith("float8"):
            raise ValueError(f"{name} is another format than fp8e4m3 (float8_e4m3fn) and fp8e5m2 (float8_e5m2)")
        raise ValueError(f"{name!r} is not an element type: expected one of {', '.join(cls)}")


class _FrameworkDtype(Protocol):
    @property
    def itemsize(self) -> int: ...


_Dtype: TypeAlias = ElementKind | _FrameworkDtype | type[np.generic]
FloatLike: TypeAlias = _Dtype | Literal["f16", "bf16", "f32", "f64", "float16", "bfloat16", "float32", "float64"]
ElementLike: TypeAlias = (
    FloatLike
    | Literal["s8", "u8", "s4", "u4", "i32", "i64", "fp8e4m3", "fp8e5m2"]
    | Literal["int8", "uint8", "int4", "uint4", "int32", "int64", "float8_e4m3fn", "float8_e5m2"]
)


class Traits(NamedTuple):
    dtype: np.dtype[Any]  # NumPy's, whose name torch shares
    bits: int
    spellings: str
    code_range: tuple[int, int] | None = None  # set for what `quantized` may be


TRAITS = {
    ElementKind.F16: Traits(np.dtype(np.float16), 16, "fp16 half"),
    ElementKind.BF16: Traits(np.dtype(ml_dtypes.bfloat16), 16, ""),
    ElementKind.F32: Traits(np.dtype(np.float32), 32, "fp32 single"),
    ElementKind.F64: Traits(np.dtype(np.float64), 64, "fp64 double"),
    ElementKind.S8: Traits(np.dtype(np.int8), 8, "i8 qint8", (-128, 127)),
    ElementKind.U8: Traits(np.dtype(np.uint8), 8, "quint8", (0, 255)),
    ElementKind.S4: Traits(np.dtype(ml_dtypes.int4), 4, "i4", (-8, 7)),
    ElementKind.U4: Traits(np.dtype(ml_dtypes.uint4), 4, "", (0, 15)),
    ElementKind.I32: Traits(np.dtype(np.int32), 32, "s32", (-(2**24), 2**24)),
    ElementKind.I64: Traits(np.dtype(np.int64), 64, "s64"),
    ElementKind.FP8E4M3: Traits(np.dtype(ml_dtypes.float8_e4m3fn), 8, "e4m3 e4m3fn fp8e4m3fn", (-448, 448)),
    ElementKind.FP8E5M2: Traits(np.dtype(ml_dtypes.float8_e5m2), 8, "e5m2", (-57344, 57344)),
}
FLOATS = (ElementKind.F16, ElementKind.BF16, ElementKind.F32, ElementKind.F64)
FP8 = (ElementKind.FP8E4M3, ElementKind.FP8E5M2)


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype of any framework."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def arithmetic_of(element: ElementKind) -> ElementKind:
    return ElementKind.F64 if element is ElementKind.F64 else ElementKind.F32


def fold(name: str) -> str:
    """What the ways to type one name have in common."""
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())


_SPELLINGS = {
    fold(name): element
    for element, traits in TRAITS.items()
    for name in (element.value, traits.dtype.name, *traits.spellings.split())
}
