"""Elementwise functions and their gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, isnan, prod
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, ConfigDict, model_validator

from quantplan.core import scalars
from quantplan.core.accepts import Accepts, default
from quantplan.core.names import UnaryKind, UnaryKindLike
from quantplan.core.op import NO_SECOND_DERIVATIVE, Backward, Fields, Function, Gradient, Op, Probes
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import FloatElement, Model, Shape
from quantplan.core.selection import Candidate, SelectContext
from quantplan.core.sku import PrecisionGuarantee, exact_guarantee
from quantplan.core.vocabulary import ArchSku, OpCategory
from quantplan.interop.devices import Device
from quantplan.interop.elements import TRAITS, ElementKind, arithmetic_of
from quantplan.planning import flat
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import IN_PLACE
from quantplan_kernels.formulas.unary import KINDS, Bound, Parameter

LARGEST_POWER = 2**20  # beyond which the bounds of `powi` would not hold
_STAIRCASES = "sign", "step", "floor", "ceil", "round", "trunc"
_Parameter = Annotated[float, AfterValidator(lambda value: value + 0.0)]  # -0 would equal 0


class Unary(Model):
    """A function, and the tensor that it is applied to."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    kind: Accepts[UnaryKindLike, UnaryKind]
    """The function `f`."""
    element: FloatElement
    """The type of every operand."""
    shape: Shape
    """That of every operand."""
    params: Accepts[Sequence[float] | None, tuple[_Parameter, ...] | None] = default(None)
    """The kind's constants, such as a slope; by default PyTorch's. Other values need no other kernel."""

    @model_validator(mode="after")
    def _check_params(self) -> Self:
        expected = KINDS[self.kind].parameters
        given = self._default("params", tuple(float(one.default) for one in expected if one.default is not None))
        if len(given) != len(expected):
            names = ", ".join(one.name for one in expected)
            raise ValueError(f"{self.kind} takes {f'params ({names})' if names else 'no params'}, got {given}")
        for parameter, value, last in zip(expected, given, (-inf, *given), strict=False):
            if need := _unmet_need(parameter, value, last, self.element):
                raise ValueError(f"the {parameter.name} of {self.kind} must be {need}, got {value}")
        return self


def _unmet_need(parameter: Parameter, value: float, last: float, element: ElementKind) -> str | None:
    arithmetic = arithmetic_of(element)
    match parameter.domain:
        case _ if isnan(value):
            return "a number"
        case "finite" if abs(value) > float(np.finfo(TRAITS[arithmetic].dtype).max):
            return f"finite in {arithmetic}"
        case "not negative" if value < 0:
            return "at least 0"
        case "not below the last" if value < last:
            return f"at least {last}"
        case "whole" if abs(value) > LARGEST_POWER or value % 1:
            return f"an integer within ±{LARGEST_POWER}"
    return None


class UnaryDescriptor(Unary, Descriptor["UnaryPlan"]):
    """`y = f(x)`."""


class UnaryBackwardDescriptor(Unary, Descriptor["UnaryBackwardPlan"]):
    """`dx = dy * f'(x)`."""


@dataclass(kw_only=True, slots=True)
class UnaryArgs:
    """`y` may be `x`."""

    x: Any
    """The floats."""
    y: Any
    """Gets `f(x)`."""


@dataclass(kw_only=True, slots=True)
class UnaryBackwardArgs:
    """The plan's `operands` say whether it needs the forward op's `x` or its `y`; a spare one is ignored.

    `dx` may be any of the others.
    """

    dy: Any
    """The gradient of `y`."""
    x: Any = None
    """The forward op's input."""
    y: Any = None
    """Its output."""
    dx: Any
    """Gets the gradient of `x`."""


def guarantee(bound: Bound, element: ElementKind) -> PrecisionGuarantee:
    """A row's bound, for one element type."""
    epsilon = float(np.finfo(TRAITS[arithmetic_of(element)].dtype).eps)
    claims = {
        "bit_exact_across_backends": bound.ulp == 0,
        "max_ulp": min(bound.ulp, 1) if TRAITS[element].bits == 16 else bound.ulp,
        "max_abs_error": bound.epsilons * epsilon,
    }
    return exact_guarantee(element).model_copy(update=claims)


def _operand_names(kind: UnaryKind, backward: bool) -> tuple[str, ...]:
    """The inputs, then the output."""
    return (*filter(None, ("dy", KINDS[kind].saves, "dx")),) if backward else ("x", "y")


@cache
def _kernel(kind: UnaryKind, element: ElementKind, backward: bool, arch: ArchSku) -> tuple[KernelOp, Job]:
    """A function counts as one operation."""
    row = KINDS[kind]
    name, bound = (f"{kind}_backward", row.gradient_bound) if backward else (kind.value, row.forward_bound)
    op = KernelOp(name, element, None, arch, guarantee(bound, element), (), 1 + backward, OpCategory.UNARY_ELEMENTWISE)
    options = {"kind": kind.value, "element": element.value, "backward": backward}
    return op, Job("unary.mapping", options, words(*_operand_names(kind, backward)), TRAITS[element].bits)


def _candidates(desc: Unary) -> Sequence[Candidate[flat.FlatProblem]]:
    if isinstance(desc, UnaryDescriptor) or KINDS[desc.kind].gradient:
        return flat.CANDIDATES
    return [one._replace(objection=lambda _: f"{desc.kind} has no gradient kernel") for one in flat.CANDIDATES]


class UnaryPlan(Plan[UnaryDescriptor, UnaryArgs]):
    """A function of each element."""


class UnaryBackwardPlan(Plan[UnaryBackwardDescriptor, UnaryBackwardArgs]):
    """The gradient of `UnaryPlan`."""


def _operands(desc: Unary) -> dict[str, Operand]:
    *inputs, output = _operand_names(desc.kind, isinstance(desc, UnaryBackwardDescriptor))
    operands = dict.fromkeys(inputs, Operand(desc.shape, desc.element, "input", False, IN_PLACE))
    return operands | {output: Operand(desc.shape, desc.element, "output", False, IN_PLACE)}


def _make_problem(desc: Unary, context: SelectContext) -> flat.FlatProblem:
    op, job = _kernel(desc.kind, desc.element, isinstance(desc, UnaryBackwardDescriptor), context.arch())
    bits = (scalars.bits(value, arithmetic_of(desc.element)) for value in desc.params or ())
    return flat.FlatProblem(op, job, prod(desc.shape), {f"parameter{i}": word for i, word in enumerate(bits)})


def _probes(element: ElementKind, device: Device) -> Iterator[Probes]:
    for kind, row in KINDS.items():
        params = tuple(3 if one.default is None else one.default for one in row.parameters)
        yield Probes([{"kind": kind, "params": params}], [{"shape": (2**16,)}])


def _saves(fields: Fields, inputs: Fields) -> tuple[str, ...]:
    row = KINDS[UnaryKind(fields["kind"])]
    return (row.saves,) if row.saves else ()


def _gradient(backward: Backward) -> Fields:
    kind, dy = UnaryKind(backward.fields["kind"]), backward.dy
    if kind in _STAIRCASES:
        return {"x": backward.zeros_like(dy)}
    return {"x": dy if kind == "frac" else backward.call(UNARY_BACKWARD, {"dy": dy, **backward.saved}, backward.fields)}


_SHARED = _operands, _make_problem, _candidates, _probes
UNARY = Op("unary", UnaryPlan, *_SHARED, Function(("x",), ("y",), gradient=Gradient(_gradient, _saves, diagonal=True)))
UNARY_BACKWARD = Op(
    "unary_backward",
    UnaryBackwardPlan,
    *_SHARED,
    Function(("dy", "x", "y"), ("dx",), gradient=NO_SECOND_DERIVATIVE),
    spare=("x", "y"),
)
