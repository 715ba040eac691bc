"""GPTQ's loop, for any format whose weights are `level * scale + offset`."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from quantplan.core.op import Op, Probes
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import Extent, FloatElement, Integer
from quantplan.core.selection import Candidate, Program
from quantplan.core.sku import KernelSku, exact_guarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, OpCategory
from quantplan.interop.elements import ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Launch
from quantplan_kernels.compile.recipe import Recipe


class GptqDescriptor(Descriptor["GptqPlan"]):
    """Rounds `k` input features in turn, each to the level that best makes up for the errors of those before it."""

    element: FloatElement
    """The type of the floats, which must be f32."""
    n: Extent
    """The outputs of the layer."""
    k: Extent
    """The input features. The work grows as its square, so a wide layer goes in panels of about 128."""
    level_count: Annotated[Integer, Field(ge=2, le=256)] = 16
    """The values that a weight can take."""

    @model_validator(mode="after")
    def _check_element(self) -> Self:
        if self.element is not ElementKind.F32:
            raise ValueError(f"element: expected f32, got {self.element}")
        return self


@dataclass(kw_only=True, slots=True)
class GptqArgs:
    """All are dense. Unless it says otherwise, each is `(k, n)`: the transpose of a layer's weight."""

    input: Any
    """The weights."""
    carried: Any
    """What the errors of earlier panels add to each weight."""
    feedback: Any
    """`(k, k)`: at `[j, i]`, the share of feature `i`'s error that feature `j` takes up. Only `i < j` is read."""
    levels: Any
    """`(level_count,)`, in ascending order."""
    scale: Any
    """Each weight's own factor for the levels."""
    offset: Any
    """What is added to that product."""
    output: Any
    """Gets the rank of each weight's level, as `u8`."""
    error: Any
    """Gets each weight less its rounded value."""


class GptqPlan(Plan[GptqDescriptor, GptqArgs]):
    """Rounding with error feedback."""


class _Problem(NamedTuple):
    desc: GptqDescriptor
    arch: ArchSku


_CPU_LANES = 32
_THREADS = 32  # a thread's work is one long chain, so small CTAs spread a layer over the most SMs
_WORDS = words(*GptqArgs.__dataclass_fields__)


def _operands(desc: GptqDescriptor) -> dict[str, Operand]:
    shape = desc.k, desc.n
    return {
        **dict.fromkeys(["input", "carried", "scale", "offset"], Operand(shape, desc.element, "input")),
        "feedback": Operand((desc.k, desc.k), desc.element, "input"),
        "levels": Operand((desc.level_count,), desc.element, "input"),
        "output": Operand(shape, ElementKind.U8, "output"),
        "error": Operand(shape, desc.element, "output"),
    }


@cache
def _kernel(arch: ArchSku) -> tuple[KernelSku, Recipe]:
    f32, options = ElementKind.F32, {"lanes": _CPU_LANES} if arch is ArchSku.CPU else {"threads": _THREADS}
    sku = name_kernel(OpCategory.QUANTIZATION, "gptq", f32, ElementKind.U8, arch, exact_guarantee(f32), "outputs")
    return sku, Recipe.of("gptq.error_feedback", {}, "outputs", options)


def _build(problem: _Problem) -> Program:
    desc, arch = problem
    (sku, recipe), highest = _kernel(arch), desc.level_count - 1
    constants = {"outputs": desc.n, "features": desc.k, "highest": highest, "bisections": highest.bit_length()}
    launch = Launch(recipe, ceil_div(desc.n, _CPU_LANES if arch is ArchSku.CPU else _THREADS), _WORDS, constants)
    return Program(sku, [launch] if desc.n and desc.k else [], desc.n * desc.k**2)


_CANDIDATES = tuple(
    Candidate("outputs", backend, "each lane rounds the weights of one output", lambda problem: None, _build)
    for backend in (BackendKind.CUDA, BackendKind.CPU)
)

GPTQ = Op(
    "gptq",
    GptqPlan,
    _operands,
    lambda desc, context: _Problem(desc, context.arch()),
    lambda desc: _CANDIDATES,
    lambda *_: [Probes([{}], [{"n": 99, "k": 37, "level_count": 15}])],
)
