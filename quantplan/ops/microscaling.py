"""MXFP8, MXFP4 and NVFP4: short groups along the last axis, with one byte of scale each."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import model_validator

from quantplan.elements import TRAITS, ElementKind
from quantplan.models import AnyCase, FloatElement, Model, Shape
from quantplan.operands import Leeway, Operand, Role
from quantplan.ops import mapping, scaling
from quantplan.ops.granularity import Blocks, ceil_div, cut
from quantplan.ops.jobs import Job, Op, words
from quantplan.ops.quantization import check_packable, codes_operand, optional_float
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Setting
from quantplan.sku import exact_guarantee
from quantplan.vocabulary import ArchSku

__all__ = [
    "MxDequantizeArgs",
    "MxDequantizeDescriptor",
    "MxDequantizePlan",
    "MxQuantizeArgs",
    "MxQuantizeDescriptor",
    "MxQuantizePlan",
]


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


class Microscaling(Model):
    format: Annotated[Literal["mxfp8", "mxfp4", "nvfp4"], AnyCase]
    element: FloatElement
    shape: Shape
    scale_rounding: Annotated[Literal["floor", "rceil"], AnyCase] | None = None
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


class MxQuantizeDescriptor(Microscaling, Descriptor["MxQuantizePlan"]):
    """Floats to a microscaling format. The last group of a row may be short."""


class MxDequantizeDescriptor(Microscaling, Descriptor["MxDequantizePlan"]):
    """A microscaling format to floats. `element` and `shape` are those of the output."""


@dataclass(kw_only=True, slots=True)
class _Args:
    input: Any
    scale: Any
    global_scale: Any = None
    output: Any


@dataclass(kw_only=True, slots=True)
class MxQuantizeArgs(_Args):
    """`scale` and `output` are written. `global_scale`, which is for NVFP4, is read."""


@dataclass(kw_only=True, slots=True)
class MxDequantizeArgs(_Args):
    """`input` holds the codes."""


@cache
def _kernel(format: str, element: ElementKind, rounding: str | None, arch: ArchSku, *, encodes: bool) -> tuple[Op, Job]:
    name, (group_size, codes, _, _) = "quantize" if encodes else "dequantize", _FORMATS[format]
    options = {"format": format, "element": element.value} | ({"scale_rounding": rounding} if encodes else {})
    bits = TRAITS[element].bits, TRAITS[codes].bits
    operands = words("input", "scale", "output", numbers=("global_scale",))
    stored = ElementKind.U8 if codes is ElementKind.U4 else codes
    op = Op(f"mx_{name}", element, stored, arch, exact_guarantee(ElementKind.F32), (format, rounding), 1 + 2 * encodes)
    return op, Job(
        f"microscaling.{name}", options, operands, *(bits if encodes else bits[::-1]), longest_run=group_size
    )


def mx_operands(format: str, shape: tuple[int, ...], role: Role) -> tuple[Operand, Operand]:
    """The codes and their scales."""
    group_size, codes, scale, _ = _FORMATS[format]
    leeway = Leeway(unit_axes=True, other_dtype="float8_e8m0fnu" if scale is ElementKind.U8 else None)
    scales = Operand((*shape[:-1], ceil_div(shape[-1], group_size)), scale, role, False, leeway)
    return codes_operand(shape, codes, role), scales


def _layout(desc: Microscaling, role: Role) -> tuple[Operand, dict[str, Operand], Blocks]:
    """The codes, the scales and the blocks."""
    codes, scale = mx_operands(desc.format, desc.shape, role)
    scales = {"scale": scale} | ({"global_scale": _GLOBAL_SCALE} if desc.format == "nvfp4" else {})
    return codes, scales, cut(1, prod(desc.shape[:-1]), desc.shape[-1], 1, _FORMATS[desc.format].group_size)


class MxQuantizePlan(Plan[MxQuantizeDescriptor, MxQuantizeArgs]):
    """Floats to their scales and their codes."""

    _candidates = tuple(one for one in scaling.CANDIDATES if one.variant not in ("cluster", "columns", "two_pass"))

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], scaling.ScalingProblem]:
        desc, arch = self.descriptor, setting.arch(_FORMATS[self.descriptor.format].arch)
        codes, scales, blocks = _layout(desc, "output")
        op, job = _kernel(desc.format, desc.element, desc.scale_rounding, arch, encodes=True)
        operands = {"input": Operand(desc.shape, desc.element, "input"), **scales, "output": codes}
        return operands, scaling.ScalingProblem(op, setting, job, blocks, {})


class MxDequantizePlan(Plan[MxDequantizeDescriptor, MxDequantizeArgs]):
    """Codes and their scales to floats."""

    _candidates = tuple(one for one in mapping.CANDIDATES if one.variant not in ("tensor", "columns"))

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], mapping.MappingProblem]:
        desc, arch = self.descriptor, setting.arch(_FORMATS[self.descriptor.format].arch)
        codes, scales, blocks = _layout(desc, "input")
        op, job = _kernel(desc.format, desc.element, None, arch, encodes=False)
        operands = {"input": codes, **scales, "output": Operand(desc.shape, desc.element, "output")}
        return operands, mapping.MappingProblem(op, job, blocks, {})
