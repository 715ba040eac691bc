"""Loading ahead of time the kernels that a model's packed layers can need."""

from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.core.op import Backward, Fields, Like, Op
from quantplan.core.plan import Descriptor
from quantplan.core.warming import load_kernels
from quantplan.functional.calls import frugal
from quantplan.interop.devices import device_name
from quantplan.runtime.errors import InvalidProblemError, QuantPlanError
from quantplan.torch.packed import PackedLinear


def warm(model: nn.Module, max_tokens: int) -> None:
    """Load every kernel that the packed layers of `model` can need for up to `max_tokens` rows, forward or backward.

    Kernels that are not in the disk cache compile in several processes, under a progress bar. They are for the devices
    and float types that the model has now, and for autocast's type if that is on.
    """
    if not isinstance(max_tokens, Integral) or isinstance(max_tokens, bool) or max_tokens < 1:
        raise InvalidProblemError(f"max_tokens: expected a positive integer, got {max_tokens!r}")
    problems, usual = [], _usual_type(model)
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            try:
                layer._check()
                device = device_name(layer.weight.device)
            except QuantPlanError as error:
                raise type(error)(f"{name or 'model'}: {error}") from None
            kind = layer.weight.device.type
            lowered = [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
            for dtype in dict.fromkeys([layer._float_type, *usual, *lowered]):
                problems += [(desc, device) for desc in _descriptors(layer, int(max_tokens), dtype)]
    load_kernels(problems, frugal(None))


def _usual_type(model: nn.Module) -> list[torch.dtype]:
    """That of most of its parameters, if it has any. A layer that was made from packed bytes cannot know it."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in filter(Tensor.is_floating_point, model.parameters()):
        counts[parameter.dtype] += parameter.numel()
    return [dtype for dtype, _ in counts.most_common(1)]


def _descriptors(layer: PackedLinear, tokens: int, dtype: torch.dtype) -> Iterator[Descriptor[Any]]:
    """Of the layer's op, and of those that its gradient calls."""
    op, fields, tensors = layer._op, layer._fields(), layer._tensors()
    assert op.function
    assert op.function.gradient
    x, dy = (Like((tokens, width), dtype) for width in (layer.in_features, layer.out_features))
    calls: list[tuple[Op, Mapping[str, Any], Fields]] = [(op, {"activation": x, **tensors}, fields)]
    saved, shapes = {name: tensors[name] for name in op.function.gradient.saves(fields)}, {"activation": x.shape}
    op.function.gradient.of(Backward(dy, saved, fields, shapes, shapes, lambda *call: calls.append(call), Like.of))
    for op, operands, fields in calls:
        assert op.function
        likes = (Like.of(operands.get(name)) for name in op.function.inputs)
        yield op.descriptor(**op.function.infer(fields, *likes), variable_m=True)
