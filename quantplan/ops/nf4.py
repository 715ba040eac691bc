"""NF4, as bitsandbytes stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Annotated, Any

from pydantic import AfterValidator

from quantplan.elements import TRAITS, ElementKind
from quantplan.models import FloatElement, Integer, Model, Shape
from quantplan.operands import Leeway, Operand, Role
from quantplan.ops import scaling, teams
from quantplan.ops.granularity import ceil_div, cut
from quantplan.ops.jobs import Job, Op, words
from quantplan.ops.weights import DECODERS, NF4, Decoding, Packed, packed_operand
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Program, Setting
from quantplan.sku import exact_guarantee
from quantplan.vocabulary import ArchSku

__all__ = [
    "Nf4DequantizeArgs",
    "Nf4DequantizeDescriptor",
    "Nf4DequantizePlan",
    "Nf4QuantizeArgs",
    "Nf4QuantizeDescriptor",
    "Nf4QuantizePlan",
]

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


class Nf4QuantizeDescriptor(_Nf4Tensor, Descriptor["Nf4QuantizePlan"]):
    """Each block's largest magnitude, and the code whose level is nearest to each weight's share of it, in f32."""


class Nf4DequantizeDescriptor(_Nf4Tensor, Descriptor["Nf4DequantizePlan"]):
    """`output = code_book[code] * absmax` in f32, rounded once to `element`."""


@dataclass(kw_only=True, slots=True)
class Nf4QuantizeArgs:
    """`absmax` and `output`, which is `u8` of any shape, are written."""

    input: Any
    absmax: Any
    output: Any


@dataclass(kw_only=True, slots=True)
class Nf4DequantizeArgs:
    """`input` holds the codes, as `u8` of any shape."""

    input: Any
    absmax: Any
    output: Any


@cache
def _encoder(element: ElementKind, part: str) -> Job:
    options = {"element": element.value, "part": part}
    return Job("nf4.quantize", options, words("input", "absmax", "output"), TRAITS[element].bits, 4)


@cache
def _encoding(element: ElementKind, arch: ArchSku) -> Op:
    return Op("nf4_quantize", element, ElementKind.U8, arch, exact_guarantee(ElementKind.F32), (), 8)


def _with_last_block(build: Callable[[scaling.ScalingProblem], Program], problem: scaling.ScalingProblem) -> Program:
    """A short last block has a launch of its own, so that it does not slow the others."""
    program, whole, left = build(problem), problem.blocks, problem.constants["left"]
    if not isinstance(left, int) or not left:
        return program
    even, constants = left + left % 2, {"first": whole.elements, "first_block": whole.scales, "left": left}
    last = teams.sweep(_encoder(problem.op.element, "last"), problem.backend, cut(1, 1, even, 1, even), constants)
    return program._replace(launches=[*program.launches, last])


class Nf4QuantizePlan(Plan[Nf4QuantizeDescriptor, Nf4QuantizeArgs]):
    """Floats to NF4 codes and their `absmax`."""

    _candidates = tuple(
        one._replace(build=partial(_with_last_block, one.build))
        for one in scaling.CANDIDATES
        if one.variant in ("groups", "rows", "sweep")
    )

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], scaling.ScalingProblem]:
        desc, count = self.descriptor, prod(self.descriptor.shape)
        codes, absmax = nf4_operands(count, desc.block_size, "output")
        operands = {"input": Operand(desc.shape, desc.element, "input"), "absmax": absmax, "output": codes}
        whole, left = divmod(count, desc.block_size)
        op, job = _encoding(desc.element, setting.arch()), _encoder(desc.element, "whole")
        blocks = cut(1, whole, desc.block_size, 1, desc.block_size)
        return operands, scaling.ScalingProblem(op, setting, job, blocks, {"first_block": 0, "left": left})


class Nf4DequantizePlan(Plan[Nf4DequantizeDescriptor, Nf4DequantizeArgs]):
    """NF4 codes to floats."""

    _candidates = DECODERS

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], Decoding]:
        desc, count = self.descriptor, prod(self.descriptor.shape)
        codes, absmax = nf4_operands(count, desc.block_size, "input")
        operands = {"input": codes, "absmax": absmax, "output": Operand(desc.shape, desc.element, "output")}
        return operands, Decoding(Packed(NF4, desc.block_size), desc.element, count, setting.arch())
