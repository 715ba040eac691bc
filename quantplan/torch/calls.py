"""One call of an op, by the way that whatever is watching it needs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.core.op import Fields, Op
from quantplan.interop import torch_private
from quantplan.torch import autograd
from quantplan.torch.library import dispatch


def call(op: Op, operands: Mapping[str, Any], fields: Fields) -> Any:
    """The op's result, or a list of them if it may have several."""
    assert op.function
    if op.function.gradient and torch_private.is_transforming():
        apply: Any = _Transformable.apply
        if torch.compiler.is_dynamo_compiling():  # it would trace `forward` alone
            apply = torch.compiler.disable(apply)
        return apply(op, _Whole(fields), *map(operands.get, op.function.inputs))
    return dispatch(op, operands, fields)


class _Whole:
    """`torch.func` takes apart every argument that is a container."""

    def __init__(self, fields: Fields) -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward mode, which cannot use the gradient that is registered with an op."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: Any, whole: _Whole, *inputs: Any) -> Any:
        return dispatch(op, dict(zip(op.function.inputs, inputs, strict=True)), whole.fields)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        op, whole, *values = inputs
        operands = dict(zip((*op.function.inputs, *op.function.results), (*values, output), strict=True))
        ctx.inputs = op.function.inputs
        ctx.save_for_forward(*autograd.save(ctx, op, operands, whole.fields))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return tuple(autograd.gradients(ctx, dy, (None, None, *ctx.inputs), call))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return autograd.tangent(ctx, tangents[2:], call)


def warn_if_trained(name: str, scale: Any) -> None:
    """For a scale of a function whose result is floats, and so may well be on the way to a loss."""
    if isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled():
        _warn_of_constant(name)


@torch_private.run_while_compiling
def _warn_of_constant(name: str) -> None:
    warnings.warn(
        f"{name} requires grad, but is a constant here and will not train. To train it, pass ones in its place and "
        "apply it yourself, as in fake_quantize(x / scale, 1.0) * scale. To keep it as it is, pass it detached",
        stacklevel=4,
    )
