"""Decoding GGUF weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BeforeValidator, model_validator

from quantplan.core.accepts import Accepts
from quantplan.core.names import GgufBlockFormat, GgufFormatLike
from quantplan.core.op import Fields, Function, Like, Probes, every, of_floats
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import FloatElement, Shape
from quantplan.interop.elements import ElementKind
from quantplan.planning.weights import define_decoding
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS

Format: TypeAlias = Accepts[
    GgufFormatLike, Annotated[GgufBlockFormat, BeforeValidator(lambda name: GgufBlockFormat(name))]
]


def check_whole_blocks(format: GgufBlockFormat, row: int) -> None:
    if row % format.block_size:
        raise ValueError(f"a row of {row} weights is not whole {format} blocks of {format.block_size}")


class GgufDequantizeDescriptor(Descriptor["GgufDequantizePlan"]):
    """llama.cpp's values in f32, rounded once to `element`. `shape` is the output's: GGUF lists it in reverse."""

    format: Format
    """llama.cpp's name for the blocks."""
    element: FloatElement
    """The type of the floats."""
    shape: Shape
    """That of the floats. A row is whole blocks."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        check_whole_blocks(self.format, self.shape[-1] if self.shape else 1)
        return self


@dataclass(kw_only=True, slots=True)
class GgufDequantizeArgs:
    """`input` holds the blocks, as `u8` of any shape."""

    input: Any
    """The blocks."""
    output: Any
    """Gets the floats."""


class GgufDequantizePlan(Plan[GgufDequantizeDescriptor, GgufDequantizeArgs]):
    """GGUF blocks to floats."""


def of_blocks(given: Fields, blocks: Like) -> Fields:
    """Unless a `shape` is given, each row of bytes is a row of weights."""
    shape = blocks.shape
    if "shape" not in given and shape:
        format = GgufBlockFormat(given.get("format", ""))
        if shape[-1] % format.block_bytes:
            raise InvalidProblemError(
                f"input: expected rows of whole {format} blocks of {format.block_bytes} bytes, got {shape[-1]} bytes"
            )
        shape = (*shape[:-1], shape[-1] // format.block_bytes * format.block_size)
    return of_floats(given, Like(shape, ElementKind.F32))


GGUF_DEQUANTIZE = define_decoding(
    "gguf_dequantize",
    GgufDequantizePlan,
    lambda desc: WEIGHT_FORMATS[desc.format],
    [Probes(every(format=GgufBlockFormat), [{"shape": (7, 768)}])],
    Function(("input",), infer=of_blocks),
)
