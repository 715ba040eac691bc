"""Reading an MoE's experts, whether a checkpoint has tensors for each or stacks them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from quantplan.checkpoints.stored import FLOATS, Stored
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear
from quantplan.torch.nn.linear import linear_with
from quantplan.torch.nn.stacks import stack_of

Stacks: TypeAlias = dict[str, PackedLinear]  # by the names that `PackedExperts` has for them

# transformers' stacked weights, and our names for them. Experts with no gate have `up_proj` in place of the first.
WEIGHTS = {"gate_up_proj": "gate_up", "up_proj": "up", "down_proj": "down"}
_OF_ONE_EXPERT = re.compile(r"(0|[1-9][0-9]*)\.(\w+)\.")
_STACKED = re.compile(rf"({'|'.join(WEIGHTS)}|(?:gate|up|down)(?=\.))(?:[_.](.+))?")
STACKS = {**WEIGHTS, "gate_proj": "gate", "w1": "gate", "w3": "up", "w2": "down"}


def read_stacks(
    tensors: Mapping[str, Tensor],
    keys: Mapping[str, str],
    count: int,
    read: Callable[[Mapping[str, Tensor], str], PackedLinear],
) -> Stacks:
    """`keys` go by the ends of their names, after the module's. `read` takes one layer's tensors and their prefix."""
    end, key = next(iter(keys.items()))
    prefix = key.removesuffix(end) if key.endswith(end) else key.rsplit(".", 2)[0] + "."  # as its scheme renames it

    def either(tensors: Mapping[str, Tensor], prefix: str, ends: Iterable[str]) -> nn.Linear:
        """A checkpoint may leave some experts dense."""
        if {*ends} - {"bias"} != {"weight"} or (weight := tensors[f"{prefix}weight"]).dtype not in FLOATS:
            return read(tensors, prefix)
        if weight.dim() != 2:
            raise InvalidProblemError(f"{prefix}weight: expected a matrix, got shape {tuple(weight.shape)}")
        layer = linear_with(weight)
        if (bias := Stored(tensors, prefix).bias(len(weight))) is not None:
            layer.bias = nn.Parameter(bias)
        return layer

    def one(part: str, expert: int) -> nn.Linear:
        layer = either(tensors, f"{prefix}{expert}.{part}.", ends_of[f"{expert}.{part}."])
        if layer.bias is not None and not layer.bias.any():
            layer.register_parameter("bias", None)  # AutoGPTQ gave every layer one
        return layer

    def stacked(part: str) -> Any:
        """A module's tensors are named as a linear layer's are, but after `part` and with a leading axis."""
        own = {one[2] or "weight": tensors[keys[end]] for end, one in of_stacks.items() if one and one[1] == part}
        if any(one.shape[:1] != (count,) for one in own.values()):
            raise InvalidProblemError(f"{prefix}{part}: expected tensors with a leading axis of {count} experts")
        own = {f"{prefix}{part}.{'weight_' * (end in ('scale', 'scale_inv'))}{end}": one for end, one in own.items()}
        each = ({key: one[expert] for key, one in own.items()} for expert in range(count))
        ends = [key.removeprefix(f"{prefix}{part}.") for key in own]
        return stack_of([either(one, f"{prefix}{part}.", ends) for one in each])

    def refuse(stray: list[str], why: str) -> None:
        if stray:
            raise InvalidProblemError(f"{keys[stray[0]]}: expected no such tensor, as {why}")

    of_stacks = {end: _STACKED.fullmatch(end) for end in keys}
    found = {end: _OF_ONE_EXPERT.match(end) for end in keys}
    if not (parts := sorted({one[2] for one in found.values() if one})):
        refuse([end for end in keys if not of_stacks[end]], f"stacks are named {', '.join(WEIGHTS)}")
        parts = sorted({one[1] for one in of_stacks.values() if one})
        return {WEIGHTS.get(part, part): stacked(part) for part in parts}
    refuse([end for end, one in found.items() if not one or int(one[1]) >= count], f"the config has {count} experts")
    names = {STACKS.get(part, part): part for part in parts}
    refuse([end for end, one in found.items() if one and one[2] not in names.values()], "it has another name too")
    ends_of = defaultdict(list)
    for end, match in found.items():
        ends_of[match[0]].append(end[match.end() :])  # type: ignore[index, union-attr]
    return {name: stack_of([one(part, e) for e in range(count)]) for name, part in names.items()}
