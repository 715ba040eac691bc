"""Between `PackedExperts` and the modules in which transformers holds all of a layer's experts."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import quantplan.torch as qt
from quantplan.checkpoints.experts import WEIGHTS, Stacks
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.experts import LowRank, joined
from quantplan.torch.nn.linear import PackedLinear
from quantplan.transformers.architectures import GATING


def is_mixture(module: nn.Module) -> bool:
    return hasattr(module, "num_experts") and any(one.dim() == 3 for one in module.parameters(recurse=False))


def settings_for(dense: Any) -> dict[str, Any]:
    """Those of the `PackedExperts` that computes what it does."""
    kind, weights = (
        type(dense).__name__,
        {name.removesuffix("_bias") for name, _ in dense.named_parameters(recurse=False)},
    )
    if kind not in GATING or weights != {*WEIGHTS}:
        raise UnsupportedError(f"expected experts like those of Mixtral, Qwen or gpt-oss, got a {kind}")
    return {"top_k": getattr(dense.config, "num_experts_per_tok", None)} | GATING[kind](dense)


def as_rows(dense: Any, weight: Tensor) -> Tensor:
    """From the module's layout to a row for each output feature, or back."""
    return weight.mT if dense.is_transposed else weight


def assembled(stacks: Stacks, settings: Mapping[str, Any], dense: Any) -> qt.PackedExperts:
    """To stand for `dense`, whose sizes it must have."""
    if stacks.keys() not in ({"gate_up", "down"}, {"gate", "up", "down"}):
        raise InvalidProblemError(f"expected gate, up and down projections, got {', '.join(sorted(stacks)) or 'none'}")
    down, expected = stacks["down"], tuple(as_rows(dense, dense.down_proj).shape)
    if (got := (down.experts, down.out_features, down.in_features)) != expected:
        raise InvalidProblemError(f"down: expected weights of the config's shape {expected}, got {got}")
    for name, stack in stacks.items():
        if (stack.bias is not None) != dense.has_bias:
            raise InvalidProblemError(f"{name}: expected {'a' if dense.has_bias else 'no'} bias, as the config has")
    try:
        packed = qt.PackedExperts(stacks.get("gate_up") or (stacks["gate"], stacks["up"]), down, **settings)
    except TypeError as error:
        raise InvalidProblemError(f"settings: {error}") from None
    packed.original = _Original(dense)
    for module in packed.modules():
        vars(module)["_is_hf_initialized"] = True
    return packed


def from_checkpoint(stacks: Stacks, dense: Any) -> qt.PackedExperts:
    settings = settings_for(dense)
    if stacks.keys() == {"gate", "up", "down"}:
        settings["gate"], both = "first", joined(stacks["gate"], stacks["up"])
        stacks = stacks if isinstance(both, tuple) else {"gate_up": both, "down": stacks["down"]}
    return assembled(stacks, settings, dense)


def dense_state(dense: Any, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The module's tensors from ones like `gate.weight`, which have a row for each output feature."""
    state = {}
    for end, suffix in ("weight", ""), ("bias", "_bias"):
        gate, up, both, down = (parts.get(f"{name}.{end}") for name in ("gate", "up", "gate_up", "down"))
        if gate is not None and up is not None and gate.shape == up.shape:
            both = torch.stack([gate, up], 1 if dense.is_concatenated else 2).flatten(1, 2)
        for name, one in ("gate_up_proj", both), ("down_proj", down):
            if one is not None:
                state[name + suffix] = (one if suffix else as_rows(dense, one)).contiguous()
    return state


class _Original:
    """The `Original` of a `PackedExperts` in a model of transformers. It keeps the dense module, with no values."""

    def __init__(self, dense: Any) -> None:
        self.dense = without_values(dense)

    def holding(self, packed: qt.PackedExperts, dtype: torch.dtype | None) -> nn.Module:
        parts: dict[str, Any] = {}
        for name, stack in packed.named_children():
            assert isinstance(stack, PackedLinear)
            weight = stack.dequantize(dtype)
            own = {"weight": weight} | ({} if stack.bias is None else {"bias": stack.bias.to(weight.dtype)})
            for end, one in own.items():
                if name == "gate_up" and packed.settings()["gate"] == "first":
                    parts[f"gate.{end}"], parts[f"up.{end}"] = one.chunk(2, 1)
                else:
                    parts[f"{name}.{end}"] = one
        return _with_parameters(self.dense, dense_state(self.dense, parts)).train(packed.training)

    def like(self, packed: qt.PackedExperts, name: str) -> Tensor:
        down = packed.down.weight
        return torch.zeros((), dtype=down.dtype, device=down.device).expand(getattr(self.dense, name).shape)

    def hollow(self, packed: qt.PackedExperts) -> nn.Module:
        weights = {name: self.like(packed, name) for name, _ in self.dense.named_parameters() if name in WEIGHTS}
        return _with_parameters(self.dense, weights).train(packed.training)

    def low_rank(self, packed: qt.PackedExperts, name: str, left: Tensor, right: Tensor) -> LowRank:
        a, b = (left.mT, right.mT) if self.dense.is_transposed else (right, left)
        is_down = WEIGHTS[name] == "down"
        if not is_down and not self.dense.is_concatenated and packed.settings()["gate"] == "first":
            b = torch.cat([b[:, 0::2], b[:, 1::2]], 1)
        return LowRank(is_down, a, b)


def without_values(dense: nn.Module) -> Any:
    return _with_parameters(dense, {name: one.to("meta") for name, one in dense.named_parameters()})


def _with_parameters(dense: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy that shares the config, and has these parameters in place of its own."""
    own = dict(dense.named_parameters())
    memo = {id(own[name]): nn.Parameter(one.detach()) for name, one in tensors.items()}
    return copy.deepcopy(dense, {**memo, id(config := getattr(dense, "config", None)): config})
