"""Letting PEFT merge an adapter into a packed layer, by making that layer dense first.

PEFT adds to `base_layer.weight` in place, and has no registry of other kinds of layer.
"""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from quantplan.torch.packed import PackedLinear
from quantplan.transformers.layers import SeenAsLinear
from quantplan.transformers.methods import OwnMethod


def _merge_into_dense(adapter: Any, *args: Any, **keywords: Any) -> Any:
    if isinstance(adapter.base_layer, PackedLinear):
        adapter.base_layer = adapter.base_layer.to_linear()
        adapter.base_layer.weight.requires_grad_(False)
    return type(adapter).merge(adapter, *args, **keywords)


def _on_wrapping(owner: Any, attribute: str, layer: nn.Module | None) -> None:
    if attribute == "base_layer" and isinstance(layer, SeenAsLinear) and hasattr(type(owner), "merge"):
        owner.merge = OwnMethod(_merge_into_dense, owner)


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_wrapping)
