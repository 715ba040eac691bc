"""Launching a GEMM with `experts`: what its kernels are told, and grouping its slots on a GPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import erfc, sqrt
from typing import Any

from quantplan.core.operands import Operand
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.jobs.experts import TILE_BYTES

_ROUTING = Recipe.of("gemm.nothing", {}, "routing", {"threads": 1024, "registers": 64})
_SLOTS_OF_A_WARP = 256  # that it loads at once
_FEWEST_IN_A_ROUND = 64  # slots


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    fan_out: int  # the slots that share a row of the activation
    strides: tuple[tuple[str, int], ...]  # of each operand that has a leading axis of experts, in bytes

    @classmethod
    def of(cls, desc: Any, dense: Callable[[Any], Mapping[str, Operand]]) -> "Routing | None":
        if desc.experts is None:
            return None
        stacked = {name: one for name, one in dense(desc).items() if one.role == "input"}
        strides = (*((name, one.nbytes) for name, one in stacked.items() if not name.startswith("activation")),)
        return cls(desc.experts, desc.top_k, desc.top_k if desc.shared_activation else 1, strides)

    def told(self, launch: Launch, table: "Table | None" = None) -> Launch:
        """A launch of a dense GEMM's kernel, with what `jobs/experts.py` needs."""
        own: Constants = {"fan_out": divisor(self.fan_out), "expert": 0}
        own = {**own, **{f"{name}_stride": stride for name, stride in self.strides if name in launch.operands}}
        own = {**own, **(table.places if table else {"experts": self.experts})}
        operands = {**launch.operands, **words("workspace" if table else "expert_ids")}
        return launch._replace(operands=operands, constants={**launch.constants, **own})

    def most_tiles(self, slots: int, tokens: int) -> int:
        """Of so many tokens each, however the slots are routed."""
        return (slots + min(slots, self.experts) * (tokens - 1)) // tokens

    def likely_tiles(self, slots: int, tokens: int) -> float:
        """If they are routed evenly, at random."""
        mean, touched = slots / self.experts, 1 - (1 - 1 / self.experts) ** slots
        spread, whole = sqrt(2 * mean + 1e-9), max(1, int(mean // tokens) - 2)
        more = (erfc((tiles * tokens + 0.5 - mean) / spread) / 2 for tiles in range(whole, whole + 6))
        return self.experts * (touched + whole - 1 + sum(more))

    def round(self, slots: int, size: Callable[[int], int], room: int) -> int:
        """The most slots to take at a time, if their `size` in bytes is to fit the workspace."""
        rounds = 1
        while size(count := ceil_div(slots, rounds)) > room and count > _FEWEST_IN_A_ROUND:
            rounds += 1 + rounds // 8
        return count


@dataclass(frozen=True)
class Table:
    """The slots of one round, grouped into tiles of `tokens`. It lies at the start of the workspace."""

    routing: Routing
    slots: int
    tokens: int

    @property
    def tiles(self) -> int:
        return self.routing.most_tiles(self.slots, self.tokens)

    @property
    def places(self) -> Constants:
        return {"slots_start": (self.tiles + 1) * TILE_BYTES}

    @property
    def nbytes(self) -> int:
        return (self.tiles + 1) * TILE_BYTES + 4 * self.tiles * self.tokens

    def rounds(self, slots: int, outputs: int, element_bytes: int, sm_count: int, pdl: bool) -> Iterator[Launch]:
        """For each round, the launch that fills the table."""
        experts = self.routing.experts
        for first in range(0, slots, self.slots):
            count = min(self.slots, slots - first)
            warps = max(4, min(32, ceil_div(count, _SLOTS_OF_A_WARP)))
            clearing = min(ceil_div(count, warps), sm_count)
            own = {"first_slot": first, "end_slot": first + count, "warps": warps, "warp_slots": ceil_div(count, warps)}
            own |= {"experts": experts, "clearing": clearing}
            own |= {"row_bytes": outputs * element_bytes, "element_bytes": element_bytes}
            operands = words("expert_ids", "workspace", "output") | {"output_gap": "output_value"}
            constants = {**own, **self.places, "block_m": divisor(self.tokens)}
            how: Any = {"threads": 32 * warps, "shared_bytes": 4 * (32 + experts), "pdl": pdl}
            yield Launch(_ROUTING, experts + clearing, operands, constants, **how)
