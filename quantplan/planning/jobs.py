"""What a family hands to the candidates that several families share. Each is made once and compared by identity."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from quantplan.core.sku import KernelSku, PrecisionGuarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, OpCategory
from quantplan.interop.elements import ElementKind


@dataclass(frozen=True, eq=False)
class Job:
    """A job of `quantplan_kernels`, and what it takes to pick a schedule for it."""

    name: str
    options: Mapping[str, Any]
    operands: Mapping[str, str]  # as in `Launch`
    read_bits: int
    written_bits: int = 0  # of an element's result, if it has one
    inputs: int = 1
    longest_run: int = 2**40  # of elements that are sure to share a scale, where the format fixes that
    in_flight: int = 4  # vectors of each input, for a sweeping thread


@dataclass(frozen=True, eq=False)
class KernelOp:
    """All of a SKU but the schedule."""

    name: str
    element: ElementKind
    aux_element: ElementKind | None
    arch: ArchSku
    guarantee: PrecisionGuarantee
    details: tuple[str | None, ...]
    operations: int  # for each element
    category: OpCategory = OpCategory.QUANTIZATION


@cache
def sku_of(op: KernelOp, variant: str, *stages: str, arch: ArchSku | None = None) -> KernelSku:
    arch, details = arch or op.arch, (*op.details, *stages)
    return name_kernel(op.category, op.name, op.element, op.aux_element, arch, op.guarantee, variant, *details)


def words(*names: str, numbers: tuple[str, ...] = ()) -> dict[str, str]:
    """Operands that a kernel knows by the plan's names. Those among `numbers` may come without an address."""
    return {name: name for name in (*names, *numbers, *(f"{name}_value" for name in numbers))}
