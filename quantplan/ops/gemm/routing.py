"""Launching a GEMM with `experts`: what its kernels are told, and sorting its slots on a GPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import erfc, sqrt
from typing import Any

from quantplan.core.operands import Operand
from quantplan.ops.gemm.descriptor import AnyGemm
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Constants, Launch, divisor, record
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.jobs.gemm.routing import slots_start

_SORT = Recipe.of("gemm.nothing", {}, "gemm.sort_experts", {"threads": 1024, "registers": 64})
_SLOTS_OF_A_WARP = 256  # that it loads at once
_FEWEST_IN_A_ROUND = 64  # slots


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    slots_per_row: int  # of the activation
    strides: tuple[tuple[str, int], ...]  # of each operand that has a leading axis of experts, in bytes

    @classmethod
    def of(cls, desc: AnyGemm, dense_operands: Callable[[Any], Mapping[str, Operand]]) -> "Routing | None":
        if desc.experts is None:
            return None
        strides = {name: one.nbytes for name, one in dense_operands(desc).items() if one._rules.axes_of == "weight"}
        slots_per_row = desc.top_k if desc.shared_activation else 1
        return cls(desc.experts, desc.top_k, slots_per_row, (*({"column_order": 0} | strides).items(),))

    def routed(self, launch: Launch, table: "SortedTable | None") -> Launch:
        """Add to a launch what its job's routing needs: the table if slots are sorted, and otherwise the ids."""
        strides = dict(self.strides)
        stacked = record(**{name: strides[word] for name, word in launch.operands.items() if word in strides})
        own: Constants = {"slots_per_row": divisor(self.slots_per_row), "expert": 0, "expert_strides": stacked}
        own = {
            **own,
            "experts": self.experts,
            **({"slots_start": table.slots_start} if table else {"top_k": self.top_k}),
        }
        operands = words("expert_ids", "workspace" if table else "routing_weights")
        return launch._replace(operands={**launch.operands, **operands}, constants={**launch.constants, **own})

    def likely_experts(self, slots: int) -> float:
        """Return how many have any slot, if those are routed evenly, at random."""
        return self.experts * (1 - (1 - 1 / self.experts) ** slots)

    def likely_tiles(self, slots: int, block_m: int) -> float:
        """Return the expected M tiles, by a normal approximation to each expert's count of slots."""
        mean = slots / self.experts
        spread, whole = sqrt(2 * mean + 1e-9), max(1, int(mean // block_m) - 2)
        more = (erfc((tiles * block_m + 0.5 - mean) / spread) / 2 for tiles in range(whole, whole + 6))
        return self.likely_experts(slots) + self.experts * (whole - 1 + sum(more))


def slots_per_round(slots: int, size: Callable[[int], int], room: int) -> int:
    """Return the most slots to sort at a time, if their `size` in bytes is to fit the workspace."""
    rounds = 1
    while size(count := ceil_div(slots, rounds)) > room and count > _FEWEST_IN_A_ROUND:
        rounds += 1 + rounds // 8
    return count


@dataclass(frozen=True)
class SortedTable:
    """The slots of one round, sorted by expert into tiles of `block_m`. It lies at the start of the workspace."""

    routing: Routing
    slots: int
    block_m: int
    in_shared: bool = False  # each CTA of the GEMM makes one of its own, and the workspace has none

    @property
    def tiles(self) -> int:
        """The most that any routing can make."""
        return (self.slots + min(self.slots, self.routing.experts) * (self.block_m - 1)) // self.block_m

    @property
    def slots_start(self) -> int:
        return slots_start(self.tiles)

    @property
    def nbytes(self) -> int:
        return 0 if self.in_shared else self.slots_start + 4 * self.tiles * self.block_m

    def sorts(self, slots: int, output_rows: Constants, sm_count: int, pdl: bool) -> Iterator[Launch]:
        """Yield for each round the launch that fills the table."""
        experts = self.routing.experts
        for first in range(0, slots, self.slots):
            count = min(self.slots, slots - first)
            warps = max(4, min(32, ceil_div(count, _SLOTS_OF_A_WARP)))
            zeroing_ctas = min(ceil_div(count, warps), sm_count)
            own = {"first_slot": first, "end_slot": first + count, "warps": warps, "warp_slots": ceil_div(count, warps)}
            own |= {"experts": experts, "zeroing_ctas": zeroing_ctas, "slots_start": self.slots_start}
            operands = words("expert_ids", "workspace", "output", "output_padding")
            constants: Constants = {**own, **output_rows, "block_m": divisor(self.block_m)}
            how: Any = {"threads": 32 * warps, "shared_bytes": 4 * (32 + experts), "pdl": pdl}
            yield Launch(_SORT, experts + zeroing_ctas, operands, constants, **how)
