"""A GEMM as its candidates take it, and what each of them can promise."""

from functools import cache
from typing import NamedTuple

from quantplan.core.selection import SelectContext
from quantplan.core.sku import KernelSku, PrecisionGuarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory
from quantplan.interop.elements import ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan_kernels.formats.weights.format import WeightFormat

_ROUNDING = {ElementKind.F16: 2**-11, ElementKind.BF16: 2**-8, ElementKind.F32: 0}
_F32_SUMS = 1e-4  # for chains of up to 1,600 additions that round to nearest
_TENSOR_CORE_SUMS = 4.5e-4  # tensor cores truncate, once for each 16 terms


class GemmProblem(NamedTuple):
    format: WeightFormat
    element: ElementKind
    m: int
    n: int
    k: int
    context: SelectContext

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    def tiles(self, rows: int, tokens: int) -> int:
        return ceil_div(self.n, rows) * ceil_div(self.m, tokens)

    def sku(
        self, variant: str, backend: BackendKind, *details: str, weight_roundings: int = 0, arch: ArchSku = ArchSku.SM80
    ) -> KernelSku:
        """`weight_roundings` bounds a weight's error, in roundings to `element`, on its way into the tensor cores."""
        family, format, arch = self.format.family, self.format.name, self.context.arch(arch)
        return _sku(family, format, self.element, arch, backend, variant, details, weight_roundings)


def wrong_element(problem: GemmProblem) -> str | None:
    return None if problem.element in _ROUNDING else f"products are in f16, bf16 or f32, not {problem.element}"


@cache
def _sku(
    family: str,
    format: str,
    element: ElementKind,
    arch: ArchSku,
    backend: BackendKind,
    variant: str,
    details: tuple[str, ...],
    weight_roundings: int,
) -> KernelSku:
    error = (weight_roundings + 1) * _ROUNDING[element] + (_TENSOR_CORE_SUMS if weight_roundings else _F32_SUMS)
    guarantee = PrecisionGuarantee(
        math_precision=MathPrecision(element if weight_roundings else ElementKind.F32),
        accumulator=ElementKind.F32,
        bit_stable_on_same_hardware=True,
        deterministic=True,
        bit_exact_across_backends=False,
        max_ulp=None,
        max_abs_error=None,
        max_relative_error=round(error + 4e-6, 5),
    )
    sku = name_kernel(
        OpCategory.GEMM, f"{family}_gemm", element, None, arch, guarantee, variant, format.lower(), *details
    )
    return sku.model_copy(update={"layout": format, "epilogue": "bias", "backend": backend})
