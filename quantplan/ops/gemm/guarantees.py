"""A GEMM's SKU, with the guarantee that follows from how its candidate does the arithmetic."""

from enum import Enum
from functools import cache
from typing import NamedTuple

from quantplan.core.sku import KernelSku, PrecisionGuarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.problem import GemmProblem

UNIT_ROUNDOFF = {ElementKind.F16: 2**-11, ElementKind.BF16: 2**-8, ElementKind.F32: 0}

_F32_SUMS = 1e-4  # for chains of up to 1,600 additions that round to nearest
_TENSOR_CORE_SUMS = 4.5e-4  # tensor cores truncate, once for each 16 terms
_SCALING = 2**-22  # three roundings to f32
_GATE = 2**-20  # its formula in f32


class Fp8Sums(Enum):
    """Where FP8 products are added up: the type that they are multiplied in, and the error that this allows."""

    IN_F32 = MathPrecision.F32, _F32_SUMS
    F16_TENSOR_CORES = MathPrecision.F16, _F32_SUMS  # 128 terms, each cut to 24 bits, and then f32
    TENSOR_CORES = MathPrecision.FP8E4M3, 1.8e-2  # 128 terms and 16 partial sums, each cut to 14 bits, and then f32
    LONG_TENSOR_CORES = MathPrecision.FP8E4M3, 3.6e-2  # twice as many of each


class Kernel(NamedTuple):
    """What a candidate says of the kernel that it has chosen."""

    variant: str
    details: tuple[str, ...] = ()  # that set it apart in the SKU's `id`
    arch: ArchSku = ArchSku.SM80
    weight_roundings: int = 0  # a bound on a weight's error, in roundings to `element`, with float activations
    fp8_sums: Fp8Sums = Fp8Sums.IN_F32
    backend: BackendKind | None = None  # if it is a library's


def sku_of(problem: GemmProblem, kernel: Kernel) -> KernelSku:
    details = (
        "grouped" * problem.blockwise,
        *kernel.details,
        "transposed" * problem.transposed,
        "experts" * bool(problem.routing),
    )
    kernel = kernel._replace(details=details, arch=problem.context.arch(kernel.arch))
    family, layout = (problem.format.family, problem.format.name) if problem.format else ("scaled", None)
    sku = _linear_sku(family, layout, problem.element, problem.quantized, problem.is_exact, kernel)
    sku = with_gate(sku, problem.gate.kind, is_fused=True) if problem.gate else sku
    return with_sum(sku, is_fused=True) if problem.sums_experts else sku


@cache
def _linear_sku(
    family: str, layout: str | None, element: ElementKind, quantized: ElementKind | None, is_exact: bool, kernel: Kernel
) -> KernelSku:
    unit, roundings, is_s8 = UNIT_ROUNDOFF[element], kernel.weight_roundings, quantized is ElementKind.S8
    if quantized:
        precision, sums = (MathPrecision.S8, 0 if is_exact else _F32_SUMS) if is_s8 else kernel.fp8_sums.value
        error = round(unit + _SCALING + sums + 5e-8, 7)
    else:
        precision = MathPrecision(element if roundings else ElementKind.F32)
        error = round((roundings + 1) * unit + (_TENSOR_CORE_SUMS if roundings else _F32_SUMS) + 4e-6, 5)
    # A loop for misaligned operands keeps the order of sums in the CPU's dots of codes and the GPU's dots of floats.
    sum_order_ignores_alignment = (
        kernel.arch is ArchSku.CPU if quantized else kernel.variant == "dot" and kernel.arch is not ArchSku.CPU
    )
    guarantee = PrecisionGuarantee(
        math_precision=precision,
        accumulator=ElementKind.I32 if is_exact else ElementKind.F32,
        bit_stable_on_same_hardware=True,
        deterministic=True,
        bit_exact_across_backends=is_exact,
        max_ulp=0 if is_exact else None,
        max_abs_error=0.0 if is_exact else None,
        max_relative_error=error,
        bit_stable_at_any_address=is_s8 or kernel.variant.endswith("mma") or sum_order_ignores_alignment,
        batch_invariant=is_exact,
    )
    details = layout and layout.lower(), *kernel.details
    sku = name_kernel(
        OpCategory.GEMM, f"{family}_gemm", element, quantized, kernel.arch, guarantee, kernel.variant, *details
    )
    own = {
        "layout": layout,
        "epilogue": "scale_bias" if quantized else "bias",
        "backend": kernel.backend or sku.backend,
    }
    return sku.model_copy(update=own)


@cache
def with_gate(sku: KernelSku, kind: str, is_fused: bool) -> KernelSku:
    """A gate's formula is within a last place, and differs by back end. A pass of its own gets rounded sums."""
    inexact = {"bit_exact_across_backends": False, "max_ulp": None, "max_abs_error": None}
    return _extended(sku, kind, is_fused, 2 * UNIT_ROUNDOFF[sku.element] + _GATE, inexact)


@cache
def with_sum(sku: KernelSku, is_fused: bool) -> KernelSku:
    return _extended(sku, "sum_experts", is_fused, _F32_SUMS, {})


def _extended(sku: KernelSku, step: str, is_fused: bool, error: float, claims: dict[str, bool | None]) -> KernelSku:
    *name, variant, arch = sku.id.split(".")
    error += (sku.precision_guarantee.max_relative_error or 0) + (0 if is_fused else UNIT_ROUNDOFF[sku.element])
    guarantee = sku.precision_guarantee.model_copy(update={**claims, "max_relative_error": round(error + 5e-8, 7)})
    name += [step if is_fused else f"then_{step}", variant, arch]
    return sku.model_copy(
        update={"id": ".".join(name), "epilogue": f"{sku.epilogue}_{step}", "precision_guarantee": guarantee}
    )
