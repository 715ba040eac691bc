"""An MoE layer's routed experts. vLLM routes, runs any shared experts, and adds up the ranks' results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantplan.checkpoints.experts import Stacks
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedExperts, PackedLinear, PackedWeight
from quantplan.torch.nn.experts import joined
from quantplan.torch.nn.linear import linear_with
from quantplan.vllm.linear import Encode

# By vLLM's name for an activation, the keywords of the `PackedExperts` that computes it on vLLM's order of rows.
_GATING: dict[str, dict[str, Any]] = {
    "silu": {"kind": "swiglu", "gate": "first"},
    "gelu": {"kind": "geglu", "gate": "first"},
    "gelu_tanh": {"kind": "geglu_tanh", "gate": "first"},
    "swigluoai": {"kind": "swiglu_clamped", "gate": "even", "alpha": 1.702, "limit": 7.0},
}


class PackedMoEMethod(FusedMoEMethodBase):
    """The loader gives the layer a `PackedExperts` as `layer.packed_experts`, in place of these parameters."""

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        shapes = {"w13": (inner * (2 if self.moe.is_act_and_mul else 1), hidden_size), "w2": (hidden_size, inner)}
        for name, (n, k) in shapes.items():
            tensors = {"weight": torch.empty(num_experts, n, k, dtype=params_dtype, device="meta")}
            if self.moe.has_bias:
                tensors["bias"] = torch.zeros(num_experts, n, dtype=params_dtype)
            for end, tensor in tensors.items():
                layer.register_parameter(f"{name}_{end}", parameter := nn.Parameter(tensor, requires_grad=False))
                set_weight_attrs(parameter, attributes)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **more: Any) -> Any:
        """The map gives another rank's expert the id -1, which adds nothing."""
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return layer.packed_experts(x, ids, topk_weights)


def from_stacks(layer: Any, stacks: Stacks, gate: str | None) -> PackedExperts:
    """Return this rank's part of a checkpoint's experts. `gate` is the order of `gate_up`, if that is not vLLM's."""
    settings, (local, inner) = _settings(layer), _own_part(layer)
    _refuse_misfits(layer, {name: (one.packed.shape, one.bias is not None) for name, one in stacks.items()})
    settings["gate"] = (gate or settings["gate"]) if "gate_up" in stacks else "first"
    whole = stacks["down"].in_features

    def cut(stack: PackedLinear, *runs: range) -> PackedLinear:
        """Take the runs of rows, or with none this rank's columns."""
        weight, bias = stack.packed, stack.bias
        if local != [*range(weight.shape[0])]:
            weight = PackedWeight.stack([weight.expert(number) for number in local])
        if len(inner) < whole:
            rows = [weight.rows(run.start, run.stop) for run in runs]
            weight = PackedWeight.cat(rows) if runs else weight.columns(inner.start, inner.stop)
        own = None if bias is None else bias.detach()[local].to(layer.params_dtype)
        if own is not None:
            own = torch.cat([own[:, run.start : run.stop] for run in runs], 1) if runs else own * (inner.start == 0)
        return PackedLinear.from_packed(replace(weight, dtype=layer.params_dtype), own)

    if "gate_up" not in stacks:
        gate_up = joined(cut(stacks["gate"], inner), cut(stacks["up"], inner))
    elif settings["gate"] == "even":
        gate_up = cut(stacks["gate_up"], range(2 * inner.start, 2 * inner.stop))
    else:
        gate_up = cut(stacks["gate_up"], inner, range(whole + inner.start, whole + inner.stop))
    return PackedExperts(gate_up, cut(stacks["down"]), **settings)


def load_floats(layer: Any, tensors: Mapping[str, Tensor]) -> None:
    """Copy in this rank's part of stacks of floats with names like `gate.weight`, as a GGUF file has them."""
    weights = {name.removesuffix(".weight"): one for name, one in tensors.items() if name.endswith(".weight")}
    _refuse_misfits(layer, {name: (tuple(one.shape), f"{name}.bias" in tensors) for name, one in weights.items()})
    local, inner = _own_part(layer)
    own, interleaves = slice(inner.start, inner.stop), _settings(layer)["gate"] == "even"
    for end in ("weight", "bias")[: 1 + layer.moe_config.has_bias]:
        both, down = tensors.get(f"gate_up.{end}"), tensors[f"down.{end}"][local]
        halves = (tensors[f"gate.{end}"], tensors[f"up.{end}"]) if both is None else both.chunk(2, 1)
        gate_up = torch.stack([half[local, own] for half in halves], 2 if interleaves else 1).flatten(1, 2)
        getattr(layer, f"w13_{end}").copy_(gate_up)
        getattr(layer, f"w2_{end}").copy_(down[..., own] if end == "weight" else down * (inner.start == 0))


def from_floats(layer: Any, gate_up: Tensor, down: Tensor, encode: Encode) -> PackedExperts:
    """Quantize this rank's part of the experts, which vLLM has loaded."""

    def stack(weights: Tensor, bias: Tensor | None) -> PackedLinear:
        return PackedLinear.from_packed(PackedWeight.stack([encode(linear_with(one)).packed for one in weights]), bias)

    biases = (getattr(layer, name, None) for name in ("w13_bias", "w2_bias"))
    return PackedExperts(stack(gate_up, next(biases)), stack(down, next(biases)), **_settings(layer))


def _settings(layer: Any) -> dict[str, Any]:
    if (name := layer.activation.value) not in _GATING:
        raise UnsupportedError(f"activation: expected one of {', '.join(_GATING)} for packed experts, got {name}")
    settings = _GATING[name]
    usual = {"swiglu_limit": settings.get("limit"), "swiglu_alpha": settings.get("alpha"), "swiglu_beta": None}
    for option, value in (usual | {"apply_router_weight_on_input": False}).items():
        if (given := getattr(layer, option)) not in (None, value):
            raise UnsupportedError(f"{option}: expected {value} for packed experts, got {given}")
    return settings | {"top_k": layer.top_k}


def _own_part(layer: Any) -> tuple[list[int], range]:
    """Return this rank's experts in their local order, and its features between `gate_up` and `down`."""
    config = layer.moe_config
    places = range(config.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
    local = sorted((number for number, place in enumerate(places) if place >= 0), key=places.__getitem__)
    size = config.intermediate_size_per_partition
    return local, range(config.tp_rank * size, (config.tp_rank + 1) * size)


def _refuse_misfits(layer: Any, found: Mapping[str, tuple[tuple[int, ...], bool]]) -> None:
    """`found` has each stack's shape, and whether it has a bias."""
    config = layer.moe_config
    if found.keys() not in ({"gate_up", "down"}, {"gate", "up", "down"}):
        raise InvalidProblemError(f"expected gate, up and down projections, got {', '.join(sorted(found)) or 'none'}")
    inner, hidden = config.intermediate_size_per_partition * config.tp_size, config.hidden_dim
    sizes = {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}
    for name, (shape, has_bias) in found.items():
        if shape != (expected := (config.num_experts, *sizes.get(name, (inner, hidden)))):
            raise InvalidProblemError(f"{name}: expected weights of the config's shape {expected}, got {shape}")
        if has_bias != config.has_bias:
            raise InvalidProblemError(f"{name}: expected {'a' if config.has_bias else 'no'} bias, as the config has")
