"""What `DistributedDataParallel` must be told of our modules. They cannot tell it, as it asks only the outermost one.

It copies rank 0's buffers to the others as it starts, which is wanted. It would do so again before each forward pass,
which for packed weights costs the whole model's bytes, and spoils the weights that an earlier pass saved.

It takes parameters to stay equal once they are. But each rank starts its learnt scales from its own input.
"""

from typing import Any

import torch
from torch import distributed, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from quantplan.interop import torch_private
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.qat.learnt_scales import LearntScales


class _StopBroadcasts:
    """A hook that acts before the first forward pass, when DDP has started."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, ddp: nn.Module, args: Any) -> None:
        if self.names:
            torch_private.stop_broadcasting(ddp, self.names)
            self.names = []


class _ShareFirstScales:
    """A hook that acts after each forward pass in training, until every learnt scale has started on some rank."""

    def __init__(self, modules: list[LearntScales]) -> None:
        self.modules = modules

    def __call__(self, ddp: Any, args: Any, output: Any) -> None:
        if self.modules and ddp.training and torch.is_grad_enabled():
            self.modules = [one for one in self.modules if not _share(one, ddp.process_group)]


@torch.no_grad()
def _share(module: LearntScales, group: Any) -> bool:
    """Give each scale its value on the first rank that has started it, and return whether all have been started."""
    rank, nobody = group.rank(), group.size()
    first = torch.where(module._waiting(), nobody, rank)
    distributed.all_reduce(first, distributed.ReduceOp.MIN, group)
    values = torch.stack([*module.parameters()]).where(first == rank, 0)
    distributed.all_reduce(values, group=group)
    module._start(values, first < nobody)
    return bool((first < nobody).all())


def _on_wrapping(owner: nn.Module, attribute: str, model: nn.Module | None) -> None:
    if isinstance(owner, DistributedDataParallel) and model is not None:
        layers = [(path, one) for path, one in model.named_modules() if isinstance(one, PackedLinear)]
        if names := [name for path, layer in layers for name, _ in layer.named_buffers(path, recurse=False)]:
            owner.register_forward_pre_hook(_StopBroadcasts(names))
        if learning := [one for one in model.modules() if isinstance(one, LearntScales) and one.learnable]:
            owner.register_forward_hook(_ShareFirstScales(learning))


def watch_for_ddp() -> None:
    register_module_module_registration_hook(_on_wrapping)
