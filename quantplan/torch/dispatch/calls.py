"""One call of an op, by the way that whatever is watching it needs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.core.op import Fields, Function, Op
from quantplan.interop import torch_private
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.dispatch import autograd
from quantplan.torch.dispatch.library import compute, dispatch

is_watched = torch_private.watch_test()
may_autocast = torch_private.autocast_test()
_PLAIN_VALUES = frozenset([int, float, str, torch.dtype])  # which a schema would pass on as they are


def call(op: Op, operands: Mapping[str, Any], fields: Fields, out: Tensor | None = None) -> Any:
    """Return the op's result, or a list of them if it may have several. A GEMM can write its result to `out`."""
    assert op.function
    if out is not None:
        if torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in (out, *operands.values())):
            raise InvalidProblemError("out: expected None, as a tensor requires grad: use torch.no_grad()")
        dispatch(op, operands, fields, out)
        return out
    if not torch.compiler.is_dynamo_compiling() and _is_plain(op.function, operands, fields):
        return compute(op, op.function, {name: operands.get(name) for name in op.function.inputs}, fields)
    if op.function.gradient and torch_private.is_transforming():
        apply: Any = _Transformable.apply
        if torch.compiler.is_dynamo_compiling():  # it would trace `forward` alone
            apply = torch.compiler.disable(apply)
        return apply(op, _Whole(fields), *map(operands.get, op.function.inputs))
    return dispatch(op, operands, fields)


def _is_plain(function: Function, operands: Mapping[str, Any], fields: Fields) -> bool:
    """Whether the dispatcher would have nothing to do but take time."""
    tracking = function.gradient and torch.is_grad_enabled()
    for name, value in operands.items():
        if isinstance(value, Tensor):
            if (tracking and value.requires_grad) or not torch_private.has_values(value):
                return False
        elif not (value is None or (type(value) in (int, float) and name in function.numbers)):
            return False
    simple = _PLAIN_VALUES.issuperset(map(type, fields.values()))
    return simple and not is_watched(*operands.values()) and not (function.linear and may_autocast())


class _Whole:
    """`torch.func` takes apart every argument that is a container."""

    def __init__(self, fields: Fields) -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward mode, which cannot use the gradient that is registered with an op."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: Any, whole: _Whole, *inputs: Any) -> Any:
        result = dispatch(op, dict(zip(op.function.inputs, inputs, strict=True)), whole.fields)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, whole, *values = inputs
        operands = dict(zip(op.function.inputs, values, strict=True))
        operands |= autograd.results_by_name(ctx, op, operands, output)
        ctx.inputs = op.function.inputs
        ctx.save_for_forward(*autograd.save(ctx, op, operands, whole.fields))

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Tensor) -> Any:
        return tuple(autograd.gradients(ctx, (dy, *others) if others else dy, (None, None, *ctx.inputs), call))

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
        f"{name} requires grad, but is a constant here and will not train. fake_quantize(learnable=True) trains its "
        "scale. To keep it as it is, pass it detached",
        stacklevel=4,
    )
