"""Gated activations and their gradients."""

from dataclasses import dataclass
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
from quantplan.core.sku import KernelSku, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory, Term
from quantplan.interop.elements import ElementKind
from quantplan.ops.unary import guarantee, vector_tiling
from quantplan.planning.flat import Tiling
from quantplan.planning.quantization import IN_PLACE
from quantplan.runtime.launch import Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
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


class _Kernel(NamedTuple):
    """All that the kernel is specialised on, but for its variant."""

    kind: GatedActivationKind
    element: ElementKind
    backward: bool
    arch: ArchSku


class _Problem(NamedTuple):
    kernel: _Kernel
    elements: int  # in a half
    width: int  # the halves take turns in memory, this many elements at a time


@cache
def _kernel(kernel: _Kernel, variant: str) -> tuple[KernelSku, Recipe, Tiling]:
    kind, element, backward, arch = kernel
    row, on_cpu = GATES[kind], arch is ArchSku.CPU
    op, bound = kind.value, row.forward_bound
    if backward:
        op, bound = f"{kind}_backward", Bound(*map(max, bound, row.gradient_bound))
    sku = name_kernel(OpCategory.GATED_ACTIVATION, op, element, None, arch, guarantee(bound, element), variant)
    if variant == "vectors":
        tiling = vector_tiling(arch, element)._replace(steps=1)  # with more, a gradient takes 160 registers
    else:
        tiling = Tiling(8) if on_cpu else Tiling(1, 128, 8)
    job = {"kind": kind.value, "element": element.value, "backward": backward, "ragged": on_cpu and variant == "ragged"}
    return sku, Recipe.of("unary.gating", job, "flat", tiling.options()), tiling


def _objection(variant: str, problem: _Problem) -> str | None:
    lanes = _kernel(problem.kernel, variant)[2].lanes
    if variant == "vectors" and problem.width % lanes:
        return f"a half's run of {problem.width} elements is not whole vectors of {lanes}"
    return None


def _build(variant: str, problem: _Problem) -> Program:
    kernel, count, width = problem
    sku, recipe, tiling = _kernel(kernel, variant)
    halves = {"a": "x", "b": "x"} | ({"da": "dx", "db": "dx"} if kernel.backward else {})
    dense = "dy" if kernel.backward else "y"
    work, constants = tiling.walk(count)
    constants |= {"width": divisor(width or 1)} | {f"{name}_gap": width for name in halves}
    launch = Launch(recipe, work, halves | {dense: dense}, constants)
    return Program(sku, [launch] if count else [], count * (5 if kernel.backward else 2))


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
    return {
        "dy": Operand(half, element, "input"),
        "x": x,
        "dx": Operand(desc.shape, element, "output", False, IN_PLACE),
    }


def _make_problem(desc: GatedActivation, context: SelectContext) -> _Problem:
    half, backward = _half_shape(desc.shape, desc.axis), isinstance(desc, GatedActivationBackwardDescriptor)
    return _Problem(_Kernel(desc.kind, desc.element, backward, context.arch()), prod(half), prod(half[desc.axis :]))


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
