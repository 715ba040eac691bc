"""MXFP8, MXFP4 and NVFP4: short groups along the last axis, with one byte of scale each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias, get_args

from pydantic import model_validator

from quantplan.core.moved import GrownArgs
from quantplan.core.op import Fields, Function, Gradient, Like, Op, Probes, every, of_floats
from quantplan.core.operands import Operand, Role
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase, FloatElement, Model, Shape
from quantplan.core.selection import Candidate, SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import ArchSku
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.planning import elementwise, scaling
from quantplan.planning.granularity import ceil_div, cut
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import (
    SCALE,
    STRIDED,
    STRIDED_INPUT,
    Rounded,
    Rounding,
    check_packable,
    codes_operand,
    is_stochastic,
    optional_float,
    row_width,
    seed_operand,
    unpacked,
    with_seed,
)

MxFormat: TypeAlias = Literal["mxfp8", "mxfp4", "nvfp4"]
ScaleRounding: TypeAlias = Literal["floor", "rceil"]


class _Format(NamedTuple):
    group_size: int
    codes: ElementKind  # as far as storage goes
    scale: ElementKind
    arch: ArchSku  # that it gains from


_FORMATS = {
    "mxfp8": _Format(32, ElementKind.FP8E4M3, ElementKind.U8, ArchSku.SM89),
    "mxfp4": _Format(32, ElementKind.U4, ElementKind.U8, ArchSku.SM80),
    "nvfp4": _Format(16, ElementKind.U4, ElementKind.FP8E4M3, ArchSku.SM89),
}
_GLOBAL_SCALE = optional_float(1)
_WORDS = STRIDED_INPUT | words("scale", "output", numbers=("global_scale",))


class Microscaling(Model):
    format: Annotated[MxFormat, AnyCase]
    """E4M3 or E2M1 codes under a power of two for each 32; or for NVFP4, E2M1 under an E4M3 scale for each 16."""
    element: FloatElement
    """The type of the floats."""
    shape: Shape
    """That of the floats. Groups run along the last axis."""
    scale_rounding: Annotated[ScaleRounding, AnyCase] | None = None
    """`"floor"` unless given, as in the OCP specification; `"rceil"` never saturates. NVFP4 has neither."""

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if not self.shape:
            raise ValueError(f"shape () has too few axes for {self.format}")
        if _FORMATS[self.format].codes is ElementKind.U4:
            check_packable(self.shape, self.format)
        if self.format != "nvfp4":
            self._default("scale_rounding", "floor")
        elif self.scale_rounding:
            raise ValueError("nvfp4 does not use scale_rounding")
        return self


class MxQuantizeDescriptor(Rounded, Microscaling, Descriptor["MxQuantizePlan"]):
    """The last group of a row may be short."""


class MxFakeQuantizeDescriptor(Microscaling, Descriptor["MxFakeQuantizePlan"]):
    """What `MxQuantize` and then `MxDequantize` give, in one pass."""


class MxDequantizeDescriptor(Microscaling, Descriptor["MxDequantizePlan"]):
    """`element` and `shape` are those of the output."""


@dataclass(kw_only=True, slots=True)
class _Args:
    input: Any
    """The floats, or for `MxDequantize` the codes."""
    scale: Any
    """A byte for each group: its exponent plus 127, or for NVFP4 an E4M3."""
    global_scale: Any = None
    """For NVFP4: multiplies every scale. A number, or one f32; 1 if there is none."""
    output: Any
    """Gets the codes, or for `MxDequantize` the floats."""


@dataclass(kw_only=True, slots=True)
class MxQuantizeArgs(_Args, GrownArgs):
    """`scale` and `output` are written. `global_scale`, which is for NVFP4, is read."""

    seed: Any = None
    """For stochastic rounding: an integer, or one i64 on the device, which a captured graph reads at each replay."""


@dataclass(kw_only=True, slots=True)
class MxFakeQuantizeArgs:
    """No scale is written."""

    input: Any
    """The floats."""
    global_scale: Any = None
    """For NVFP4: multiplies every scale. A number, or one f32; 1 if there is none."""
    output: Any
    """Gets the values that their codes stand for."""


@dataclass(kw_only=True, slots=True)
class MxDequantizeArgs(_Args):
    """`input` holds the codes."""


@cache
def _kernel(
    name: str, format: str, element: ElementKind, rounding: str | None, arch: ArchSku, manner: str | None = None
) -> tuple[KernelOp, Job]:
    encodes, (group_size, codes, _, _) = name != "dequantize", _FORMATS[format]
    options = {"format": format, "element": element.value} | ({"scale_rounding": rounding} if encodes else {})
    read, written = TRAITS[element if encodes else codes].bits, TRAITS[codes if name == "quantize" else element].bits
    operands = _WORDS | (words(numbers=("seed",)) if manner else {})
    options |= {"manner": manner} if manner else {}
    stored, guarantee = ElementKind.U8 if codes is ElementKind.U4 else codes, exact_guarantee(ElementKind.F32)
    op = KernelOp(f"mx_{name}", element, stored, arch, guarantee, (format, rounding, manner), 3 if encodes else 1)
    return op, Job(f"microscaling.{name}", options, operands, read, written, longest_run=group_size)


class MxQuantizePlan(Plan[MxQuantizeDescriptor, MxQuantizeArgs]):
    """Floats to the scales and codes of a microscaling format."""


class MxFakeQuantizePlan(Plan[MxFakeQuantizeDescriptor, MxFakeQuantizeArgs]):
    """Floats to the floats that their codes in a microscaling format stand for."""


class MxDequantizePlan(Plan[MxDequantizeDescriptor, MxDequantizeArgs]):
    """A microscaling format's codes and scales to floats."""


def _operands(desc: Microscaling) -> dict[str, Operand]:
    (group_size, codes, scale, _), shape = _FORMATS[desc.format], desc.shape
    role: Role = "output" if isinstance(desc, MxQuantizeDescriptor) else "input"
    rules = SCALE._replace(other_dtype="float8_e8m0fnu" if scale is ElementKind.U8 else None)
    operands = {
        "input": Operand(shape, desc.element, "input", False, STRIDED),
        "scale": Operand((*shape[:-1], ceil_div(shape[-1], group_size)), scale, role, False, rules),
        **({"global_scale": _GLOBAL_SCALE} if desc.format == "nvfp4" else {}),
        "output": Operand(shape, desc.element, "output"),
    }
    if isinstance(desc, MxFakeQuantizeDescriptor):
        return {name: one for name, one in operands.items() if name != "scale"}
    return operands | {role: codes_operand(shape, codes, role)} | seed_operand(desc)


def _make_problem(
    desc: Microscaling, context: SelectContext
) -> scaling.ScalingProblem | elementwise.ElementwiseProblem:
    format = _FORMATS[desc.format]
    blocks, arch = cut(1, prod(desc.shape[:-1]), desc.shape[-1], 1, format.group_size), context.arch(format.arch)
    if isinstance(desc, MxDequantizeDescriptor):
        op, job = _kernel("dequantize", desc.format, desc.element, None, arch)
        return elementwise.ElementwiseProblem(op, job, blocks, {})
    name, manner = (
        "fake_quantize" if isinstance(desc, MxFakeQuantizeDescriptor) else "quantize",
        "stochastic" if is_stochastic(desc) else None,
    )
    op, job = _kernel(name, desc.format, desc.element, desc.scale_rounding, arch, manner)
    return scaling.ScalingProblem(op, context, job, blocks, row_width(desc.shape))


def _define(name: str, plan: type[Any], candidates: Sequence[Candidate[Any]], function: Function, **manners: Any) -> Op:
    probes = [
        Probes(every(format=_FORMATS, scale_rounding=[None, "rceil"], **manners), every(shape=[(37, 96), (37, 94)]))
    ]
    return Op(name, plan, _operands, _make_problem, lambda desc: candidates, lambda *_: probes, function)


def _of_codes(given: Fields, codes: Like, *others: Like | None) -> Fields:
    return of_floats(given, unpacked(codes, 8 if str(given.get("format")).lower() == "mxfp8" else 4))


_SCALING = [one for one in scaling.CANDIDATES if one.variant not in ("cluster", "columns", "two_pass")]
_OF_FLOATS = Function(("input", "global_scale"), numbers=("global_scale",))

MX_QUANTIZE = _define(
    "mx_quantize",
    MxQuantizePlan,
    _SCALING,
    with_seed(_OF_FLOATS._replace(results=("output", "scale"))),
    rounding=get_args(Rounding),
)
MX_FAKE_QUANTIZE = _define(
    "mx_fake_quantize",
    MxFakeQuantizePlan,
    _SCALING,
    _OF_FLOATS._replace(gradient=Gradient(lambda backward: {"input": backward.dy}, diagonal=True)),
)
MX_DEQUANTIZE = _define(
    "mx_dequantize",
    MxDequantizePlan,
    [one for one in elementwise.CANDIDATES if one.variant in ("runs", "ragged", "gather")],
    Function(("input", "scale", "global_scale"), infer=_of_codes, numbers=("scale", "global_scale")),
)
