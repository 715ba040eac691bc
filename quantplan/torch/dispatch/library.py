"""The ops under `torch.ops.quantplan`, one for each op that has a function.

An op takes its tensors in order, and the descriptor's fields as keywords. An operand that is given as a number comes
as the keyword `<name>_value`. `Library.impl` costs a quarter of the host time of `custom_op`.

An input that was added after the op's release has a default. A GEMM that is given its output is `<op>_out`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from enum import Enum
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from quantplan.core.op import OPS, Fields, Function, Like, Op
from quantplan.core.schema import SIZE, field_parts
from quantplan.functional import calls
from quantplan.interop import torch_private
from quantplan.interop.allocation import torch_type
from quantplan.interop.elements import dtype_name
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.dispatch import autograd

ops: Any = torch.ops.quantplan
_LIBRARY = torch.library.Library("quantplan", "DEF")
_NUMBERS: dict[str, str] = {}  # the keyword for each operand that may be a number
_NOT_TEXT: set[str] = set()  # the fields that are no string in a schema
_FIELDS: dict[str, frozenset[str]] = {}  # of each op
_ALIASED = "expert_ids", "seed"  # stored programs call `<op>_with_<input>` for these


def dispatch(op: Op, operands: Mapping[str, Any], fields: Fields, out: Tensor | None = None) -> Any:
    """Call the torch op, with the operands and fields put as its schema has them."""
    assert op.function
    function, tensors, given = op.function, [], {}
    for name in function.inputs:
        value = operands.get(name)
        if name in _NUMBERS and not (value is None or isinstance(value, Tensor)):
            given[_NUMBERS[name]], value = _number(value), None
        tensors.append(value)
    for name, value in fields.items():
        if value is not None:
            if name not in _FIELDS[op.name]:
                raise InvalidProblemError(f"{name}: expected a field of {op.name}")
            given[name] = _number(value) if name in _NOT_TEXT else _text(value)
    if out is not None:
        return getattr(ops, f"{op.name}_out").default(out, *tensors, **given)
    return getattr(ops, op.name).default(*tensors, **given)


def compute(op: Op, function: Function, operands: dict[str, Any], fields: Fields) -> Any:
    """What the torch op returns, unseen by torch."""
    new = [name for name in function.results if operands.get(name) is None]
    with torch.no_grad():
        done = calls.call(op, operands, fields)
    return [done[name] for name in new if done.get(name) is not None] if len(function.results) > 1 else done[new[0]]


def autocast(device: str, activation: Tensor) -> Tensor:
    """A product's activation as `linear` would have it. The bias follows it, and the weight's scales do not."""
    if torch.is_autocast_enabled(device) and activation.dtype in (torch.float16, torch.bfloat16, torch.float32):
        return activation.to(torch.get_autocast_dtype(device))
    return activation


def _number(value: Any) -> Any:
    """A schema takes few of NumPy's numbers. The compiler sees them as arrays with no axes."""
    if isinstance(value, (list, tuple)):
        return [_number(one) for one in value]
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and not value.ndim else value


def _text(value: Any) -> str:
    if isinstance(value, Enum) and not isinstance(value, str):
        return value.name
    return str(value) if isinstance(value, str | torch.dtype) else dtype_name(value)


def _field_type(parts: list[Any]) -> str:
    scalar = "SymInt" if SIZE in parts else next((kind.__name__ for kind in (int, float, bool) if kind in parts), "str")
    return scalar + "[]" * (tuple in parts)


def _arguments(op: Op, function: Function) -> str:
    optional = {name for name, one in op.args.__dataclass_fields__.items() if one.default is not MISSING}
    types = {name: _field_type(parts) for name, parts in field_parts(op.descriptor).items()}
    _FIELDS[op.name] = frozenset(types)
    _NUMBERS.update((name, f"{name}_value") for name in function.numbers)
    _NOT_TEXT.update(name for name, kind in types.items() if kind != "str")
    arguments = [
        *(
            f"Tensor{'?' * (name in (*optional, *function.numbers))} {name}{'=None' * (name in function.added)}"
            for name in function.inputs
        ),
        "*",
        *(f"Scalar? {_NUMBERS[name]}=None" for name in function.numbers),
        *(f"{kind}? {name}=None" for name, kind in types.items()),
    ]
    return ", ".join(arguments)


def _operands(function: Function, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes the numbers out of `keywords`, which leaves the fields. torch leaves out the last inputs' defaults."""
    operands = dict(zip_longest(function.inputs, tensors))
    for name in function.numbers:
        operands[name] = keywords.pop(_NUMBERS[name], operands[name])
    return operands


def _refuse_forward_mode(op: Op, function: Function) -> None:
    """torch gives an op no way to carry a tangent, and would take the missing one for zero."""
    if function.gradient and torch_private.follows_tangents():
        raise UnsupportedError(f"{op.name}: forward-mode derivatives need the function of quantplan.torch")


def _real(op: Op, function: Function, /, *tensors: Any, **fields: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # it has given up on the caller, and would try each frame below
        return torch.compiler.disable(_real)(op, function, *tensors, **fields)
    _refuse_forward_mode(op, function)
    return compute(op, function, _operands(function, tensors, fields), fields)


def _fake(op: Op, function: Function, /, *tensors: Any, **fields: Any) -> Any:
    _refuse_forward_mode(op, function)
    likes: Any = [*map(Like.of, _operands(function, tensors, fields).values())]
    shapes = op.results(op.symbolic_operands(function.infer(fields, *likes)), likes[0])
    results = [tensors[0].new_empty(one.shape, dtype=torch_type(one.element)) for one in shapes.values()]
    return results if len(function.results) > 1 else results[0]


def _batched(op: Op, function: Function, info: Any, axes: Sequence[int | None], /, *tensors: Any, **fields: Any) -> Any:
    """A product with one weight takes the batch as more rows. Any other call is made for each sample."""
    run = partial(getattr(ops, op.name).default, **fields)
    first, *others = tensors
    by_row = any(
        one is not None for name, one in zip(function.inputs, tensors, strict=False) if name in function.per_row
    )
    one_weight = function.linear and not by_row and all(axis is None for axis in axes[1:])
    if one_weight and first.dim() > 1 and fields.get("m") is None:
        return run(first.movedim(axes[0], 0), *others), 0
    samples = [
        run(*(one if axis is None else one.select(axis, index) for one, axis in zip(tensors, axes, strict=True)))
        for index in range(info.batch_size)
    ]
    if len(function.results) == 1:
        return torch.stack(samples), 0
    return [torch.stack(results) for results in zip(*samples, strict=True)], 0


def _with_autocast(name: str, device: str, activation: Tensor, /, *others: Any, **fields: Any) -> Any:
    activation = autocast(device, activation)
    with torch.autocast(device, enabled=False):
        return getattr(ops, name).default(activation, *others, **fields)


def _operations(function: Function, /, *shapes: Any, out_shape: torch.Size, **fields: Any) -> int:
    summed = dict(zip(function.inputs, shapes, strict=False)).get("routing_weights") or [1]
    return int(2 * prod(out_shape) * shapes[0][-1] * summed[-1] * (2 if fields.get("gated") else 1))


def _differentiate(op: Op, function: Function) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
        fields = {name: value for name, value in keyword_only_inputs.items() if value is not None}
        operands = _operands(function, inputs, fields)
        autograd.save(ctx, op, operands | autograd.results_by_name(ctx, op, operands, output), fields)

    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        return tuple(autograd.gradients(ctx, dy, function.inputs[: len(ctx.needs_input_grad)], dispatch))

    torch.library.register_autograd(f"quantplan::{op.name}", backward, setup_context=save, lib=_LIBRARY)


def _declare(name: str, op: Op, function: Function) -> None:
    results = "Tensor[]" if len(function.results) > 1 else "Tensor"
    _LIBRARY.define(f"{name}({_arguments(op, function)}) -> {results}", tags=torch.Tag.pt2_compliant_tag)


def _define(op: Op, function: Function) -> None:
    name = op.name
    _declare(name, op, function)
    _LIBRARY.impl(name, partial(_real, op, function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantplan::{name}", partial(_fake, op, function), lib=_LIBRARY)
    torch.library.register_vmap(f"quantplan::{name}", partial(_batched, op, function), lib=_LIBRARY)
    if function.gradient:
        _differentiate(op, function)
    else:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if function.linear:
        register_flop_formula(getattr(ops, name))(partial(_operations, function))
        for device in ("cpu", "cuda"):
            _LIBRARY.impl(name, partial(_with_autocast, name, device), f"Autocast{device.upper()}")


def _define_out(op: Op, function: Function) -> None:
    """The compiler writes through a mutable argument in place, even one that is a slice."""

    def run(out: Tensor, /, *tensors: Any, **fields: Any) -> None:
        with torch.no_grad():
            calls.call(op, _operands(function, tensors, fields), fields, out)

    name = f"{op.name}_out"
    _LIBRARY.define(f"{name}(Tensor(a!) out, {_arguments(op, function)}) -> ()", tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"quantplan::{name}", lambda *tensors, **fields: None, lib=_LIBRARY)


def _define_alias(op: Op, function: Function, added: str) -> None:
    name, inputs = f"{op.name}_with_{added}", function.inputs[: function.inputs.index(added) + 1]
    _declare(name, op, function._replace(inputs=inputs, added=()))
    _LIBRARY.impl(name, getattr(ops, op.name).default, "CompositeImplicitAutograd")


for _op in OPS.values():
    if _op.function:
        _define(_op, _op.function)
        if _op.function.linear:
            _define_out(_op, _op.function)
        for _added in {*_op.function.added} & {*_ALIASED}:
            _define_alias(_op, _op.function, _added)
