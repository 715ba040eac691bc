"""Keeping `AveragedModel` from averaging codes, which are no numbers. It has no way to leave out a tensor."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from quantplan.interop import torch_private
from quantplan.torch.integrations.methods import OwnMethod
from quantplan.torch.nn.base import KeepsBuffers
from quantplan.torch.nn.linear import PackedLinear


def _exact_tensors(model: nn.Module) -> list[tuple[KeepsBuffers, str]]:
    """Return the owner and the name of each tensor that is to be copied: packed weights, and flags."""
    return [
        (module, name)
        for module in model.modules()
        if isinstance(module, KeepsBuffers)
        for name, tensor in module._kept().items()
        if isinstance(module, PackedLinear) or not tensor.is_floating_point()
    ]


def _update_parameters(averaged: Any, model: nn.Module) -> None:
    targets, sources = _exact_tensors(averaged.module), _exact_tensors(model)
    with torch_private.hiding_tensors([*targets, *sources]):
        type(averaged).update_parameters(averaged, model)
    with torch.no_grad():
        for (target, name), (source, _) in zip(targets, sources, strict=True):
            target._kept()[name].copy_(source._kept()[name])


def _on_wrapping(owner: Any, attribute: str, model: nn.Module | None) -> None:
    if isinstance(owner, AveragedModel) and model is not None and _exact_tensors(model):
        vars(owner)["update_parameters"] = OwnMethod(_update_parameters, owner)


def watch_for_averaging() -> None:
    register_module_module_registration_hook(_on_wrapping)
