"""A GEMM of codes as its candidates take it, and what each of them can promise."""

from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from quantplan.core.selection import Program, SelectContext
from quantplan.core.sku import KernelSku, PrecisionGuarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, MathPrecision, OpCategory
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.problem import ROW_GAPS, token_bucket
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.routing import Routing, Table
from quantplan.runtime.launch import Constants, Launch
from quantplan_kernels.compile.recipe import Recipe

GROUP = 128
NUMBERS = "activation_scale", "weight_scale", "activation_zero_point"  # where there is one, it may be a Python number

_OPERANDS = words("activation", "weight", "bias", "output", numbers=NUMBERS) | ROW_GAPS
_ROUNDING = {ElementKind.F16: 2**-11, ElementKind.BF16: 2**-8, ElementKind.F32: 0}
_EPILOGUE = 2**-22  # three roundings to f32


class Sums(Enum):
    """Where FP8 products are added up: the type that they are multiplied in, and the error that this allows."""

    IN_F32 = MathPrecision.F32, 1e-4  # chains of up to 1,600 additions that round to nearest
    F16_TENSOR_CORES = MathPrecision.F16, 1e-4  # 128 terms, each cut to 24 bits, and then f32
    FP8_TENSOR_CORES = MathPrecision.FP8E4M3, 1.8e-2  # 128 terms and 16 partial sums, each cut to 14 bits, and then f32


class ScaledProblem(NamedTuple):
    quantized: ElementKind
    element: ElementKind
    m: int
    n: int
    k: int
    per_token: bool
    per_channel: bool
    grouped: bool
    context: SelectContext
    routing: Routing | None = None

    @property
    def slots(self) -> int:
        """The rows of the output."""
        return self.m * (self.routing.top_k if self.routing else 1)

    @property
    def element_bytes(self) -> int:
        return TRAITS[self.element].dtype.itemsize

    @property
    def bucket(self) -> int:
        """Kernels may depend on `m` only through this, so that a `variable_m` plan can load them all."""
        return token_bucket(self.m)

    @property
    def is_fp8(self) -> bool:
        return self.quantized is ElementKind.FP8E4M3

    @property
    def exact(self) -> bool:
        """Whether a whole row's sum is an integer."""
        return not (self.is_fp8 or self.grouped)

    @property
    def on_hopper(self) -> bool:
        return self.context.has_sm90 and self.context.device.sm == 90

    def launch(
        self, schedule: str, options: dict[str, Any], work: int, own: Constants, table: Table | None = None, **how: Any
    ) -> Launch:
        """Of the job on a schedule, which has constants of its `own`."""
        job = {"quantized": self.quantized.value, "element": self.element.value, "scales": "grouped" * self.grouped}
        sizes = {"m": self.m, "n": self.n, "k": self.k, "groups": ceil_div(self.k, GROUP)}
        constants = {**sizes, "per_token": int(self.per_token), "per_channel": int(self.per_channel), **own}
        launch = Launch(Recipe.of("scaled_gemm.multiply", job, schedule, options), work, _OPERANDS, constants, **how)
        return self.routing.told(launch, table) if self.routing else launch

    def table(self, tokens: int) -> Table | None:
        """Where slots are grouped by expert."""
        return Table(self.routing, self.bucket * self.routing.top_k, tokens) if self.routing else None

    def program(self, sku: KernelSku, launch: Launch, table: Table | None = None) -> Program:
        grouping = (
            table.rounds(self.slots, self.n, self.element_bytes, self.context.device.sm_count, launch.pdl)
            if table
            else ()
        )
        launches = [*grouping, launch] if self.m and self.n else []
        return Program(sku, launches, 2 * self.slots * self.n * self.k, table.nbytes if table else 0)

    def sku(self, variant: str, sums: Sums, *details: str, arch: ArchSku = ArchSku.SM80) -> KernelSku:
        details = *details, "experts" * bool(self.routing)
        return _sku(self.quantized, self.element, self.grouped, self.context.arch(arch), variant, sums, details)


def wrong_element(problem: ScaledProblem) -> str | None:
    return None if problem.element in _ROUNDING else f"products are in f16, bf16 or f32, not {problem.element}"


@cache
def _sku(
    quantized: ElementKind,
    element: ElementKind,
    grouped: bool,
    arch: ArchSku,
    variant: str,
    sums: Sums,
    details: tuple[str, ...],
) -> KernelSku:
    is_s8 = quantized is ElementKind.S8
    exact, (precision, error) = is_s8 and not grouped, (Sums.IN_F32 if is_s8 else sums).value
    guarantee = PrecisionGuarantee(
        math_precision=MathPrecision.S8 if is_s8 else precision,
        accumulator=ElementKind.I32 if exact else ElementKind.F32,
        bit_stable_on_same_hardware=True,
        deterministic=True,
        bit_exact_across_backends=exact,
        max_ulp=0 if exact else None,
        max_abs_error=0.0 if exact else None,
        max_relative_error=round(_ROUNDING[element] + _EPILOGUE + (0 if exact else error) + 5e-8, 7),
        bit_stable_at_any_address=is_s8 or arch is ArchSku.CPU or variant.endswith("mma"),
    )
    details = "grouped" * grouped, *details
    sku = name_kernel(OpCategory.GEMM, "scaled_gemm", element, quantized, arch, guarantee, variant, *details)
    return sku.model_copy(update={"epilogue": "scale_bias"})
