"""Between `PackedExperts` and the modules in which transformers holds all of a layer's experts."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import quantplan.torch as qt
from quantplan.checkpoints.experts import WEIGHTS, Stacks
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.experts import LowRank, joined
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.nn.stacks import MixedStack
from quantplan.transformers.architectures import GATING, PREROUTED


def is_mixture(module: nn.Module) -> bool:
    return hasattr(module, "num_experts") and any(one.dim() == 3 for one in module.parameters(recurse=False))


def weights_of(dense: Any) -> dict[str, str]:
    """Return the names of its stacked weights, each with the name that a `PackedExperts` has for it."""
    return {end: WEIGHTS[end] for end, _ in dense.named_parameters(recurse=False) if end in WEIGHTS}


def settings_for(dense: Any) -> dict[str, Any]:
    """Those of the `PackedExperts` that computes what it does."""
    kind, weights = type(dense).__name__, {name.removesuffix("_bias") for name, _ in dense.named_parameters()}
    if kind not in GATING or weights - {*WEIGHTS} or len(weights) != 2:
        raise UnsupportedError(f"expected the experts of an architecture that quantplan knows, got a {kind}: skip it")
    return {"top_k": getattr(getattr(dense, "config", None), "num_experts_per_tok", None)} | GATING[kind](dense)


def is_prerouted(dense: Any) -> bool:
    return type(dense).__name__ in PREROUTED


def _is_transposed(dense: Any) -> bool:
    return is_prerouted(dense) or dense.is_transposed


def _is_interleaved(dense: Any) -> bool:
    return not getattr(dense, "is_concatenated", True)


def as_rows(dense: Any, weight: Tensor) -> Tensor:
    """From the module's layout to a row for each output feature, or back."""
    return weight.mT if _is_transposed(dense) else weight


def routing_of(dense: Any, *arguments: Tensor) -> list[Tensor]:
    """Return the tokens, the experts' ids and the routing weights of a call of the dense module, as matrices."""
    if not is_prerouted(dense):
        return [one.flatten(0, -2) for one in arguments]
    (places,) = (hidden := arguments[0]).any(-1).nonzero(as_tuple=True)
    ids = places[:, None] // (len(hidden) // dense.num_experts)
    return [hidden[places], ids, hidden.new_ones(ids.shape)]


def in_packed_order(dense: Any, packed: Any, rows: Tensor) -> Tensor:
    """Return a stack of the dense module's rows of gate and up in the order that `packed` has them."""
    is_apart = _is_interleaved(dense) and packed.settings()["gate"] == "first"
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], 1) if is_apart else rows


class PreroutedExperts(qt.PackedExperts):
    """Llama 4's, whose input has each token once for each expert, and zeros wherever the token is not routed."""

    def forward(self, hidden: Tensor, adapters: Sequence[LowRank] = ()) -> Any:  # type: ignore[override]
        rows = hidden.unflatten(0, (self.num_experts, -1))
        ids = rows.ne(0).any(-1).byte().topk(self.top_k or len(rows), 0).indices  # for each token, its experts
        chosen = (ids * rows.shape[1] + torch.arange(rows.shape[1], device=ids.device)).flatten()
        ids = ids.reshape(-1, 1)
        each = super().forward(hidden.index_select(0, chosen), ids, hidden.new_ones(ids.shape), adapters)
        return each.new_zeros(hidden.shape).index_copy_(0, chosen, each)

    def _calls(self, tokens: int, top_k: int, dtype: torch.dtype, backward: bool) -> Any:
        return super()._calls(tokens * top_k, 1, dtype, backward)


def assembled(stacks: Stacks, settings: Mapping[str, Any], dense: Any) -> qt.PackedExperts:
    """To stand for `dense`, whose sizes it must have."""
    is_gated, has_bias = hasattr(dense, "gate_up_proj"), hasattr(dense, "down_proj_bias")
    if stacks.keys() not in ([{"gate_up", "down"}, {"gate", "up", "down"}] if is_gated else [{"up", "down"}]):
        names = ", ".join(sorted(stacks)) or "none"
        raise InvalidProblemError(f"expected {'gate, ' * is_gated}up and down projections, got {names}")
    down, expected = stacks["down"], tuple(as_rows(dense, dense.down_proj).shape)
    if (got := (down.experts, down.out_features, down.in_features)) != expected:
        raise InvalidProblemError(f"down: expected weights of the config's shape {expected}, got {got}")
    for name, stack in stacks.items():
        if (stack.bias is not None) != has_bias:
            raise InvalidProblemError(f"{name}: expected {'a' if has_bias else 'no'} bias, as the config has")
    first = (stacks["gate"], stacks["up"]) if "gate" in stacks else stacks["gate_up" if is_gated else "up"]
    try:
        packed = (PreroutedExperts if is_prerouted(dense) else qt.PackedExperts)(first, down, **settings)
    except TypeError as error:
        raise InvalidProblemError(f"settings: {error}") from None
    packed.original = _Original(dense)
    for module in packed.modules():
        vars(module)["_is_hf_initialized"] = True
    return packed


def empty_mixed_stack(parts: Stacks, settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Return it on the meta device, from its packed parts by their numbers."""
    try:
        ordered = [parts[str(number)] for number in range(len(parts))]
        return MixedStack(ordered, **settings, device="meta", dtype=dtype)
    except (KeyError, IndexError, TypeError) as error:
        raise InvalidProblemError(f"settings: {error}") from None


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
            both = torch.stack([gate, up], 2 if _is_interleaved(dense) else 1).flatten(1, 2)
        for name, one in ("gate_up_proj", both), ("up_proj", up), ("down_proj", down):
            if one is not None and hasattr(dense, name):
                state[name + suffix] = (one if suffix else as_rows(dense, one)).contiguous()
    return state


class _Original:
    """The `Original` of a `PackedExperts` in a model of transformers. It keeps the dense module, with no values."""

    def __init__(self, dense: Any) -> None:
        self.dense = without_values(dense)

    def holding(self, packed: qt.PackedExperts, dtype: torch.dtype | None) -> nn.Module:
        parts: dict[str, Any] = {}
        for name, stack in packed.named_children():
            assert isinstance(stack, PackedLinear | MixedStack)
            weight = stack.dequantize(dtype)
            own = {"weight": weight} | ({} if stack.bias is None else {"bias": stack.bias.to(weight.dtype)})
            for end, one in own.items():
                if name == "gate_up" and packed.settings()["gate"] == "first":
                    parts[f"gate.{end}"], parts[f"up.{end}"] = one.chunk(2, 1)
                else:
                    parts[f"{name}.{end}"] = one
        return _with_parameters(self.dense, dense_state(self.dense, parts)).train(packed.training)

    def like(self, packed: qt.PackedExperts, name: str) -> Tensor:
        some = next(one for one in packed.modules() if isinstance(one, PackedLinear)).weight
        return torch.zeros((), dtype=some.dtype, device=some.device).expand(getattr(self.dense, name).shape)

    def hollow(self, packed: qt.PackedExperts) -> nn.Module:
        weights = {name: self.like(packed, name) for name in weights_of(self.dense)}
        return _with_parameters(self.dense, weights).train(packed.training)

    def low_rank(self, packed: qt.PackedExperts, name: str, left: Tensor, right: Tensor) -> LowRank:
        a, b = (left.mT, right.mT) if _is_transposed(self.dense) else (right, left)
        is_down = WEIGHTS[name] == "down"
        return LowRank(is_down, a, b if is_down else in_packed_order(self.dense, packed, b))


def without_values(dense: nn.Module) -> Any:
    return _with_parameters(dense, {name: one.to("meta") for name, one in dense.named_parameters()})


def _with_parameters(dense: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy that shares the config, and has these parameters in place of its own."""
    own = dict(dense.named_parameters())
    memo = {id(own[name]): nn.Parameter(one.detach()) for name, one in tensors.items()}
    return copy.deepcopy(dense, {**memo, id(config := getattr(dense, "config", None)): config})
