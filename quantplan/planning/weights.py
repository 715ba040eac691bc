"""What the plans on packed weights share: how a kernel is told the format, and the launch that decodes it."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from math import prod
from typing import Any, Literal, NamedTuple

from quantplan.core.op import Function, Op, Probes
from quantplan.core.operands import Operand, OperandRules, Role
from quantplan.core.selection import Candidate, Program, SelectContext
from quantplan.core.sku import KernelSku, exact_guarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.planning import flat
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.cache import versions
from quantplan.runtime.launch import Divisor, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.format import Plane, WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS


def weight_operands(
    format: WeightFormat, shape: tuple[int, ...], role: Role, codes: str = "weight"
) -> dict[str, Operand]:
    """The planes of weights in `shape`, which may come in any other. The first goes by the name `codes`."""

    def operand(plane: Plane, holds: Literal["data", "scale"]) -> Operand:
        *rows, width = (prod(shape),) if plane.flat else shape
        stored = *rows, ceil_div(width, plane.weights) * plane.items
        return Operand(stored, ElementKind(plane.element), role, False, OperandRules(holds, any_shape=True))

    first, *others = format.planes
    return {codes: operand(first, "data"), **{plane.name: operand(plane, "scale") for plane in others}}


def plane_words(format: WeightFormat, codes: str = "weight") -> dict[str, str]:
    """The format's arrays, as `Launch` takes operands."""
    return words(*(plane.name for plane in format.planes), numbers=format.operands) | {"weight": codes}


def format_arguments(format: WeightFormat, first: int = 0) -> dict[str, int | Divisor]:
    return {**format.arguments(first), **{name: divisor(value) for name, value in format.divisors().items()}}


def job_options(format: WeightFormat, element: ElementKind) -> dict[str, Any]:
    tables = re.sub(r"\W", "_", f"gguf{versions(('gguf',)).get('gguf')}") if format.code_books else None
    return {"format": format.name, "element": element.value, "tables": tables}


@cache
def _decoder(name: str, element: ElementKind, arch: ArchSku, job: str = "dequantize") -> tuple[Recipe, flat.Tiling]:
    tiling = flat.Tiling(64) if arch is ArchSku.CPU else flat.Tiling(128 // TRAITS[element].bits, 128, 4)
    return Recipe.of(f"weights.{job}", job_options(WEIGHT_FORMATS[name], element), "flat", tiling.options()), tiling


def decode(
    format: WeightFormat, element: ElementKind, arch: ArchSku, weights: range, operands: Mapping[str, str]
) -> Launch:
    """The launch that decodes a range of weights. `operands` says which words are the planes and `output`."""
    recipe, tiling = _decoder(format.name, element, arch)
    work, constants = tiling.walk(len(weights))
    return Launch(recipe, work, operands, constants | format_arguments(format, weights.start))


def decode_columns(
    format: WeightFormat,
    element: ElementKind,
    arch: ArchSku,
    shape: tuple[int, int],
    columns: range,
    operands: Mapping[str, str],
) -> Launch:
    """The same for some columns of every row."""
    recipe, tiling = _decoder(format.name, element, arch, "dequantize_columns")
    work, constants = tiling.walk(shape[0] * len(columns))
    constants |= {
        "first_column": columns.start,
        "width": divisor(len(columns)),
        "weight_padding": shape[1] - len(columns),
    }
    return Launch(recipe, work, operands, constants | format_arguments(format))


class Decoding(NamedTuple):
    format: WeightFormat
    element: ElementKind
    weights: int
    arch: ArchSku


@cache
def _decoding_sku(format: WeightFormat, element: ElementKind, arch: ArchSku) -> KernelSku:
    guarantee, op = exact_guarantee(ElementKind.F32), f"{format.family}_dequantize"
    sku = name_kernel(OpCategory.QUANTIZATION, op, element, None, arch, guarantee, "flat", format.name.lower())
    return sku.model_copy(update={"layout": format.name})


def _build(problem: Decoding) -> Program:
    format, element, count, arch = problem
    launch = decode(format, element, arch, range(count), plane_words(format, "input") | {"output": "output"})
    return Program(_decoding_sku(format, element, arch), [launch] if count else [], 2 * count)


_DECODERS = tuple(
    Candidate("flat", backend, "each vector of the output decodes its own run", lambda problem: None, _build)
    for backend in (BackendKind.CUDA, BackendKind.CPU)
)


def define_decoding(
    name: str, plan: type[Any], format_of: Callable[[Any], WeightFormat], probes: list[Probes], function: Function
) -> Op:
    """The op that decodes a weight format, whose descriptor has an `element` and a `shape`."""

    def operands(desc: Any) -> dict[str, Operand]:
        planes = weight_operands(format_of(desc), desc.shape, "input", codes="input")
        return planes | {"output": Operand(desc.shape, desc.element, "output")}

    def make_problem(desc: Any, context: SelectContext) -> Decoding:
        return Decoding(format_of(desc), desc.element, prod(desc.shape), context.arch())

    return Op(name, plan, operands, make_problem, lambda desc: _DECODERS, lambda *_: probes, function)
