"""PEFT's adapters on packed layers. PEFT has no registry of other kinds of layer, so this watches it wrap them.

A packed linear layer is adapted as it is. Whatever PEFT would train in full, or store in the adapter, becomes dense
first. Packed experts are shown to PEFT as the dense module that they stand for, so that an adapter fits either.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from quantplan.runtime.errors import UnsupportedError
from quantplan.torch.integrations.methods import OwnMethod
from quantplan.torch.nn.embedding import PackedEmbedding
from quantplan.torch.nn.experts import LowRank, PackedExperts
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.nn.unpacking import linear_of, outermost_packed, to_dense, unpack

MERGED_FROM = "quantplan_merged_from"  # on a module that a merge made dense, and in a config: the weights' old layouts


class WhilePreparing:
    """As a model's `is_loaded_in_8bit`, it is true only to `prepare_model_for_kbit_training`.

    That turns checkpointing on for none but the libraries that it knows. Other readers would ask for bitsandbytes.
    """

    def __bool__(self) -> bool:
        return sys._getframe(1).f_code.co_name == "prepare_model_for_kbit_training"


def _inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **keywords: Any) -> None:
    config = tuner.peft_config[adapter_name]
    _refuse_misfits(model, config)
    unpack(model, _to_be_dense(model, config))
    with _showing_originals(model):
        type(tuner).inject_adapter(tuner, model, adapter_name, *args, **keywords)
    for wrapper in model.modules():
        if hasattr(type(wrapper), "get_param") and isinstance(wrapper.get_base_layer(), PackedExperts):  # type: ignore[operator]
            vars(wrapper).update({name: OwnMethod(method, wrapper) for name, method in _ON_EXPERTS.items()})


def _refuse_misfits(model: nn.Module, config: Any) -> None:
    for name, module in outermost_packed(model):
        if getattr(config, "init_lora_weights", None) == "loftq":
            raise UnsupportedError(f"init_lora_weights: LoftQ starts from dense weights, and {name} is packed")
        if isinstance(module, PackedExperts) and module.down.bias is not None and getattr(config, "bias", "") == "all":
            raise UnsupportedError(f"bias: expected none or lora_only, as an adapter cannot hold the biases of {name}")


def _to_be_dense(model: Any, config: Any) -> list[str]:
    """An adapter on a head or an embedding stores that layer's weight too, so those are among them."""
    packed, targets = dict(outermost_packed(model)), sys.modules["peft"].tuners.tuners_utils.check_target_module_exists
    embeddings = [name for name, one in packed.items() if isinstance(one, PackedEmbedding)]
    ends = {linear_of(packed[name]) for name in embeddings} | {getattr(model, "get_output_embeddings", type(None))()}
    saved, parameters = (getattr(config, one, None) or () for one in ("modules_to_save", "target_parameters"))

    def matches(name: str, suffixes: Any) -> bool:
        return f".{name}".endswith(tuple(f".{one}" for one in suffixes))

    names = [name for name, _ in model.named_modules(remove_duplicate=False) if matches(name, saved)]
    names += [name for name in packed if matches(f"{name}.weight", parameters)]
    if getattr(config, "target_modules", None):
        names += [name for name, one in packed.items() if linear_of(one) in ends and targets(config, name)]
    trains_tokens = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None)
    return names + ([name for name, one in packed.items() if linear_of(one) in ends] if trains_tokens else [])


@contextmanager
def _showing_originals(model: nn.Module) -> Iterator[None]:
    """This also hides the layers within embeddings and experts, which `all-linear` would find."""
    hidden: dict[nn.Module, nn.Module] = {}
    for name, packed in [*outermost_packed(model)]:
        if not isinstance(packed, PackedLinear):
            original = getattr(packed, "original", None)
            model.set_submodule(name, shown := original.hollow(packed) if original else nn.Module())
            hidden[shown] = packed.requires_grad_(False)
    try:
        yield
    finally:
        for name, shown in [*model.named_modules(remove_duplicate=False)]:
            if shown in hidden:
                model.set_submodule(name, hidden[shown])


def _make_base_dense(wrapper: Any) -> None:
    """PEFT merges by adding to the base layer's weight in place."""
    while hasattr(wrapper.base_layer, "base_layer"):
        wrapper = wrapper.base_layer
    if isinstance(wrapper.base_layer, PackedLinear | PackedExperts):
        parts = {name: one for name, one in wrapper.base_layer.named_modules() if isinstance(one, PackedLinear)}
        wrapper.base_layer = to_dense(wrapper.base_layer).requires_grad_(False)
        vars(wrapper.base_layer)[MERGED_FROM] = {name: str(one._layout) for name, one in parts.items()}


def _merge_into_dense(wrapper: Any, *args: Any, **keywords: Any) -> Any:
    _make_base_dense(wrapper)
    return type(wrapper).merge(wrapper, *args, **keywords)


def _unload(wrapper: Any, merge: bool, *args: Any, **keywords: Any) -> Any:
    if merge:
        _make_base_dense(wrapper)
    return type(wrapper).unload_and_optionally_merge_module(wrapper, merge, *args, **keywords)


def _get_param(wrapper: Any) -> Any:
    if (original := getattr(base := wrapper.get_base_layer(), "original", None)) is None:
        return type(wrapper).get_param(wrapper)
    return original.like(base, wrapper.parameter_name)


def _forward(wrapper: Any, x: Tensor, *args: Any, adapters: tuple[LowRank, ...] = (), **keywords: Any) -> Any:
    """PEFT would add each product of A and B to a dense stack. Each weight has a wrapper, one inside another."""
    experts = wrapper.get_base_layer()
    if not isinstance(experts, PackedExperts) or not experts.original or "adapter_names" in keywords:
        return type(wrapper).forward(wrapper, x, *args, **keywords)
    for name in () if wrapper.disable_adapters else wrapper.active_adapters:
        if name in wrapper.lora_A:
            left, right, scaling = wrapper.get_delta_factors(name)
            adapters += (experts.original.low_rank(experts, wrapper.parameter_name, left, right * scaling),)
    return wrapper.base_layer(x, *args, adapters=adapters, **keywords)


_ON_EXPERTS: dict[str, Any] = {  # for PEFT's wrapper of a parameter
    "forward": _forward,
    "get_param": _get_param,
    "merge": _merge_into_dense,
    "unload_and_optionally_merge_module": _unload,
}


def _on_wrapping(owner: Any, attribute: str, module: Any) -> None:
    if attribute == "base_layer" and isinstance(module, PackedLinear) and hasattr(type(owner), "merge"):
        owner.merge = OwnMethod(_merge_into_dense, owner)
    if attribute == "model" and hasattr(type(owner), "inject_adapter") and any(outermost_packed(module)):
        owner.inject_adapter = OwnMethod(_inject_adapter, owner)


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_wrapping)
