"""PEFT's adapters on packed layers. PEFT has no registry of other kinds of layer, so this watches it wrap them."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from quantplan.torch.integrations.methods import OwnMethod
from quantplan.torch.nn.embedding import PackedEmbedding
from quantplan.torch.nn.experts import PackedExperts
from quantplan.torch.nn.linear import PackedLinear


def _merge_into_dense(adapter: Any, *args: Any, **keywords: Any) -> Any:
    """PEFT adds to `base_layer.weight` in place."""
    if isinstance(adapter.base_layer, PackedLinear):
        adapter.base_layer = adapter.base_layer.to_linear()
        adapter.base_layer.weight.requires_grad_(False)
    return type(adapter).merge(adapter, *args, **keywords)


def _on_wrapping(owner: Any, attribute: str, module: nn.Module | None) -> Any:
    if attribute == "base_layer" and isinstance(module, PackedLinear) and hasattr(type(owner), "merge"):
        owner.merge = OwnMethod(_merge_into_dense, owner)
    # `all-linear` finds the layers within these too, though it adapts neither of the dense modules that they stand for.
    return getattr(module, "base_layer", None) if isinstance(owner, PackedEmbedding | PackedExperts) else None


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_wrapping)
