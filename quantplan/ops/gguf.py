"""Decoding GGUF weights."""

from dataclasses import dataclass
from enum import Enum
from math import prod
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from quantplan.models import FloatElement, Shape
from quantplan.operands import Operand
from quantplan.ops.weights import DECODERS, Decoding, Packed, packed_operand
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Setting
from quantplan.vocabulary import Term
from quantplan_kernels.weights.gguf import GGUF_FORMATS

__all__ = ["GgufBlockFormat", "GgufDequantizeArgs", "GgufDequantizeDescriptor", "GgufDequantizePlan"]


class GgufBlockFormat(Term):
    """llama.cpp's quantized types. `GgufBlockFormat(x)` also takes a `gguf.GGMLQuantizationType`."""

    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q8_0 = "Q8_0"
    Q8_1 = "Q8_1"
    Q2_K = "Q2_K"
    Q3_K = "Q3_K"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    Q8_K = "Q8_K"
    IQ1_S = "IQ1_S"
    IQ1_M = "IQ1_M"
    IQ2_XXS = "IQ2_XXS"
    IQ2_XS = "IQ2_XS"
    IQ2_S = "IQ2_S"
    IQ3_XXS = "IQ3_XXS"
    IQ3_S = "IQ3_S"
    IQ4_NL = "IQ4_NL"
    IQ4_XS = "IQ4_XS"
    TQ1_0 = "TQ1_0"
    TQ2_0 = "TQ2_0"
    MXFP4 = "MXFP4"
    NVFP4 = "NVFP4"

    @property
    def block_size(self) -> int:
        """The weights in a block."""
        return GGUF_FORMATS[self].weights

    @property
    def block_bytes(self) -> int:
        return GGUF_FORMATS[self].size

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = value.name if isinstance(value, Enum) else value
        if (found := super()._missing_(name)) is None:
            raise ValueError(f"{name!r} is not a block format that has a decoder: expected one of {', '.join(cls)}")
        return found


Format = Annotated[GgufBlockFormat, BeforeValidator(lambda value: GgufBlockFormat(value))]


def check_whole_blocks(format: GgufBlockFormat, row: int) -> None:
    if row % format.block_size:
        raise ValueError(f"a row of {row} weights is not whole {format} blocks of {format.block_size}")


def blocks_operand(format: GgufBlockFormat, shape: tuple[int, ...]) -> Operand:
    return packed_operand((*shape[:-1], shape[-1] // format.block_size * format.block_bytes), "input")


class GgufDequantizeDescriptor(Descriptor["GgufDequantizePlan"]):
    """llama.cpp's values in f32, rounded once to `element`. `shape` is the output's: GGUF lists it in reverse."""

    format: Format
    element: FloatElement
    shape: Shape

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        check_whole_blocks(self.format, self.shape[-1] if self.shape else 1)
        return self


@dataclass(kw_only=True, slots=True)
class GgufDequantizeArgs:
    """`input` holds the blocks, as `u8` of any shape."""

    input: Any
    output: Any


class GgufDequantizePlan(Plan[GgufDequantizeDescriptor, GgufDequantizeArgs]):
    """GGUF blocks to floats."""

    _candidates = DECODERS

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], Decoding]:
        desc = self.descriptor
        operands = {
            "input": blocks_operand(desc.format, desc.shape),
            "output": Operand(desc.shape, desc.element, "output"),
        }
        packed = Packed(desc.format.value, desc.format.block_size)
        return operands, Decoding(packed, desc.element, prod(desc.shape), setting.arch())
