"""What a kernel is and what it promises, and what a caller may ask of the choice."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from quantplan.core.accepts import Accepts, default
from quantplan.core.schema import AnyCase, Element, Integer, Model, StoredElement
from quantplan.core.vocabulary import ArchSku, BackendKind, BackendLike, MathPrecision, OpCategory
from quantplan.interop.elements import ElementKind, arithmetic_of


class PrecisionGuarantee(Model):
    """The tested claims about one kernel's results. A bound that does not apply to the op is `None`."""

    math_precision: MathPrecision
    """The type of the arithmetic."""
    accumulator: Element
    """The type of its sums."""
    bit_stable_on_same_hardware: bool
    """The same operands give the same bits again on the same kind of device, if they are aligned alike."""
    deterministic: bool
    """No result depends on the timing of threads."""
    bit_exact_across_backends: bool
    """The CPU and every GPU give the same bits, any NaN counting as any other."""
    max_ulp: int | None
    """The largest error, in last places of the output. 0 means exactly the rule in the family's spec."""
    max_abs_error: float | None
    """A result may instead be within this distance of the true value."""
    max_relative_error: float | None
    """For a GEMM or another sum: the error as a share of the sum of the terms' magnitudes."""
    bit_stable_at_any_address: bool | None = None
    """For a GEMM: the bits are the same whatever the operands' alignment and row strides."""
    batch_invariant: bool | None = None
    """For a GEMM: a row's bits depend on neither `m` nor the other rows."""


class KernelSku(Model):
    """One kernel, out of a finite set. No extent, range or address is part of it."""

    category: OpCategory
    """The sort of op."""
    op: str
    """Such as `dynamic_quantize` or `gelu_backward`."""
    element: Element
    """The type of the floats."""
    aux_element: StoredElement | None
    """The type of the codes, where there are any."""
    layout: str | None = None
    """The weight format, where there is one."""
    epilogue: str | None = None
    """What a GEMM does to its sums."""
    arch: ArchSku
    """The instructions that the kernel needs."""
    backend: BackendKind
    """Whose kernel does the work."""
    precision_guarantee: PrecisionGuarantee
    """Its tested claims."""
    variant: str
    """The candidate that was chosen, which `PlanPreference.variant` can pin."""
    id: str
    """A readable name, different for any two kernels."""


class PlanPreference(Model):
    """Limits on the choice of kernel. `select` obeys each, or raises `UnsupportedError`."""

    max_workspace_bytes: Annotated[Integer, Field(ge=0)] | None = None
    """A limit on the plan's `workspace_size`."""
    allow_sm90a: bool = True
    """If false, the kernel has only sm_80's instructions, whatever the GPU."""
    prefer_backend: Accepts[BackendLike | None, BackendKind | None] = default(None)
    """Only candidates of this back end."""
    variant: Annotated[str, AnyCase] | None = None
    """Only the candidate that `explain()` calls so."""


def exact_guarantee(element: ElementKind) -> PrecisionGuarantee:
    """The guarantee of a kernel that follows its rule to the bit."""
    arithmetic = arithmetic_of(element)
    return PrecisionGuarantee(
        math_precision=MathPrecision(arithmetic),
        accumulator=arithmetic,
        bit_stable_on_same_hardware=True,
        deterministic=True,
        bit_exact_across_backends=True,
        max_ulp=0,
        max_abs_error=0.0,
        max_relative_error=None,
    )


def loosest(guarantees: Sequence[PrecisionGuarantee]) -> PrecisionGuarantee:
    """What all of a GEMM's kernels keep."""
    widest = max(guarantees, key=lambda one: one.max_relative_error or 0)
    unsteady = any(one.bit_stable_at_any_address is False for one in guarantees)
    return widest.model_copy(update={"bit_stable_at_any_address": False}) if unsteady else widest


def name_kernel(
    category: OpCategory,
    op: str,
    element: ElementKind,
    aux_element: ElementKind | None,
    arch: ArchSku,
    guarantee: PrecisionGuarantee,
    variant: str,
    *details: str | None,
) -> KernelSku:
    """A SKU whose `id` also holds the `details` that set its kernel apart but have no field."""
    return KernelSku(
        category=category,
        op=op,
        element=element,
        aux_element=aux_element,
        arch=arch,
        backend=BackendKind.CPU if arch is ArchSku.CPU else BackendKind.CUDA,
        precision_guarantee=guarantee,
        variant=variant,
        id=".".join(filter(None, (op, element, aux_element, *details, variant, arch))),
    )
