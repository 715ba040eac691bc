"""Keeping `DistributedDataParallel` from broadcasting packed weights, which never change.

It copies rank 0's buffers to the others as it starts, which is wanted. It would do so again before each forward pass,
which costs the whole model's bytes and spoils the weights that an earlier pass saved. A layer cannot say so itself,
since DDP asks only the outermost module.
"""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from quantplan.interop import torch_private
from quantplan.torch.nn.linear import PackedLinear


class _StopBroadcasts:
    """A hook that acts before the first forward pass, when DDP has started."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, ddp: nn.Module, args: Any) -> None:
        if self.names:
            torch_private.stop_broadcasting(ddp, self.names)
            self.names = []


def _on_wrapping(owner: nn.Module, attribute: str, model: nn.Module | None) -> None:
    if isinstance(owner, DistributedDataParallel) and model is not None:
        layers = [(path, one) for path, one in model.named_modules() if isinstance(one, PackedLinear)]
        if names := [name for path, layer in layers for name, _ in layer.named_buffers(path, recurse=False)]:
            owner.register_forward_pre_hook(_StopBroadcasts(names))


def watch_for_ddp() -> None:
    register_module_module_registration_hook(_on_wrapping)
