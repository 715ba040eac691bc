"""NF4, as bitsandbytes stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import AfterValidator

from quantplan.core.op import Fields, Function, Like, Op, Probes, every, of_floats
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase, FloatElement, Integer, Model, Shape, Since
from quantplan.core.selection import Program, SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import ArchSku
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.planning import scaling, teams
from quantplan.planning.granularity import cut
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.weights import define_decoding, weight_operands
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.formats.weights.nf4 import Nf4

BLOCK_SIZES = tuple(2**power for power in range(5, 13))


def _a_block_size(size: int) -> int:
    if size not in BLOCK_SIZES:
        raise ValueError(f"expected a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}, got {size}")
    return size


BlockSize = Annotated[Integer, AfterValidator(_a_block_size)]
Levels: TypeAlias = Literal["nf4", "fp4"]


class _Nf4Tensor(Model):
    element: FloatElement
    """The type of the floats."""
    shape: Shape
    """That of the floats."""
    block_size: BlockSize = 64
    """The weights that share an `absmax`. Blocks run over the flattened tensor, and the last may be short."""


class Nf4QuantizeDescriptor(_Nf4Tensor, Descriptor["Nf4QuantizePlan"]):
    """Each block's largest magnitude, and the code whose level is nearest to each weight's share of it, in f32."""


class Nf4DequantizeDescriptor(_Nf4Tensor, Descriptor["Nf4DequantizePlan"]):
    """`output = code_book[code] * absmax` in f32, rounded once to `element`."""

    levels: Annotated[Levels, AnyCase, Since("0.2")] = "nf4"
    """Which of bitsandbytes' two code books the codes index."""


@dataclass(kw_only=True, slots=True)
class Nf4QuantizeArgs:
    """`absmax` and `output`, which is `u8` of any shape, are written."""

    input: Any
    """The floats."""
    absmax: Any
    """Gets each block's largest magnitude, in f32."""
    output: Any
    """Gets the codes, two to a byte."""


@dataclass(kw_only=True, slots=True)
class Nf4DequantizeArgs:
    """`input` holds the codes, as `u8` of any shape."""

    input: Any
    """The codes, two to a byte."""
    absmax: Any
    """Each block's largest magnitude, in f32."""
    output: Any
    """Gets the floats."""


@cache
def _encoder(element: ElementKind, part: str) -> Job:
    options = {"element": element.value, "part": part}
    operands = words("input", "absmax", "output")
    return Job("nf4.quantize", options, operands, TRAITS[element].bits, 4, longest_run=SHORTEST_BLOCK)


@cache
def _encoding(element: ElementKind, arch: ArchSku) -> KernelOp:
    return KernelOp("nf4_quantize", element, ElementKind.U8, arch, exact_guarantee(ElementKind.F32), (), 8)


def _with_last_block(build: Callable[[scaling.ScalingProblem], Program], problem: scaling.ScalingProblem) -> Program:
    """A short last block has a launch of its own, so that it does not slow the others."""
    program, whole, left = build(problem), problem.blocks, problem.constants["left"]
    if not isinstance(left, int) or not left:
        return program
    even, constants = left + left % 2, {"first": whole.elements, "first_block": whole.scales, "left": left}
    last = teams.sweep(_encoder(problem.op.element, "last"), problem.backend, cut(1, 1, even, 1, even), constants)
    return program._replace(launches=[*program.launches, last])


_ENCODERS = tuple(
    one._replace(build=partial(_with_last_block, one.build))
    for one in scaling.CANDIDATES
    if one.variant in ("groups", "rows", "sweep")
)
_PROBES = [Probes([{}], [{"shape": (37, 99)}])]


class Nf4QuantizePlan(Plan[Nf4QuantizeDescriptor, Nf4QuantizeArgs]):
    """Floats to NF4 codes and their `absmax`."""


class Nf4DequantizePlan(Plan[Nf4DequantizeDescriptor, Nf4DequantizeArgs]):
    """NF4 codes to floats."""


def _encoding_operands(desc: _Nf4Tensor) -> dict[str, Operand]:
    codes, absmax = weight_operands(Nf4(desc.block_size), desc.shape, "output").values()
    return {"input": Operand(desc.shape, desc.element, "input"), "absmax": absmax, "output": codes}


def _encoding_problem(desc: _Nf4Tensor, context: SelectContext) -> scaling.ScalingProblem:
    whole, left = divmod(prod(desc.shape), desc.block_size)
    op, job = _encoding(desc.element, context.arch()), _encoder(desc.element, "whole")
    blocks = cut(1, whole, desc.block_size, 1, desc.block_size)
    return scaling.ScalingProblem(op, context, job, blocks, {"first_block": 0, "left": left})


def _of_codes(given: Fields, codes: Like, absmax: Like) -> Fields:
    return of_floats(given, Like((2 * prod(codes.shape),), ElementKind.F32))


NF4_QUANTIZE = Op(
    "nf4_quantize",
    Nf4QuantizePlan,
    _encoding_operands,
    _encoding_problem,
    lambda desc: _ENCODERS,
    lambda *_: _PROBES,
    Function(("input",), ("output", "absmax")),
)
NF4_DEQUANTIZE = define_decoding(
    "nf4_dequantize",
    Nf4DequantizePlan,
    lambda desc: Nf4(desc.block_size, desc.levels),
    [Probes(every(levels=get_args(Levels)), _PROBES[0].problems)],
    Function(("input", "absmax"), infer=_of_codes),
)
