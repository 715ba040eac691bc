"""Between `PackedExperts` and the modules in which transformers holds all of a layer's experts."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import quantplan.torch as qt
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.experts import joined
from quantplan.torch.packed import PackedLinear

Stacks: TypeAlias = dict[str, PackedLinear]  # by the names that `PackedExperts` has for them

WEIGHTS = {"gate_up_proj": "gate_up", "down_proj": "down"}  # the dense module's, and their stacks
_OF_ONE_EXPERT = re.compile(r"\d+\.(\w+)\.")
_STACKS = {**WEIGHTS, "gate_proj": "gate", "up_proj": "up", "w1": "gate", "w3": "up", "w2": "down"}
_KINDS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}


def is_mixture(module: nn.Module) -> bool:
    return hasattr(module, "num_experts") and any(one.dim() == 3 for one in module.parameters(recurse=False))


def settings_for(dense: Any) -> dict[str, Any]:
    """Those of the `PackedExperts` that computes what it does."""
    config, own = getattr(dense, "config", None), {name for name, _ in dense.named_parameters()}
    common = {"top_k": getattr(config, "num_experts_per_tok", None)}
    if type(dense).__name__ == "GptOssExperts":
        return {"kind": "swiglu_clamped", "gate": "even", "alpha": dense.alpha, "limit": dense.limit, **common}
    plain = getattr(getattr(dense, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
    if (
        plain
        and own == {*WEIGHTS}
        and dense.is_concatenated
        and (kind := _KINDS.get(getattr(config, "hidden_act", "")))
    ):
        return {"kind": kind, "gate": "first", **common}
    raise UnsupportedError(f"expected experts like those of Mixtral, Qwen or gpt-oss, got a {type(dense).__name__}")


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
        return qt.PackedExperts(stacks.get("gate_up") or (stacks["gate"], stacks["up"]), down, **settings)
    except TypeError as error:
        raise InvalidProblemError(f"settings: {error}") from None


def from_checkpoint(stacks: Stacks, dense: Any) -> qt.PackedExperts:
    settings = settings_for(dense)
    if stacks.keys() == {"gate", "up", "down"}:
        settings["gate"], both = "first", joined(stacks["gate"], stacks["up"])
        stacks = stacks if isinstance(both, tuple) else {"gate_up": both, "down": stacks["down"]}
    return assembled(stacks, settings, dense)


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
        if own.keys() >= {"blocks", "scales"}:
            return _of_gpt_oss(own["blocks"], own["scales"], own.get("bias"))
        own = {f"{prefix}{part}.{'weight_' * end.startswith('scale')}{end}": one for end, one in own.items()}
        each = ({key: one[expert] for key, one in own.items()} for expert in range(count))
        return PackedLinear.stack([read(one, f"{prefix}{part}.") for one in each])

    if parts := {found[1] for end in keys if (found := _OF_ONE_EXPERT.match(end))}:
        if stray := [
            key
            for end, key in keys.items()
            if not (end.partition(".")[0].isdigit() and int(end.partition(".")[0]) < count)
        ]:
            raise InvalidProblemError(f"{stray[0]}: expected no such tensor, as the config has {count} experts")
        return {
            _STACKS.get(part, part): PackedLinear.stack([one(part, e) for e in range(count)]) for part in sorted(parts)
        }
    return {name: stacked(part) for part, name in WEIGHTS.items() if any(end.startswith(part) for end in keys)}


def _of_gpt_oss(blocks: Tensor, scales: Tensor, bias: Tensor | None) -> PackedLinear:
    if blocks.dim() != 4 or blocks.shape[-1] != 16:
        raise InvalidProblemError(f"expected blocks of 16 bytes for each row of each expert, got {tuple(blocks.shape)}")
    experts, rows, groups, _ = blocks.shape
    layer = qt.MxLinear(32 * groups, rows, False, format="mxfp4", experts=experts, device="meta")
    return layer._holding(bias, weight=blocks.flatten(2), scale=scales)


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


def unpacked(packed: qt.PackedExperts, dense: Any, dtype: torch.dtype | None) -> nn.Module:
    """`dense`, with the values of the stacks."""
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
    for name, one in dense_state(dense, parts).items():
        setattr(dense, name, nn.Parameter(one.detach()))
    module: nn.Module = dense.train(packed.training)
    return module
