"""A GEMM as its candidates take it, and what each of them can promise."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.selection import SelectContext
from quantplan.core.sku import KernelSku, PrecisionGuarantee, name_kernel
from quantplan.core.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.routing import Routing, Table
from quantplan.planning.weights import decode, decode_columns, format_arguments, job_options, plane_words
from quantplan.runtime.launch import Call, Constants, Launch, Panel, Step
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.format import WeightFormat

ROW_GAPS = {"activation_gap": "activation_value", "output_gap": "output_value"}

_ROUNDING = {ElementKind.F16: 2**-11, ElementKind.BF16: 2**-8, ElementKind.F32: 0}
_F32_SUMS = 1e-4  # for chains of up to 1,600 additions that round to nearest
_TENSOR_CORE_SUMS = 4.5e-4  # tensor cores truncate, once for each 16 terms


_FEW_TOKENS = 0, 1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256
_NARROWEST_PANEL = 32  # panels of a multiple of this start on a whole vector of codes and of output
_MOST_PANELS = 4096
_LARGEST_EXTENT = 2**31 - 1
_LONGEST_ROW = 2**22  # so that a CTA's rows are within 2^31 bytes
_MOST_ROW_SCALED = 2**36


def token_bucket(m: int) -> int:
    """`m` rounded up to one of a few values, and past those to one of eight for each doubling."""
    if m <= _FEW_TOKENS[-1]:
        return _FEW_TOKENS[bisect_left(_FEW_TOKENS, m)]
    step = 1 << (m - 1).bit_length() - 4
    return ceil_div(m, step) * step


def token_buckets(most: int) -> Iterator[int]:
    """An `m` in each bucket, up to `most`."""
    m = 0
    while m < most:
        yield m
        m = token_bucket(m + 1)
    yield most


class GemmProblem(NamedTuple):
    format: WeightFormat
    element: ElementKind
    m: int
    n: int
    k: int
    context: SelectContext
    transposed: bool = False
    routing: Routing | None = None

    @property
    def slots(self) -> int:
        """The rows of the output."""
        return self.m * (self.routing.top_k if self.routing else 1)

    @property
    def outputs(self) -> int:
        """For each token."""
        return self.k if self.transposed else self.n

    @property
    def terms(self) -> int:
        """In each sum."""
        return self.n if self.transposed else self.k

    @property
    def raggedness(self) -> str | None:
        return self.format.raggedness(self.k)

    @property
    def reorders(self) -> bool:
        """Whether a call may bring a `column_order`."""
        return self.format.reorders and not self.transposed

    @property
    def on_hopper(self) -> bool:
        return self.context.has_sm90 and self.context.device.sm == 90

    @property
    def bucket(self) -> int:
        """Every `m` in one has the kernels of the largest and no more workspace, so `variable_m` can load them all."""
        return token_bucket(self.m)

    @property
    def most_roundings(self) -> int:
        """How often `select` lets a weight be rounded to `element`. Guarantees only tighten, so no figure may rise."""
        if self.element is ElementKind.F32:
            return 0
        if self.raggedness:
            return int(self.transposed or self.m > (4 if self.k % 8 else 8))
        return 1 if self.transposed or self.m > (128 if self.context.has_sm90 or self.n > 8192 else 64) else 4

    @property
    def can_do_without(self) -> bool:
        """Whether a program written for 0.1 may give it no workspace."""
        few, preference = self.bucket <= (128 if self.context.device.sm else 32), self.context.preference
        confined = preference.max_workspace_bytes is not None or preference.prefer_backend is BackendKind.CUDA
        return not (self.transposed or self.routing) and (few or confined)

    @property
    def room(self) -> int:
        """The bytes of workspace that it may have."""
        limit = self.context.preference.max_workspace_bytes
        return 2**62 if limit is None else limit - (WORKSPACE_ALIGNMENT - 1)

    @property
    def reordered_tokens(self) -> int:
        """How many a library takes at a time, if they may have to be copied into the weight's order first."""
        fitting = self.room // 2 // (self.k * self.element_bytes or 1)
        return max(1, min(self.bucket, fitting)) if self.reorders else 0

    @property
    def reordered_bytes(self) -> int:
        return aligned(self.reordered_tokens * self.k * self.element_bytes)

    @property
    def element_bytes(self) -> int:
        return TRAITS[self.element].dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        return sum(
            self.n * self.k // one.weights * one.items * TRAITS[ElementKind(one.element)].dtype.itemsize
            for one in self.format.planes
        )

    @property
    def operations(self) -> int:
        return 2 * self.slots * self.n * self.k

    def token_tiles(self, tokens: int) -> int:
        """With experts, for a kernel that takes the slots one by one."""
        return self.slots if self.routing else ceil_div(self.m, tokens)

    def tiles(self, rows: int, tokens: int) -> int:
        return ceil_div(self.outputs, rows) * self.token_tiles(tokens)

    def launch(
        self, schedule: str, options: dict[str, Any], work: int, own: Constants, table: Table | None = None, **how: Any
    ) -> Launch:
        """Of the GEMM's job on a schedule, which has constants of its `own`."""
        recipe = Recipe.of("gemm.multiply", job_options(self.format, self.element), schedule, options)
        operands = words("activation", "bias", "output", "workspace") | plane_words(self.format) | ROW_GAPS
        operands |= words("column_order") if self.format.reorders else {}
        constants = {"m": self.m, "n": self.n, "k": self.k, **format_arguments(self.format), **own}
        launch = Launch(recipe, work, operands, constants, **how)
        return self.routing.told(launch, table) if self.routing else launch

    def panels(self, width: int, element: ElementKind, multiply: Callable[[Panel], Call]) -> list[Step]:
        """For each `width` outputs, decoding their weights into the workspace, and a library's GEMM on those."""
        format, _, m, n, k, context, transposed, *_ = self
        operands, steps = plane_words(format) | {"output": "workspace"}, list[Step]()
        for first in range(0, self.outputs, width):
            last = min(self.outputs, first + width)
            if transposed and width < k:
                steps.append(decode_columns(format, element, context.arch(), (n, k), range(first, last), operands))
            else:
                steps.append(
                    decode(format, element, context.arch(), range(first * self.terms, last * self.terms), operands)
                )
            steps.append(
                multiply(Panel(TRAITS[self.element].dtype, m, self.outputs, self.terms, first, last, transposed))
            )
        return steps

    def panel_width(self, most: int) -> int:
        """If even the narrowest is over `most`, `select` finds that the workspace is over its limit."""
        grain = 256 if most >= 256 else _NARROWEST_PANEL * (1 + self.transposed)  # columns decode in vectors of 64
        return self.outputs if most >= self.outputs else min(self.outputs, max(grain, most - most % grain))

    def sku(
        self, variant: str, backend: BackendKind, *details: str, weight_roundings: int = 0, arch: ArchSku = ArchSku.SM80
    ) -> KernelSku:
        """`weight_roundings` bounds a weight's error, in roundings to `element`, on its way into the tensor cores."""
        family, format, arch = self.format.family, self.format.name, self.context.arch(arch)
        details = *details, "transposed" * self.transposed, "experts" * bool(self.routing)
        return _sku(family, format, self.element, arch, backend, variant, details, weight_roundings)


def wrong_element(problem: GemmProblem) -> str | None:
    return None if problem.element in _ROUNDING else f"products are in f16, bf16 or f32, not {problem.element}"


def not_for_a_library(problem: GemmProblem, width: Callable[[], int]) -> str | None:
    if not all(0 < extent <= _LARGEST_EXTENT for extent in (problem.m, problem.n, problem.k)):
        return wrong_element(problem) or f"m, n and k must be from 1 to {_LARGEST_EXTENT}"
    panels = ceil_div(problem.outputs, width()) * ceil_div(problem.m, problem.reordered_tokens or problem.m)
    return wrong_element(problem) or (f"it would take {panels} panels" if panels > _MOST_PANELS else None)


def only_along_rows(problem: GemmProblem) -> str | None:
    return "it sums along the weight's rows" if problem.transposed else None


def not_for_tensor_cores(problem: GemmProblem) -> str | None:
    if problem.raggedness:
        return f"{problem.raggedness}, so scales would change within a thread's span"
    if problem.format.operands and problem.n * problem.k > _MOST_ROW_SCALED:
        return f"it counts scales in 32 bits, which is enough for {_MOST_ROW_SCALED} weights"
    return f"a row of {problem.k} is more than {_LONGEST_ROW}" if problem.k > _LONGEST_ROW else wrong_element(problem)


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
        bit_stable_at_any_address=variant.endswith("mma"),
    )
    sku = name_kernel(
        OpCategory.GEMM, f"{family}_gemm", element, None, arch, guarantee, variant, format.lower(), *details
    )
    return sku.model_copy(update={"layout": format, "epilogue": "bias", "backend": backend})
