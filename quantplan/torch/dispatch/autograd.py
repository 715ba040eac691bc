"""An op's `Gradient` in torch's terms: what a call leaves on autograd's context, and what is made of that later."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

from quantplan.core.op import Backward, Fields, Op
from quantplan.runtime.errors import UnsupportedError

Call: TypeAlias = Callable[[Op, Mapping[str, Any], Fields], Any]


def save(ctx: Any, op: Any, operands: Mapping[str, Any], fields: Fields) -> list[Tensor]:
    """`operands` are a call's inputs and its result. Returns the tensors among them that were saved."""
    function, names, tensors, numbers = op.function, [], [], {}
    for name in function.gradient.saves(fields, operands):
        if (value := operands.get(name)) is not None and isinstance(value, Tensor):  # the first test is far quicker
            names.append(name)
            tensors.append(value)
        else:
            numbers[name] = value
    first = function.inputs[0]
    ctx.call = op, fields, {first: operands[first].shape}, numbers, names
    ctx.save_for_backward(*tensors)
    return tensors


def results_by_name(ctx: Any, op: Any, inputs: Mapping[str, Any], output: Any) -> dict[str, Tensor]:
    """Name what an op returned. Of several results, autograd is told to follow only the one that has a gradient."""
    if isinstance(output, Tensor):
        return {op.function.results[0]: output}
    ctx.results = [name for name in op.function.results if inputs.get(name) is None][: len(output)]
    results = dict(zip(ctx.results, output, strict=True))
    ctx.mark_non_differentiable(*(one for name, one in results.items() if name != op.function.gradient.result))
    ctx.set_materialize_grads(False)
    return results


def gradients(ctx: Any, dy: Any, inputs: Sequence[str | None], call: Call) -> list[Tensor | None]:
    """One for each of the arguments that autograd was shown, whose names are `inputs`.

    `dy` is the result's gradient, or a sequence with an item for each of several results.
    """
    if not isinstance(dy, Tensor):
        dy = dict(zip(ctx.results, dy, strict=True)).get(ctx.call[0].function.gradient.result)
        if dy is None:
            return [None] * len(inputs)
    wanted = [*compress(inputs, ctx.needs_input_grad)]
    return [*map(_derive(ctx, dy, wanted, call).get, inputs)]


def _derive(ctx: Any, dy: Tensor, wanted: Any, call: Call) -> Any:
    op, fields, shapes, numbers, names = ctx.call
    saved = dict(zip(names, ctx.saved_tensors, strict=True), **numbers)
    return op.function.gradient.of(
        Backward(dy, saved, fields, shapes, wanted, call, torch.zeros_like, scatter_add, sum_rows, Tensor.type_as)
    )


def sum_rows(x: Tensor, ids: Tensor | None = None, count: int = 0) -> Tensor:
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    if ids is None:
        return rows.sum(0, dtype=x.dtype)  # whatever autocast says
    places = ids.flatten().long().where((ids.flatten() >= 0) & (ids.flatten() < count), count)
    sums = rows.new_zeros(count + 1, x.shape[-1], dtype=torch.float32)
    return sums.index_put((places,), rows.float(), accumulate=True)[:count].to(x.dtype)  # which sorts, on a GPU


def scatter_add(x: Tensor, index: Tensor) -> Tensor:
    width = x.shape[-1]
    inside = (index >= 0) & (index < width)
    return torch.zeros_like(x).scatter_add(-1, (index * inside).long().expand(x.shape), x.where(inside, 0))


def with_gradient_times(x: Tensor, factor: float) -> Tensor:
    """Just its values, in a tensor of their own."""
    return x.detach() + (x - x.detach()) * factor


def tangent(ctx: Any, tangents: Sequence[Tensor | None], call: Call) -> Any:
    """The result's, from one for each input. Only the first input and a bias are not constants."""
    op, fields, _, numbers, names = ctx.call
    function, first = op.function, tangents[0]
    given = dict(zip(function.inputs, tangents, strict=True))
    if function.gradient.result and function.gradient.result not in ctx.results:
        return (None,) * len(ctx.results)
    if function.gradient.diagonal and first is not None:
        found = _derive(ctx, first, [name for name, one in given.items() if one is not None], call)
        if found.keys() == {function.inputs[0]}:  # or else a scale is learnt, whose tangent would be lost
            return found[function.inputs[0]]
    if not function.linear or fields.get("gated") or given.get("routing_weights") is not None:
        raise UnsupportedError(f"{op.name} has no forward-mode derivative: use grad, vjp or jacrev")
    constants = dict(zip(names, ctx.saved_tensors, strict=True), **numbers)
    return call(op, {**constants, function.inputs[0]: first, "bias": given.get("bias")}, fields)
