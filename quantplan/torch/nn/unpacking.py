"""Putting dense modules back in the places of packed ones."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from quantplan.runtime.errors import UnsupportedError
from quantplan.torch.nn.embedding import PackedEmbedding
from quantplan.torch.nn.experts import PackedExperts
from quantplan.torch.nn.hooks import carry_hooks
from quantplan.torch.nn.linear import PackedLinear


def outermost_packed(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each packed module that stands for a dense one, under every name that it has, and none within those."""
    within = None
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedLinear | PackedEmbedding | PackedExperts) and not name.startswith(within or ()):
            within = f"{name}."
            yield name, module


def linear_of(module: Any) -> PackedLinear:
    layer: PackedLinear = module.layer if isinstance(module, PackedEmbedding) else module
    return layer


def unpack(model: nn.Module, names: Collection[str], dtype: torch.dtype | None = None) -> None:
    """Make the packed modules at or within `names` dense. So becomes what is tied to one, and it stays tied."""
    modules, starts = dict(outermost_packed(model)), tuple(f"{name}.".lstrip(".") for name in names)
    chosen = {linear_of(one) for name, one in modules.items() if f"{name}.".startswith(starts)}
    weights: dict[nn.Module, nn.Parameter] = {}
    for name, packed in modules.items():
        if linear_of(packed) not in chosen:
            continue
        dense = to_dense(packed, dtype)
        if not isinstance(packed, PackedExperts):
            dense.weight = weights.setdefault(linear_of(packed), dense.weight)
        model.set_submodule(name, in_own_layout(dense))


def to_dense(packed: Any, dtype: torch.dtype | None = None) -> Any:
    """Return a module with its values and its hooks. That of a linear layer is an `nn.Linear`, whatever it once was."""
    if any(getattr(getattr(one, "_hf_hook", None), "offload", False) for one in packed.modules()):
        raise UnsupportedError("expected packed layers in memory to make them dense, got offloaded ones")
    if isinstance(packed, PackedEmbedding):
        dense: nn.Module = packed.to_embedding(dtype)
    elif isinstance(packed, PackedLinear):
        remember_conv1d(dense := packed.to_linear(dtype), conv1d_of(packed))
    elif packed.original is None:
        raise UnsupportedError("expected experts that were loaded in place of dense ones, to make them dense again")
    else:
        dense = packed.original.holding(packed, dtype)
    carry_hooks(packed, dense)
    return dense


def remember_conv1d(layer: nn.Module, kind: type | None) -> None:
    """Note that a linear layer stands for a module of this class, transformers' `Conv1D`, which has the transpose."""
    if kind is not None:
        vars(layer)["_conv1d"] = kind


def conv1d_of(layer: nn.Module) -> Any:
    return vars(layer).get("_conv1d")


def in_own_layout(dense: Any) -> Any:
    """Return the `Conv1D` that a dense layer stands for, if any, and otherwise that module itself."""
    if type(dense) is not nn.Linear or not (kind := conv1d_of(dense)):
        return dense
    with torch.device("meta"):
        conv = kind(dense.out_features, dense.in_features)
    conv.weight, conv.bias = nn.Parameter(dense.weight.detach().T.contiguous(), dense.weight.requires_grad), dense.bias
    carry_hooks(dense, conv)
    return conv.train(dense.training)
