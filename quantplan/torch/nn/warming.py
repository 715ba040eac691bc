"""Loading ahead of time the kernels that a model's packed layers can need."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.core.op import Fields
from quantplan.core.warming import load_kernels
from quantplan.functional.calls import frugal, warming
from quantplan.interop.devices import device_name
from quantplan.ops.gemm.problem import token_buckets
from quantplan.runtime.errors import InvalidProblemError, QuantPlanError
from quantplan.torch.nn.embedding import PackedEmbedding
from quantplan.torch.nn.experts import PackedExperts
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.product import descriptors


def warm(model: nn.Module, max_tokens: int, *, backward: bool = True, constant_weight: bool = False) -> None:
    """Load every kernel that the packed layers of `model` can need for up to `max_tokens` rows.

    Kernels that are not in the disk cache compile in several processes, under a progress bar. They are for the devices
    and float types that the model has now, and for autocast's type if that is on. `backward=False` leaves out those of
    gradients. `constant_weight` prepares the plans for calls of `packed_linear` that make that promise.
    """
    if not isinstance(max_tokens, Integral) or isinstance(max_tokens, bool) or max_tokens < 1:
        raise InvalidProblemError(f"max_tokens: expected a positive integer, got {max_tokens!r}")
    warm_layers(model, int(max_tokens), backward, lambda layer: {"constant_weight": constant_weight})
    for embedding in (one for one in model.modules() if isinstance(one, PackedEmbedding)):
        warm_embedding(embedding.forward, int(max_tokens), embedding.layer.packed.device)


def warm_layers(model: nn.Module, max_tokens: int, backward: bool, fields_of: Callable[[nn.Module], Fields]) -> None:
    """Load the kernels of the GEMMs and of the ops around them. `fields_of` gives those of a linear layer's calls."""
    problems, usual = [], _usual_type(model)
    for name, module in model.named_modules():
        if not (isinstance(module, PackedExperts) or (isinstance(module, PackedLinear) and not module.experts)):
            continue
        layer = next(one for one in module.modules() if isinstance(one, PackedLinear))
        try:
            device, kind = device_name((weight := layer.packed).device), weight.device.type
            lowered = [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
            for dtype in dict.fromkeys([weight.dtype, *usual, *lowered]):
                calls: Any = (
                    partial(descriptors, weight, **fields_of(layer)) if module is layer else module._descriptors
                )
                problems += [(desc, device) for desc in calls(max_tokens, dtype, backward)]
        except QuantPlanError as error:
            raise type(error)(f"{name or 'model'}: {error}") from None
    load_kernels(problems, frugal(None))


def warm_embedding(look_up: Callable[[Tensor], object], max_tokens: int, device: torch.device) -> None:
    """Which op decodes the rows is up to their format, so this looks some up."""
    with warming():
        for count in token_buckets(max_tokens):
            look_up(torch.zeros(count, dtype=torch.int64, device=device))


def _usual_type(model: nn.Module) -> list[torch.dtype]:
    """That of most of its parameters, if it has any. A layer that was made from packed bytes cannot know it."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in filter(Tensor.is_floating_point, model.parameters()):
        counts[parameter.dtype] += parameter.numel()
    return [dtype for dtype, _ in counts.most_common(1)]
