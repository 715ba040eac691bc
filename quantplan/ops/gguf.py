"""Encoding and decoding GGUF weights."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

from pydantic import BeforeValidator, model_validator

from quantplan.core.accepts import Accepts
from quantplan.core.names import GgufBlockFormat, GgufFormatLike
from quantplan.core.op import Fields, Function, Like, Op, Probes, every, of_floats
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import FloatElement, Model, Shape
from quantplan.core.selection import Candidate, Program, SelectContext
from quantplan.core.sku import KernelSku, exact_guarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory
from quantplan.interop.elements import ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan.planning.weights import define_decoding, job_options, weight_operands
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.blocks import BlockFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS

Format: TypeAlias = Accepts[
    GgufFormatLike, Annotated[GgufBlockFormat, BeforeValidator(lambda name: GgufBlockFormat(name))]
]


def check_whole_blocks(format: GgufBlockFormat, row: int) -> None:
    if row % format.block_size:
        raise ValueError(f"a row of {row} weights is not whole {format} blocks of {format.block_size}")


class _GgufTensor(Model):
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


class GgufQuantizeDescriptor(_GgufTensor, Descriptor["GgufQuantizePlan"]):
    """The blocks of least weighted squared error that a search finds. With no importance, `gguf`'s, if it has any."""


class GgufDequantizeDescriptor(_GgufTensor, Descriptor["GgufDequantizePlan"]):
    """llama.cpp's values in f32, rounded once to `element`. `shape` is the output's: GGUF lists it in reverse."""


@dataclass(kw_only=True, slots=True)
class GgufQuantizeArgs:
    """`output` is `u8` of any shape."""

    input: Any
    """The floats. Their rows may have any stride."""
    importance: Any = None
    """For each column, in f32: the weight of its squared error."""
    output: Any
    """Gets the blocks."""


@dataclass(kw_only=True, slots=True)
class GgufDequantizeArgs:
    """`input` holds the blocks, as `u8` of any shape."""

    input: Any
    """The blocks."""
    output: Any
    """Gets the floats."""


class GgufQuantizePlan(Plan[GgufQuantizeDescriptor, GgufQuantizeArgs]):
    """Floats to GGUF blocks."""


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


class _Encoding(NamedTuple):
    desc: GgufQuantizeDescriptor
    arch: ArchSku


_WORDS = {"input": "input", "input_padding": "input_padding", "importance": "importance", "output": "output"}
_CPU_LANES, _THREADS = 16, 64
_SEARCH_OPERATIONS = 1000  # for each weight, roughly: a grid takes ten times as many, and a plain rule a hundredth


def _encoding_operands(desc: GgufQuantizeDescriptor) -> dict[str, Operand]:
    return {
        "input": Operand(desc.shape, desc.element, "input", False, OperandRules(padded_rows=True)),
        "importance": Operand(desc.shape[-1:], ElementKind.F32, "input", True, OperandRules("scale")),
        **weight_operands(WEIGHT_FORMATS[desc.format], desc.shape, "output", codes="output"),
    }


@cache
def _encoder(format: BlockFormat, element: ElementKind, arch: ArchSku) -> tuple[KernelSku, Recipe]:
    guarantee = exact_guarantee(ElementKind.F32).model_copy(update={"max_ulp": None, "max_abs_error": None})
    details = guarantee, "sub_blocks", format.name.lower()
    sku = name_kernel(OpCategory.QUANTIZATION, "gguf_quantize", element, ElementKind.U8, arch, *details)
    options = {"lanes": _CPU_LANES} if arch is ArchSku.CPU else {"threads": _THREADS}
    recipe = Recipe.of("gguf.quantize", job_options(format, element), "sub_blocks", options)
    return sku.model_copy(update={"layout": format.name}), recipe


def _build(problem: _Encoding) -> Program:
    desc, arch = problem
    format, count = WEIGHT_FORMATS[desc.format], prod(desc.shape)
    assert isinstance(format, BlockFormat)
    sku, recipe = _encoder(format, desc.element, arch)
    if not count:
        return Program(sku, [], 0)
    tiles = ceil_div(count // format.longest_run, _CPU_LANES if arch is ArchSku.CPU else _THREADS)
    constants: Constants = {"blocks": count // format.block_size, "width": divisor(desc.shape[-1])}
    return Program(sku, [Launch(recipe, tiles, _WORDS, constants)], count * _SEARCH_OPERATIONS)


def _make_problem(desc: GgufQuantizeDescriptor, context: SelectContext) -> _Encoding:
    return _Encoding(desc, context.arch())


_ENCODERS = tuple(
    Candidate("sub_blocks", backend, "each lane searches for one sub-block's scale", lambda problem: None, _build)
    for backend in (BackendKind.CUDA, BackendKind.CPU)
)
_PROBES = [Probes(every(format=GgufBlockFormat), [{"shape": (7, 768)}])]

GGUF_QUANTIZE = Op(
    "gguf_quantize",
    GgufQuantizePlan,
    _encoding_operands,
    _make_problem,
    lambda desc: _ENCODERS,
    lambda *_: _PROBES,
    Function(("input", "importance")),
)
GGUF_DEQUANTIZE = define_decoding(
    "gguf_dequantize",
    GgufDequantizePlan,
    lambda desc: WEIGHT_FORMATS[desc.format],
    _PROBES,
    Function(("input",), infer=of_blocks),
)
