"""What GEMMs with `experts` share: their operands, what kernels are told of them, and grouping slots on a GPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import erfc, prod, sqrt
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quantplan.core.op import Backward, Fields, Like
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.schema import MAX_ELEMENTS, Integer, Model, PositiveExtent, Since
from quantplan.interop.elements import ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.jobs.experts import MOST_EXPERTS, TILE_BYTES

MOST_SLOTS = 2**26  # with their padding, the kernels count them in 31 bits

_ROUTING = Recipe.of("gemm.nothing", {}, "routing", {"threads": 1024, "registers": 64})
_SLOTS_OF_A_WARP = 256  # that it loads at once
_FEWEST_IN_A_ROUND = 64  # slots


class Experts(Model):
    """The fields of a GEMM whose weight may be a stack."""

    experts: Annotated[Annotated[Integer, Field(gt=0, le=MOST_EXPERTS)] | None, Since("0.2")] = None
    """If given, the weight, the bias and all that describes the weight have a leading axis of so many, up to 4096."""
    top_k: Annotated[PositiveExtent, Since("0.2")] = 1
    """With `experts`: how many each row meets. `output[i, j]` is row `i` times expert `expert_ids[i, j]`."""
    shared_activation: Annotated[bool, Since("0.2")] = True
    """With `experts`: if false, the activation is `(m, top_k, k)`, with a row for each entry of `expert_ids`."""

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        m, n, k = (vars(self)[name] for name in "mnk")
        if self.experts is None:
            if self.top_k != 1 or not self.shared_activation:
                raise ValueError("top_k and shared_activation need experts")
        elif m * self.top_k > MOST_SLOTS:
            raise ValueError(f"m {m} times top_k {self.top_k} is past the limit of 2^26")
        elif max(self.experts * n * k, m * self.top_k * max(n, k)) > MAX_ELEMENTS:
            raise ValueError(
                f"experts {self.experts} and top_k {self.top_k} make an array past the limit of 2^40 elements"
            )
        return self


def routed_operands(desc: Any, dense: dict[str, Operand]) -> dict[str, Operand]:
    """From those of one expert's GEMM. The names of all that have something for each token start with `activation`."""
    if desc.experts is None:
        return dense

    def shape(name: str, own: tuple[int, ...]) -> tuple[int, ...]:
        if name != "output" and not name.startswith("activation"):
            return desc.experts, *own
        for_each_slot = own and (name == "output" or not desc.shared_activation)
        return (own[0], desc.top_k, *own[1:]) if for_each_slot else own

    operands = {name: replace(one, shape=shape(name, one.shape)) for name, one in dense.items()}
    ids = Operand((desc.m, desc.top_k), ElementKind.I32, "input", False, OperandRules("count", any_rows=True))
    return {**operands, "expert_ids": ids}


def infer_routed(infer: Callable[..., Fields], inputs: tuple[str, ...], given: Fields, *likes: Like | None) -> Fields:
    """A function's fields, where `infer` gives those of one expert's GEMM. `expert_ids` is the last of its inputs."""
    dense, ids = likes[: len(inputs) - 1], dict(zip(inputs, likes, strict=False)).get("expert_ids")
    activation, weight = dense[:2]
    if ids is None or activation is None:
        return infer(given, *dense)
    if not ids.shape or activation.shape[:-1] not in (ids.shape[:-1], ids.shape):
        raise InvalidProblemError(
            f"expert_ids: expected the activation's leading axes and then top_k, or just those axes, got shape "
            f"{ids.shape} beside {activation.shape}"
        )
    if weight is None or len(weight.shape) < 2:
        raise InvalidProblemError("weight: expected a leading axis of experts, as there are expert_ids")
    of_one = (
        like and (like if name.startswith("activation") else like._replace(shape=like.shape[1:]))
        for name, like in zip(inputs, dense, strict=False)
    )
    shared = len(activation.shape) == len(ids.shape)
    routing = {
        "m": prod(ids.shape[:-1]),
        "experts": weight.shape[0],
        "top_k": ids.shape[-1],
        "shared_activation": shared,
    }
    return {**infer(given, *of_one), **routing, **given}


def bias_gradient(backward: Backward) -> Any:
    """It needs the weight and any `expert_ids` to have been saved."""
    ids = backward.saved["expert_ids"]
    return backward.sum_rows(backward.dy, *() if ids is None else (ids, backward.saved["weight"].shape[0]))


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
