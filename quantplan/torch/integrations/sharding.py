"""Letting the tools that handle only parameters see packed weights."""

from typing import TypeVar

from torch import Tensor, nn

from quantplan.torch.nn.base import making_state
from quantplan.torch.nn.linear import PackedLinear

M = TypeVar("M", bound=nn.Module)


def shardable(model: M, *, floats: bool = True) -> M:
    """Turn the packed weights of `model` into frozen parameters, which FSDP2 shards and accelerate offloads.

    They keep their names and memory. With `floats=False`, scales and FP8 codes stay buffers, which each rank holds
    whole: FSDP2 would round them to the `param_dtype` of a `MixedPrecisionPolicy`. Returns `model`.
    """
    frozen: dict[Tensor, nn.Parameter] = {}
    for layer in model.modules():
        if not isinstance(layer, PackedLinear):
            continue
        for name, plane in layer._planes().items():
            if not isinstance(plane, nn.Parameter) and plane.dim() and (floats or not plane.is_floating_point()):
                with making_state():
                    setattr(layer, name, frozen.setdefault(plane, nn.Parameter(plane, requires_grad=False)))
    return model
