"""An op's `Gradient` in torch's terms: what a call leaves on autograd's context, and what is made of that later."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from quantplan.core.op import Backward, Fields, Op
from quantplan.runtime.errors import UnsupportedError

Call: TypeAlias = Callable[[Op, Mapping[str, Any], Fields], Any]


def save(ctx: Any, op: Op, operands: Mapping[str, Any], fields: Fields) -> list[Tensor]:
    """`operands` are a call's inputs and its result. Returns the tensors among them that were saved."""
    assert op.function
    assert op.function.gradient
    shapes = {name: one.shape for name, one in operands.items() if isinstance(one, Tensor)}
    needed = {name: operands[name] for name in op.function.gradient.saves(fields)}
    tensors = {name: needed.pop(name) for name in [*needed] if name in shapes}
    ctx.call = op, fields, shapes, needed, [*tensors]
    ctx.save_for_backward(*tensors.values())
    return [*tensors.values()]


def gradients(ctx: Any, dy: Tensor, needed: Sequence[bool], call: Call) -> list[Tensor | None]:
    """One for each of the op's inputs."""
    op, fields, shapes, numbers, names = ctx.call
    saved = numbers | dict(zip(names, ctx.saved_tensors, strict=True))
    inputs = op.function.inputs
    wanted = [name for name, needs in zip(inputs, needed, strict=False) if needs]
    found = op.function.gradient.of(Backward(dy, saved, fields, shapes, wanted, call, torch.zeros_like))
    return [*map(found.get, inputs)]


def tangent(ctx: Any, tangents: Sequence[Tensor | None], call: Call) -> Any:
    """The result's, from one for each input. Only the first input and a bias are not constants."""
    op, fields, _, _, names = ctx.call
    function, first = op.function, tangents[0]
    given = dict(zip(function.inputs, tangents, strict=True))
    if function.gradient.diagonal and first is not None:
        return gradients(ctx, first, [True], call)[0]
    if not function.linear:
        raise UnsupportedError(f"{op.name} has no forward-mode derivative: use grad, vjp or jacrev")
    constants = dict(zip(names, ctx.saved_tensors, strict=True))
    return call(op, {**constants, function.inputs[0]: first, "bias": given.get("bias")}, fields)
