"""What every op with a scale and a zero point has in its descriptor, its operands and its launch arguments."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import model_validator

from quantplan.core import scalars
from quantplan.core.accepts import Accepts, default
from quantplan.core.op import Fields, Function, Like, every
from quantplan.core.operands import Operand, OperandRules, Role
from quantplan.core.schema import AnyCase, Element, Integer, Model, Since, StoredFloat
from quantplan.core.vocabulary import QuantizeKind
from quantplan.interop.elements import FP8, TRAITS, ElementKind, FloatLike, arithmetic_of
from quantplan.planning.granularity import Granularity, scale_shape
from quantplan.runtime.launch import Constants, divisor

IN_PLACE, STRIDED = OperandRules(in_place=True), OperandRules(padded_rows=True)
STRIDED_INPUT = {"input": "input", "input_padding": "input_padding"}  # as `Launch` takes it, beside `row_width`
SCALE, ZERO_POINT = OperandRules("scale", unit_axes=True), OperandRules("zero_point", unit_axes=True)
Division: TypeAlias = Literal["exact", "reciprocal"]
Rounding: TypeAlias = Literal["nearest", "stochastic"]

_SEED = OperandRules("count", unit_axes=True, number=scalars.integer_within(-(2**63), 2**64 - 1))


class Rounded(Model):
    rounding: Annotated[Rounding, AnyCase, Since("0.2")] = "nearest"
    """`stochastic` goes up or down at random, so that the mean is the value itself. It needs a `seed`."""


def is_stochastic(desc: Model) -> bool:
    return isinstance(desc, Rounded) and desc.rounding == "stochastic"


def seed_operand(desc: Model) -> dict[str, Operand]:
    return {"seed": Operand((), ElementKind.I64, "input", False, _SEED)} if is_stochastic(desc) else {}


def with_seed(function: Function) -> Function:
    return function._replace(inputs=(*function.inputs, "seed"), numbers=(*function.numbers, "seed"), added=("seed",))


class Quantization(Granularity):
    """A granularity, and the codes that its scales lead to."""

    quantized: Element = default(ElementKind.S8)
    """The type of the codes. Two of s4 or u4 share a byte, the first in its low nibble."""
    q_min: Integer | None = None
    """The lowest code: that of `quantized` unless given. FP8 has no range."""
    q_max: Integer | None = None
    """The highest code, likewise."""
    scale_element: Accepts[FloatLike | None, StoredFloat | None] = default(None)
    """f32, or f64 for f64 data, unless it is given as the data's own type."""
    division: Annotated[Division, AnyCase] = "exact"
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
    (low, high), arithmetic = code_range(desc), arithmetic_of(desc.element)
    return {"q_min": scalars.bits(low, arithmetic), "q_max": scalars.bits(high, arithmetic)}


def row_width(shape: tuple[int, ...]) -> Constants:
    return {"width": divisor(prod(shape[-1:]) or 1)}


def codes_operand(shape: tuple[int, ...], quantized: ElementKind, role: Role) -> Operand:
    if TRAITS[quantized].bits == 4:
        return Operand((*shape[:-1], shape[-1] // 2), ElementKind.U8, role)
    return Operand(shape, quantized, role)


def unpacked(codes: Like, bits: int) -> Like:
    """The f32 values that an array of codes stands for."""
    shape = codes.shape
    return Like((*shape[:-1], 8 // bits * shape[-1]) if shape and bits < 8 else shape, ElementKind.F32)


def quantization_settings(element: ElementKind, **more: Iterable[Any]) -> list[Fields]:
    """Those that kernels are specialised on."""
    codes = [one for one, traits in TRAITS.items() if traits.code_range]
    return every(quantized=codes, scale_element=[None, element], division=get_args(Division), **more)


def optional_float(default: float) -> Operand:
    """One f32, in a tensor or as a Python number."""
    f32 = ElementKind.F32
    rules = SCALE._replace(number=scalars.positive_float(f32), absent=scalars.bits(default, f32))
    return Operand((), f32, "input", True, rules)


def given_scales(desc: Quantization, *, zero_point: bool, learnable: bool = False) -> dict[str, Operand]:
    """The operands of scales that the caller brings. One scale for the whole tensor may be a Python number."""
    shape, element, single = scale_shape(desc), scale_element(desc), desc.kind is QuantizeKind.PER_TENSOR
    rules = SCALE._replace(number=scalars.positive_float(element)) if single else SCALE
    operands = {"scale": Operand(shape, element, "input", False, rules)}
    if zero_point and desc.quantized not in FP8:
        number = scalars.finite_float(element) if learnable else scalars.integer_within(*code_range(desc))
        rules = ZERO_POINT._replace(number=number) if single else ZERO_POINT
        operands["zero_point"] = Operand(shape, element if learnable else ElementKind.I32, "input", True, rules)
    return operands
