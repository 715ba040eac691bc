"""What every op with a scale and a zero point has in its descriptor, its operands and its launch arguments."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import model_validator

from quantplan import scalars
from quantplan.elements import FP8, TRAITS, ElementKind, arithmetic_of
from quantplan.models import AnyCase, Element, FloatElement, Integer
from quantplan.operands import Leeway, Operand, Role
from quantplan.ops.granularity import Granularity, scale_shape
from quantplan.vocabulary import QuantizeKind

IN_PLACE = Leeway(in_place=True)
SCALE = Leeway(unit_axes=True)


class Quantization(Granularity):
    """A granularity, and the codes that its scales lead to."""

    quantized: Element = ElementKind.S8
    q_min: Integer | None = None
    """The lowest code: that of `quantized` unless given. FP8 has no range."""
    q_max: Integer | None = None
    scale_element: FloatElement | None = None
    """f32, or f64 for f64 data, unless it is given as the data's own type."""
    division: Annotated[Literal["exact", "reciprocal"], AnyCase] = "exact"
    """`x / scale` correctly rounded, as in ONNX, or `x * (1 / scale)`, as in PyTorch's fake quantize."""

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        allowed = dict.fromkeys((arithmetic_of(self.element), self.element))
        if self._default("scale_element", arithmetic_of(self.element)) not in allowed:
            raise ValueError(f"scale_element must be {' or '.join(allowed)} for {self.element} data")
        whole = TRAITS[self.quantized].code_range
        if whole is None:
            codes = ", ".join(element for element, traits in TRAITS.items() if traits.code_range)
            raise ValueError(f"quantized must be one of {codes}, not {self.quantized}")
        if self.quantized in FP8:
            if (self.q_min, self.q_max) != (None, None):
                raise ValueError(f"{self.quantized} does not use q_min or q_max")
        elif not whole[0] <= self._default("q_min", whole[0]) <= self._default("q_max", whole[1]) <= whole[1]:
            self._default("q_max", whole[1])
            raise ValueError(f"q_min {self.q_min} to q_max {self.q_max} is not a range within {whole[0]} to {whole[1]}")
        return self


class RealQuantization(Quantization):
    """A quantization whose codes exist, or would, rather than being only simulated."""

    @model_validator(mode="after")
    def _check_codes_exist(self) -> Self:
        if self.quantized is ElementKind.I32:
            raise ValueError("quantized may be i32 only in fake quantize and its gradient")
        return self


class StoredQuantization(RealQuantization):
    """A quantization whose codes are an operand."""

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        if TRAITS[self.quantized].bits == 4:
            check_packable(self.shape, self.quantized)
        return self


def check_packable(shape: tuple[int, ...], codes: str) -> None:
    if not shape or shape[-1] % 2:
        raise ValueError(f"{codes} packs two codes a byte, so the last axis of shape {shape} must be even")


def code_range(desc: Quantization) -> tuple[int, int]:
    if desc.q_min is None or desc.q_max is None:
        return TRAITS[desc.quantized].code_range or (0, 0)
    return desc.q_min, desc.q_max


def scale_element(desc: Quantization) -> ElementKind:
    return desc.scale_element or arithmetic_of(desc.element)


def range_arguments(desc: Quantization) -> Mapping[str, int]:
    return _range_arguments(*code_range(desc), desc.element)


@lru_cache(maxsize=256)
def _range_arguments(low: int, high: int, element: ElementKind) -> Mapping[str, int]:
    arithmetic = arithmetic_of(element)
    return {"q_min": scalars.bits(low, arithmetic), "q_max": scalars.bits(high, arithmetic)}


def codes_operand(shape: tuple[int, ...], quantized: ElementKind, role: Role) -> Operand:
    if TRAITS[quantized].bits == 4:
        return Operand((*shape[:-1], shape[-1] // 2), ElementKind.U8, role)
    return Operand(shape, quantized, role)


def optional_float(default: float) -> Operand:
    """One f32, in a tensor or as a Python number."""
    f32 = ElementKind.F32
    leeway = Leeway(unit_axes=True, number=scalars.positive_float(f32), absent=scalars.bits(default, f32))
    return Operand((), f32, "input", True, leeway)


def given_scales(desc: Quantization, *, zero_point: bool) -> dict[str, Operand]:
    """The operands of scales that the caller brings. One scale for the whole tensor may be a Python number."""
    shape, element, single = scale_shape(desc, desc.shape), scale_element(desc), desc.kind is QuantizeKind.PER_TENSOR
    leeway = Leeway(unit_axes=True, number=scalars.positive_float(element)) if single else SCALE
    operands = {"scale": Operand(shape, element, "input", False, leeway)}
    if zero_point and desc.quantized not in FP8:
        leeway = Leeway(unit_axes=True, number=scalars.integer_within(*code_range(desc))) if single else SCALE
        operands["zero_point"] = Operand(shape, ElementKind.I32, "input", True, leeway)
    return operands
