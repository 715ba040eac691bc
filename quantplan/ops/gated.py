"""Gated activations and their gradients."""

from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import model_validator

from quantplan.core.accepts import Accepts
from quantplan.core.op import NO_SECOND_DERIVATIVE, Backward, Fields, Function, Gradient, Op, Probes, every
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import FloatElement, Integer, Model, Shape
from quantplan.core.selection import Candidate, Program, SelectContext
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory, Term
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.unary import guarantee
from quantplan.planning import flat
from quantplan.planning.jobs import Job, KernelOp
from quantplan.planning.quantization import IN_PLACE
from quantplan.runtime.launch import divisor
from quantplan_kernels.formulas.unary import GATES, Bound


class GatedActivationKind(Term):
    """The gate `g`: sigmoid, relu, silu or gelu."""

    GLU = "glu"
    REGLU = "reglu"
    SWIGLU = "swiglu"
    GEGLU = "geglu"


GatedKindLike: TypeAlias = GatedActivationKind | Literal["glu", "reglu", "swiglu", "geglu"]


class GatedActivation(Model):
    """A gate, and a tensor `x` whose halves along `axis` are `a` and `b`."""

    kind: Accepts[GatedKindLike, GatedActivationKind]
    """The gate `g`."""
    element: FloatElement
    """The type of every operand."""
    shape: Shape
    """That of `x`."""
    axis: Integer = -1
    """The axis that is split. It must be even."""

    @model_validator(mode="after")
    def _check_axis(self) -> Self:
        if not -len(self.shape) <= self.axis < len(self.shape):
            raise ValueError(f"shape {self.shape} has no axis {self.axis}")
        if self.shape[self.axis] % 2:
            raise ValueError(f"axis {self.axis} of shape {self.shape} is split in halves, so it must be even")
        return self


class GatedActivationDescriptor(GatedActivation, Descriptor["GatedActivationPlan"]):
    """`y = a * g(b)`."""


class GatedActivationBackwardDescriptor(GatedActivation, Descriptor["GatedActivationBackwardPlan"]):
    """The halves of `dx` are `dy * g(b)` and `dy * a * g'(b)`."""


@dataclass(kw_only=True, slots=True)
class GatedActivationArgs:
    """`y` has the shape of one half of `x`."""

    x: Any
    """The halves `a` and `b`."""
    y: Any
    """Gets `a * g(b)`."""


@dataclass(kw_only=True, slots=True)
class GatedActivationBackwardArgs:
    """`x` is the forward op's. `dx` may be `x`."""

    dy: Any
    """The gradient of `y`."""
    x: Any
    """The halves `a` and `b`."""
    dx: Any
    """Gets their gradients."""


def _half_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    axis %= len(shape)
    return *shape[:axis], shape[axis] // 2, *shape[axis + 1 :]


class _Problem(NamedTuple):
    walk: flat.FlatProblem  # over one half
    width: int  # the halves take turns in memory, this many elements at a time


@cache
def _kernel(kind: GatedActivationKind, element: ElementKind, backward: bool, arch: ArchSku) -> tuple[KernelOp, Job]:
    row, halves = GATES[kind], {"a": "x", "b": "x"}
    name, bound, operations, operands = kind.value, row.forward_bound, 2, halves | {"y": "y"}
    if backward:
        name, bound, operations = f"{kind}_backward", Bound(*map(max, bound, row.gradient_bound)), 5
        operands = halves | {"da": "dx", "db": "dx", "dy": "dy"}
    op = KernelOp(name, element, None, arch, guarantee(bound, element), (), operations, OpCategory.GATED_ACTIVATION)
    options = {"kind": kind.value, "element": element.value, "backward": backward}
    return op, Job("unary.gating", options, operands, TRAITS[element].bits)


def _tiling(variant: str, walk: flat.FlatProblem) -> flat.Tiling:
    if variant == "vectors":  # with more steps, a gradient takes 160 registers
        return flat.vector_tiling(walk.op.arch, walk.job.read_bits)._replace(steps=1)
    return flat.Tiling(8) if walk.op.arch is ArchSku.CPU else flat.Tiling(1, 128, 8)


def _objection(variant: str, problem: _Problem) -> str | None:
    if variant == "vectors" and problem.width % (lanes := _tiling(variant, problem.walk).lanes):
        return f"a half's run of {problem.width} elements is not whole vectors of {lanes}"
    return None


def _build(variant: str, problem: _Problem) -> Program:
    ragged = variant == "ragged" and problem.walk.op.arch is ArchSku.CPU
    return flat.program(problem.walk, variant, _tiling(variant, problem.walk), ragged=ragged)


_METHODS = {"vectors": "no vector passes the end of a run", "ragged": "runs of any length"}
_CANDIDATES = tuple(
    Candidate(variant, backend, method, partial(_objection, variant), partial(_build, variant))
    for backend in (BackendKind.CUDA, BackendKind.CPU)
    for variant, method in _METHODS.items()
)


class GatedActivationPlan(Plan[GatedActivationDescriptor, GatedActivationArgs]):
    """One half of a tensor times an activation of the other."""


class GatedActivationBackwardPlan(Plan[GatedActivationBackwardDescriptor, GatedActivationBackwardArgs]):
    """The gradient of `GatedActivationPlan`."""


def _operands(desc: GatedActivation) -> dict[str, Operand]:
    element, half = desc.element, _half_shape(desc.shape, desc.axis)
    x = Operand(desc.shape, element, "input", False, IN_PLACE)
    if isinstance(desc, GatedActivationDescriptor):
        return {"x": x, "y": Operand(half, element, "output")}
    return {"dy": Operand(half, element, "input"), "x": x, "dx": replace(x, role="output")}


def _make_problem(desc: GatedActivation, context: SelectContext) -> _Problem:
    half, backward = _half_shape(desc.shape, desc.axis), isinstance(desc, GatedActivationBackwardDescriptor)
    (op, job), width = _kernel(desc.kind, desc.element, backward, context.arch()), prod(half[desc.axis :])
    gaps = {f"{name}_gap": width for name, whole in job.operands.items() if whole in ("x", "dx")}
    return _Problem(flat.FlatProblem(op, job, prod(half), {"width": divisor(width or 1), **gaps}), width)


def _define(name: str, plan: type[Any], function: Function) -> Op:
    probes = [Probes(every(kind=GatedActivationKind), [{"shape": (37, 192)}])]
    return Op(name, plan, _operands, _make_problem, lambda desc: _CANDIDATES, lambda *_: probes, function)


def _gradient(backward: Backward) -> Fields:
    return {"x": backward.call(GATED_ACTIVATION_BACKWARD, {**backward.saved, "dy": backward.dy}, backward.fields)}


GATED_ACTIVATION = _define(
    "gated_activation", GatedActivationPlan, Function(("x",), ("y",), gradient=Gradient(_gradient, lambda _: ("x",)))
)
GATED_ACTIVATION_BACKWARD = _define(
    "gated_activation_backward",
    GatedActivationBackwardPlan,
    Function(("x", "dy"), ("dx",), gradient=NO_SECOND_DERIVATIVE),
)
