"""Any GEMM as its candidates take it: the activation, the weight, the routing of experts, and the epilogue."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from quantplan.core import scalars
from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.operands import Operand
from quantplan.core.selection import SelectContext
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.descriptor import AnyGemm
from quantplan.ops.gemm.routing import Routing, SortedTable
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import format_arguments, job_options, plane_words
from quantplan.runtime.launch import Axis, Constants, Launch, TensorMap
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formulas.unary import GATES
from quantplan_kernels.jobs.gemm import GROUP

SCALES = "activation_scale", "weight_scale", "activation_zero_point"  # where there is one, it may be a Python number

_FEW_TOKENS = 0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256
_MATRICES = words("activation", "activation_padding", "bias", "output", "output_padding", "workspace")
_NO_OPTIONS = dict.fromkeys(("format", "element", "tables", "quantized", "scales", "gate", "routing"))


def token_bucket(m: int) -> int:
    """Round `m` up to one of a few values, and past those to one of eight for each doubling."""
    if m <= _FEW_TOKENS[-1]:
        return _FEW_TOKENS[bisect_left(_FEW_TOKENS, m)]
    step = 1 << (m - 1).bit_length() - 4
    return ceil_div(m, step) * step


def token_buckets(most: int) -> Iterator[int]:
    """Yield an `m` in each bucket, up to `most`."""
    m = 0
    while m < most:
        yield m
        m = token_bucket(m + 1)
    yield most


def recipe(job: str, schedule: str, schedule_options: dict[str, Any], **options: Any) -> Recipe:
    """Name a kernel of `jobs/gemm`. Leaving out the options that it does not read lets more plans share it."""
    return Recipe.of(f"gemm.{job}", _NO_OPTIONS | options, schedule, schedule_options)


class Gate(NamedTuple):
    kind: str
    place: str
    parameters: tuple[tuple[str, int], ...]  # as the bits of f32

    @classmethod
    def of(cls, desc: AnyGemm) -> "Gate | None":
        if desc.gated is None:
            return None
        names = (one.name for one in GATES[desc.gated].parameters)
        return cls(
            desc.gated.value,
            desc.gate,
            (*((name, scalars.bits(getattr(desc, name), ElementKind.F32)) for name in names),),
        )

    def pairs(self, n: int) -> tuple[int, int]:
        """Return the weight's rows from one output's pair to the next, and those between the two of a pair."""
        return (2, 1) if self.place == "even" else (1, n // 2)

    def arguments(self, n: int) -> Constants:
        pitch, distance = self.pairs(n)
        own = {"pair_pitch": pitch, "pair_distance": distance, "gate_is_second": int(self.place == "second")}
        return own | dict(self.parameters)


class GemmProblem(NamedTuple):
    """`n` and `k` are the extents of the stored weight, whether or not it is transposed."""

    m: int
    n: int
    k: int
    element: ElementKind
    context: SelectContext
    routing: Routing | None = None
    gate: Gate | None = None
    sums_experts: bool = False
    constant_weight: bool = False
    format: WeightFormat | None = None  # of a packed weight; with none, the weight is codes like the activation's
    transposed: bool = False
    quantized: ElementKind | None = None  # the activation's codes
    per_token: bool = False  # codes have a scale for each token, and not one for all
    per_channel: bool = False
    blockwise: bool = False  # or else they have scales for each `GROUP` of K
    reserved: int = 0  # bytes of the workspace that a pass before or after it has taken
    whole_m: int = 0  # if a pass has cut the tokens into batches, those of the whole, on which precision is promised

    @classmethod
    def of(
        cls, desc: AnyGemm, context: SelectContext, dense_operands: Callable[[Any], Mapping[str, Operand]], **own: Any
    ) -> "GemmProblem":
        shared = Routing.of(desc, dense_operands), Gate.of(desc), desc.sum_experts, desc.constant_weight
        return cls(desc.m, desc.n, desc.k, desc.element, context, *shared, **own)

    @property
    def weights(self) -> WeightFormat:
        assert self.format
        return self.format

    @property
    def top_k(self) -> int:
        return self.routing.top_k if self.routing else 1

    @property
    def slots(self) -> int:
        return self.m * self.top_k

    @property
    def gemm_n(self) -> int:
        return self.k if self.transposed else self.n

    @property
    def gemm_k(self) -> int:
        return self.n if self.transposed else self.k

    @property
    def columns(self) -> int:
        """Those of the output."""
        return self.gemm_n // (2 if self.gate else 1)

    @property
    def operations(self) -> int:
        return 2 * self.slots * self.n * self.k

    @property
    def element_bytes(self) -> int:
        return TRAITS[self.element].dtype.itemsize

    @property
    def output_rows(self) -> dict[str, int]:
        """The arguments with which a kernel zeroes the rows of invalid experts."""
        return {"output_bytes": self.columns * self.element_bytes, "element_bytes": self.element_bytes}

    @property
    def activation_bytes(self) -> int:
        """Those of one element."""
        return 1 if self.quantized else self.element_bytes

    @property
    def has_4_bit_codes(self) -> bool:
        """Tell by the weight's size. Other codes take more instructions to decode."""
        return 4 <= self.weight_bits < 5

    @property
    def weight_bits(self) -> float:
        """For each weight, with its share of the scales."""
        return 8 * self.weight_bytes / (self.n * self.k)

    @property
    def weight_bytes(self) -> int:
        """Those of one expert's planes."""
        if not self.format:
            return self.n * self.k
        sizes = ((one, TRAITS[ElementKind(one.element)].dtype.itemsize) for one in self.format.planes)
        return sum(self.n * self.k // one.weights * one.items * size for one, size in sizes)

    @property
    def is_exact(self) -> bool:
        """Whether the sum over all of K is an integer."""
        return self.quantized is ElementKind.S8 and not self.blockwise

    @property
    def raggedness(self) -> str | None:
        return self.format.raggedness(self.k) if self.format else None

    @property
    def reorders(self) -> bool:
        """Whether a call may bring a `column_order`."""
        return bool(self.format and self.format.reorders) and not self.transposed

    @property
    def on_hopper(self) -> bool:
        return self.context.has_sm90 and self.context.device.sm == 90

    @property
    def bucket(self) -> int:
        """Every `m` in one has the kernels of the largest and no more workspace, so `variable_m` can load them all."""
        return token_bucket(self.m)

    @property
    def largest(self) -> "GemmProblem":
        """The problem of its bucket's largest `m`, on which all choices are made."""
        return self._replace(m=self.bucket)

    @property
    def room(self) -> int:
        """The bytes of workspace that it may have."""
        limit = self.context.preference.max_workspace_bytes
        return 2**62 if limit is None else limit - (WORKSPACE_ALIGNMENT - 1) - self.reserved

    def reserving(self, size: int) -> "GemmProblem":
        """Leave room for so many bytes after its own part of the workspace."""
        return self._replace(reserved=self.reserved + aligned(size) + WORKSPACE_ALIGNMENT)

    def m_tiles(self, block_m: int) -> int:
        """With experts, this is for a kernel that takes the slots one by one."""
        return self.slots if self.routing else ceil_div(self.m, block_m)

    def token_bytes(self) -> dict[str, tuple[int, int]]:
        """Return for each input that has a row for each token the bytes of that row, and of one element of padding."""
        rows = {"activation": (self.gemm_k * self.activation_bytes, self.activation_bytes)}
        if self.blockwise or self.per_token:
            rows["activation_scale"] = 4 * (ceil_div(self.k, GROUP) if self.blockwise else 1), 0
        if self.is_exact and self.per_token and not self.format:
            rows["activation_zero_point"] = 4, 0
        return rows

    def job_options(self) -> dict[str, Any]:
        own = job_options(self.format, self.element) if self.format else {"element": self.element.value}
        if self.quantized:
            own |= {"quantized": self.quantized.value, "scales": "blockwise" if self.blockwise else "rowwise"}
        return own | {"gate": self.gate and self.gate.kind}

    def job_arguments(self) -> tuple[dict[str, str], Constants]:
        """Return the job's operands and constants, as a `Launch` takes them."""
        operands = _MATRICES | (plane_words(self.format) if self.format else words("weight"))
        constants: dict[str, Any] = {
            "m": self.m,
            "n": self.n,
            "k": self.k,
            "gemm_n": self.gemm_n,
            "gemm_k": self.gemm_k,
        }
        if self.format:
            operands |= words("column_order") if self.format.reorders else {}
            constants |= format_arguments(self.format)
        if self.quantized:
            operands |= words(numbers=SCALES) | (
                {"weight_scale": "row_scale"} if self.format and self.per_channel else {}
            )
            constants |= {
                "per_token": int(self.per_token),
                "per_channel": int(self.per_channel),
                "k_groups": ceil_div(self.k, GROUP),
            }
        return operands, {**constants, **(self.gate.arguments(self.n) if self.gate else {})}

    def launch(
        self,
        schedule: str,
        options: dict[str, Any],
        work: int,
        own: Constants,
        table: SortedTable | None = None,
        **how: Any,
    ) -> Launch:
        """Return a launch of the GEMM on a schedule, which has constants of its `own`."""
        routing = self.routing and ("by_slot" if not table else "sorted_in_shared" if table.in_shared else "sorted")
        operands, constants = self.job_arguments()
        kernel = recipe("multiply", schedule, options, **self.job_options(), routing=routing)
        launch = Launch(kernel, work, operands, {**constants, **own}, **how)
        return self.routing.routed(launch, table) if self.routing else launch

    def weight_map(
        self, operand: str, row_bytes: int, box_rows: int, box_bytes: int, swizzled: bool = False
    ) -> TensorMap:
        """Return the tensor map of all experts' rows of one plane."""
        rows = self.n * (self.routing.experts if self.routing else 1)
        axes = [Axis(rows, box_rows, row_bytes)]
        if self.gate:  # a box then has each output's two rows side by side
            pitch, distance = self.gate.pairs(self.n)
            axes = [
                Axis(2, 2, distance * row_bytes),
                Axis((rows - distance - 1) // pitch + 1, box_rows // 2, pitch * row_bytes),
            ]
        return TensorMap(operand, row_bytes * (row_bytes % 16 == 0), box_bytes, (*axes,), swizzled)

    def after_sorting(self, table: SortedTable | None, launches: list[Launch]) -> list[Launch]:
        """With a table, return the launches once for each round, each time after the one that sorts."""
        if not table:
            return launches
        sorts = table.sorts(self.slots, self.output_rows, self.context.device.sm_count, launches[-1].pdl)
        return [launch for sort in sorts for launch in (sort, *launches)]
