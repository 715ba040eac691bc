"""Gated activations and their gradients."""

from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import ConfigDict, Field, model_validator

from quantplan.core import scalars
from quantplan.core.accepts import Accepts
from quantplan.core.op import NO_SECOND_DERIVATIVE, Backward, Fields, Function, Gradient, Op, Probes, every
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase, FloatElement, Integer, Model, Shape, Since
from quantplan.core.selection import Candidate, Program, SelectContext
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory, Term
from quantplan.interop.elements import TRAITS, ElementKind, arithmetic_of
from quantplan.ops.unary import guarantee
from quantplan.planning import flat
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import IN_PLACE
from quantplan.runtime.launch import Constants, divisor
from quantplan_kernels.formulas.activations import ALPHA_RANGE
from quantplan_kernels.formulas.unary import GATES, Bound


class GatedActivationKind(Term):
    """The gate `g`: sigmoid, relu, silu, gelu or gelu_tanh; or gpt-oss's SwiGLU, which clamps both halves."""

    GLU = "glu"
    REGLU = "reglu"
    SWIGLU = "swiglu"
    GEGLU = "geglu"
    GEGLU_TANH = "geglu_tanh"
    SWIGLU_CLAMPED = "swiglu_clamped"


GatedKindLike: TypeAlias = (
    GatedActivationKind | Literal["glu", "reglu", "swiglu", "geglu", "geglu_tanh", "swiglu_clamped"]
)
GatePlace: TypeAlias = Literal["second", "first", "even"]
Alpha: TypeAlias = Annotated[float | None, Field(ge=ALPHA_RANGE[0], le=ALPHA_RANGE[1])]
Limit: TypeAlias = Annotated[float | None, Field(gt=0)]


class GatedActivation(Model):
    """A gate, and a tensor `x` whose halves along `axis` are `a` and `b`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    kind: Accepts[GatedKindLike, GatedActivationKind]
    """The gate `g`."""
    element: FloatElement
    """The type of every operand."""
    shape: Shape
    """That of `x`."""
    axis: Integer = -1
    """The axis that is split. It must be even."""
    gate: Annotated[GatePlace, AnyCase, Since("0.2")] = "second"
    """Where `b` lies along `axis`: in the second half, in the first, or at the even indices."""
    alpha: Annotated[Alpha, Since("0.2")] = None
    """For `swiglu_clamped`, whose gate is `b * sigmoid(alpha * b)`. By default 1.702."""
    limit: Annotated[Limit, Since("0.2")] = None
    """For `swiglu_clamped`: `b` is kept below it, and `a` within ± it before 1 is added. By default 7."""

    @model_validator(mode="after")
    def _check_axis(self) -> Self:
        if not -len(self.shape) <= self.axis < len(self.shape):
            raise ValueError(f"shape {self.shape} has no axis {self.axis}")
        if self.shape[self.axis] % 2:
            raise ValueError(f"axis {self.axis} of shape {self.shape} is split in halves, so it must be even")
        return self

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        fill_in_parameters(self, self.kind)
        return self


def fill_in_parameters(desc: Model, kind: GatedActivationKind | None) -> None:
    """Give `alpha` and `limit` the gate's defaults, and refuse them where it has no use for them."""
    defaults = {one.name: one.default for one in GATES[kind].parameters} if kind else {}
    for name in ("alpha", "limit"):
        if value := defaults.get(name):
            desc._default(name, float(value))
        elif getattr(desc, name) is not None:
            raise ValueError(f"{kind or 'a GEMM with no gate'} does not use {name}")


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
    kind: GatedActivationKind
    element: ElementKind
    backward: bool
    arch: ArchSku
    elements: int  # of one half
    width: int  # the halves take turns in memory, this many elements at a time
    gate_first: bool
    parameters: Constants


@cache
def _kernel(
    kind: GatedActivationKind, element: ElementKind, backward: bool, arch: ArchSku, gate_first: bool, paired: bool
) -> tuple[KernelOp, Job]:
    row, halves = GATES[kind], {"a": "x", "b": "x"}
    name, bound, operations, operands = kind.value, row.forward_bound, 2, halves | {"y": "y"}
    if backward:
        name, bound, operations = f"{kind}_backward", Bound(*map(max, bound, row.gradient_bound)), 5
        operands = halves | {"da": "dx", "db": "dx", "dy": "dy"}
    details, bits = ("gate_first",) * gate_first, TRAITS[element].bits
    op = KernelOp(
        name, element, None, arch, guarantee(bound, element), details, operations, OpCategory.GATED_ACTIVATION
    )
    options = {"kind": kind.value, "element": element.value, "backward": backward}
    if paired:
        return op, Job("unary.paired_gating", options, words(*dict.fromkeys(operands.values())), bits)
    return op, Job("unary.gating", options | ({"gate": "first"} if gate_first else {}), operands, bits)


def _tiling(variant: str, problem: _Problem) -> flat.Tiling:
    if variant == "ragged":
        return flat.Tiling(8) if problem.arch is ArchSku.CPU else flat.Tiling(1, 128, 8)
    tiling = flat.vector_tiling(problem.arch, TRAITS[problem.element].bits)
    if variant == "pairs" and problem.backward and tiling.lanes > 2:  # a thread's two neighbouring stores would be slow
        return tiling._replace(lanes=tiling.lanes // 2, steps=2)
    return tiling._replace(steps=1)  # with more steps, a gradient takes 160 registers


def _objection(variant: str, problem: _Problem) -> str | None:
    if variant == "vectors" and problem.width % (lanes := _tiling(variant, problem).lanes):
        return f"a half's run of {problem.width} elements is not whole vectors of {lanes}"
    if variant == "pairs" and not (problem.gate_first and problem.width == 1):
        return "the gates are not every other element"
    return None


def _build(variant: str, problem: _Problem) -> Program:
    kind, element, backward, arch, elements, width, gate_first, parameters = problem
    op, job = _kernel(kind, element, backward, arch, gate_first, variant == "pairs")
    walk, tiling = partial(flat.FlatProblem, op, job, elements), _tiling(variant, problem)
    if variant == "pairs":
        return flat.program(walk(parameters), variant, tiling)
    paddings = {f"{name}_padding": width for name, whole in job.operands.items() if whole in ("x", "dx")}
    constants = {"width": divisor(width or 1), **paddings, **parameters}
    return flat.program(walk(constants), variant, tiling, ragged=variant == "ragged")


_METHODS = {
    "vectors": "no vector passes the end of a run",
    "pairs": "neighbours are parted in registers",
    "ragged": "runs of any length",
}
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
    width = prod(half[desc.axis :][desc.gate == "even" :])
    values = (getattr(desc, one.name) for one in GATES[desc.kind].parameters)
    parameters = {f"parameter{i}": scalars.bits(value, arithmetic_of(desc.element)) for i, value in enumerate(values)}
    gate_first = desc.gate != "second"
    return _Problem(desc.kind, desc.element, backward, context.arch(), prod(half), width, gate_first, parameters)


def _define(name: str, plan: type[Any], function: Function) -> Op:
    settings = every(kind=GatedActivationKind, gate=("second", "first", "even"))
    probes = [Probes(settings, [{"shape": (37, 192)}])]
    return Op(name, plan, _operands, _make_problem, lambda desc: _CANDIDATES, lambda *_: probes, function)


def _gradient(backward: Backward) -> Fields:
    return {"x": backward.call(GATED_ACTIVATION_BACKWARD, {**backward.saved, "dy": backward.dy}, backward.fields)}


GATED_ACTIVATION = _define(
    "gated_activation", GatedActivationPlan, Function(("x",), ("y",), gradient=Gradient(_gradient, lambda *_: ("x",)))
)
GATED_ACTIVATION_BACKWARD = _define(
    "gated_activation_backward",
    GatedActivationBackwardPlan,
    Function(("x", "dy"), ("dx",), gradient=NO_SECOND_DERIVATIVE),
)
