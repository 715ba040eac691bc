"""A dense layer's hooks: those that compute its weight, and those that should outlive it."""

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


def carry_hooks(dense: nn.Module, replacement: nn.Module) -> None:
    """The forward and backward hooks go on running, but for those that computed the dense layer's tensors."""
    torch_private.share_hooks(dense, replacement, lambda hook: not _computes_a_tensor(hook))
