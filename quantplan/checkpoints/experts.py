"""Reading an MoE's experts, whether a checkpoint has tensors for each or stacks them."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear

Stacks: TypeAlias = dict[str, PackedLinear]  # by the names that `PackedExperts` has for them

WEIGHTS = {"gate_up_proj": "gate_up", "down_proj": "down"}  # transformers' stacked weights, and our names for them
_OF_ONE_EXPERT = re.compile(r"(0|[1-9][0-9]*)\.(\w+)\.")
_STACKED = re.compile(f"({'|'.join(WEIGHTS)})([_.].|$)")
STACKS = {**WEIGHTS, "gate_proj": "gate", "up_proj": "up", "w1": "gate", "w3": "up", "w2": "down"}


def read_stacks(
    tensors: Mapping[str, Tensor],
    keys: Mapping[str, str],
    count: int,
    read: Callable[[Mapping[str, Tensor], str], PackedLinear],
) -> Stacks:
    """`keys` go by the ends of their names, after the module's. `read` takes one layer's tensors and their prefix."""
    end, key = next(iter(keys.items()))
    prefix = key.removesuffix(end)

    def one(part: str, expert: int) -> PackedLinear:
        layer = read(tensors, f"{prefix}{expert}.{part}.")
        if layer.bias is not None and not layer.bias.any():
            layer.bias = None  # AutoGPTQ gave every layer one
        return layer

    def stacked(part: str) -> PackedLinear:
        """A module's tensors are named as a linear layer's are, but after `part` and with a leading axis."""
        own = {end[len(part) + 1 :] or "weight": tensors[key] for end, key in keys.items() if end.startswith(part)}
        if any(one.shape[:1] != (count,) for one in own.values()):
            raise InvalidProblemError(f"{prefix}{part}: expected tensors with a leading axis of {count} experts")
        own = {f"{prefix}{part}.{'weight_' * (end in ('scale', 'scale_inv'))}{end}": one for end, one in own.items()}
        each = ({key: one[expert] for key, one in own.items()} for expert in range(count))
        return PackedLinear.stack([read(one, f"{prefix}{part}.") for one in each])

    def refuse(stray: list[str], why: str) -> None:
        if stray:
            raise InvalidProblemError(f"{keys[stray[0]]}: expected no such tensor, as {why}")

    found = {end: _OF_ONE_EXPERT.match(end) for end in keys}
    if not (parts := sorted({one[2] for one in found.values() if one})):
        refuse([end for end in keys if not _STACKED.match(end)], f"stacks are named {' and '.join(WEIGHTS)}")
        return {name: stacked(part) for part, name in WEIGHTS.items() if any(end.startswith(part) for end in keys)}
    refuse([end for end, one in found.items() if not one or int(one[1]) >= count], f"the config has {count} experts")
    names = {STACKS.get(part, part): part for part in parts}
    refuse([end for end, one in found.items() if one and one[2] not in names.values()], "it has another name too")
    return {name: PackedLinear.stack([one(part, e) for e in range(count)]) for name, part in names.items()}
