"""NF4, as bitsandbytes stores it."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, Any

from pydantic import AfterValidator

from quantplan.elements import ElementKind
from quantplan.models import FloatElement, Integer, Model, Shape
from quantplan.operands import Leeway, Operand
from quantplan.ops.granularity import ceil_div
from quantplan.ops.quantization import Role
from quantplan.ops.weights import DECODERS, NF4, Decoding, Packed, packed_operand
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Setting

__all__ = ["Nf4DequantizeArgs", "Nf4DequantizeDescriptor", "Nf4DequantizePlan"]

BLOCK_SIZES = tuple(2**power for power in range(5, 13))


def _a_block_size(size: int) -> int:
    if size not in BLOCK_SIZES:
        raise ValueError(f"expected a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}, got {size}")
    return size


BlockSize = Annotated[Integer, AfterValidator(_a_block_size)]


def nf4_operands(count: int, block_size: int, role: Role) -> tuple[Operand, Operand]:
    """The codes and the `absmax` of `count` weights."""
    absmax = Operand((ceil_div(count, block_size),), ElementKind.F32, role, False, Leeway(any_shape=True))
    return packed_operand((ceil_div(count, 2),), role), absmax


class _Nf4Tensor(Model):
    element: FloatElement
    shape: Shape
    block_size: BlockSize = 64
    """The weights that share an `absmax`. Blocks run over the flattened tensor, and the last may be short."""


class Nf4DequantizeDescriptor(_Nf4Tensor, Descriptor["Nf4DequantizePlan"]):
    """`output = code_book[code] * absmax` in f32, rounded once to `element`."""


@dataclass(kw_only=True, slots=True)
class Nf4DequantizeArgs:
    """`input` holds the codes, as `u8` of any shape."""

    input: Any
    absmax: Any
    output: Any


class Nf4DequantizePlan(Plan[Nf4DequantizeDescriptor, Nf4DequantizeArgs]):
    """NF4 codes to floats."""

    _candidates = DECODERS

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], Decoding]:
        desc, count = self.descriptor, prod(self.descriptor.shape)
        codes, absmax = nf4_operands(count, desc.block_size, "input")
        operands = {"input": codes, "absmax": absmax, "output": Operand(desc.shape, desc.element, "output")}
        return operands, Decoding(Packed(NF4, desc.block_size), desc.element, count, setting.arch())
