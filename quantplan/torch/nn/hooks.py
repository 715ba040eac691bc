"""A dense layer's hooks: those that compute its weight, and those that should outlive it."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from quantplan.interop import torch_private
from quantplan.runtime.errors import UnsupportedError


def _computes_a_tensor(hook: Any) -> bool:
    return isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)


def current_weight(layer: Any) -> Tensor:
    """The weight that the next call would use. Under `weight_norm` and the like, `weight` is the last call's."""
    hooks = torch_private.forward_pre_hooks(layer)
    known = [*filter(_computes_a_tensor, hooks)]
    with torch.no_grad():
        for hook in known:
            hook(layer, ())
    if hooks and not known and "weight" in vars(layer):  # and so is neither a parameter nor a buffer
        raise UnsupportedError("weight: expected a parameter, got a tensor that a hook may compute: remove the hook")
    weight: Tensor = layer.weight
    return weight


def refuse_own_forward(name: str, dense: nn.Module) -> None:
    """No other layer can do what a `forward` that was set on this one does, unless accelerate's hook set it."""
    own = vars(dense).get("_old_forward" if hasattr(dense, "_hf_hook") else "forward")
    if own is not None and getattr(own, "__func__", None) is not type(dense).forward:
        raise UnsupportedError(f"{name}: expected its class's forward, got one set on it: skip it, or set that later")


def carry_hooks(dense: nn.Module, replacement: nn.Module) -> None:
    """The forward and backward hooks go on running, but for those that computed the dense layer's tensors."""
    torch_private.share_hooks(dense, replacement, lambda hook: not _computes_a_tensor(hook))
    if hook := getattr(dense, "_hf_hook", None):  # which moves the input to the layer's device
        import_module("accelerate.hooks").add_hook_to_module(replacement, hook)
