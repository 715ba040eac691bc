"""A layer's calls on plain tensors, which skip torch's dispatcher: that would more than double their host time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.core.op import Fields, Op
from quantplan.core.shortcut import Shortcut
from quantplan.functional import calls
from quantplan.interop import torch_private
from quantplan.runtime.launch import Execute
from quantplan.torch.dispatch import autograd
from quantplan.torch.dispatch.calls import call, is_watched, may_autocast
from quantplan.torch.dispatch.library import autocast, dispatch


class Route:
    """An op with fixed fields. It holds the shortcut and the plan that served its latest call.

    It holds no tensor. Its shortcuts are `quantplan.functional`'s, so all layers of one form learn each token count
    once between them, and only so many are kept. `vet` sees the operands of any call that is unlike the latest.
    """

    def __init__(self, op: Op, fields: Fields, vet: Callable[[Mapping[str, Any]], None] = lambda operands: None):
        assert op.function
        self.op, self.fields, self.function, self.vet = op, fields, op.function, vet
        self.first, self.result = op.function.inputs[0], op.function.results[0]
        self._latest: tuple[Shortcut, Execute] = lambda *_: None, lambda *_: None
        self._for_gradient: Route | None = None

    def call(self, operands: dict[str, Any]) -> Any:
        """For when nothing `is_watched`. It takes over `operands`, and ignores those that the op does not have."""
        if may_autocast() and self.function.linear:
            self._cast(operands)
        if torch.is_grad_enabled():
            first, bias = operands[self.first], operands.get("bias")
            if (first.requires_grad or (bias is not None and bias.requires_grad)) and self.function.gradient:
                apply: Any = _apply_to_plain if torch_private.has_values(first) else _Tracked.apply
                return apply(first, bias, self, operands)
        shortcut, execute = self._latest  # as in `run`, whose own call would show in a layer's host time
        if not (bound := shortcut(operands)):
            return self._run_another(operands)[self.result]
        execute(*bound)
        return operands[self.result]

    def run(self, operands: dict[str, Any]) -> Mapping[str, Any]:
        """The op's results, among its operands."""
        shortcut, execute = self._latest
        if bound := shortcut(operands):
            execute(*bound)
            return operands
        return self._run_another(operands)

    def call_for_gradient(self, op: Op, operands: Mapping[str, Any], fields: Fields) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_watched(*operands.values()):
            return call(op, operands, fields)
        route = self._for_gradient
        if not (route and route.op is op and route.fields == fields):
            route = self._for_gradient = Route(op, fields)
        return route.call({**operands})

    def _run_another(self, operands: Mapping[str, Any]) -> Mapping[str, Any]:
        inputs = {name: operands.get(name) for name in self.function.inputs}
        self.vet(inputs)
        if not all(one is None or (torch_private.has_values(one) and not one.is_nested) for one in inputs.values()):
            done = dispatch(self.op, inputs, self.fields)
            return dict(zip(self.function.results, done if isinstance(done, list) else [done], strict=False))
        for shortcut, execute in calls.shortcuts_for(self.op, inputs, self.fields):
            if bound := shortcut(inputs):
                self._latest = shortcut, execute
                execute(*bound)
                return inputs
        with torch.no_grad():
            return calls.call(self.op, inputs, self.fields)

    def _cast(self, operands: dict[str, Any]) -> None:
        first, bias = operands[self.first], operands.get("bias")
        first = operands[self.first] = autocast("cuda" if first.is_cuda else "cpu", first)
        if bias is not None and bias.is_floating_point() and first.is_floating_point():
            operands["bias"] = bias.to(first.dtype)


class _Tracked(torch.autograd.Function):
    """Only the first input and the bias can have gradients, so autograd is shown no others."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, bias: Tensor | None, route: Route, operands: dict[str, Any]) -> Any:
        result = operands[route.result] = route.run(operands)[route.result]
        ctx.route = route
        autograd.save(ctx, route.op, operands, route.fields)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        route = ctx.route
        found = autograd.gradients(ctx, dy, (route.first, "bias"), route.call_for_gradient)
        return *found, None, None


_apply_to_plain = torch_private.bare_apply(_Tracked)
