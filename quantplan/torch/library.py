"""The ops under `torch.ops.quantplan`, one for each op that has a function.

An op takes its tensors in order, and the descriptor's fields as keywords. An operand that is given as a number comes
as the keyword `<name>_value`. `Library.impl` costs a quarter of the host time of `custom_op`.
"""

from collections.abc import Mapping
from dataclasses import MISSING
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantplan.core.op import OPS, Backward, Fields, Function, Gradient, Like, Op
from quantplan.core.schema import SIZE, field_parts
from quantplan.functional import calls
from quantplan.interop.allocation import torch_type
from quantplan.interop.elements import dtype_name

ops: Any = torch.ops.quantplan
_LIBRARY = torch.library.Library("quantplan", "DEF")
_NUMBERS: dict[str, str] = {}  # the keyword for each operand that may be a number
_NOT_TEXT: set[str] = set()  # the fields that are no string in a schema


def call(op: Any, operands: Mapping[str, Any], fields: Fields) -> Any:
    """Put a call's operands and fields as the torch op's schema has them."""
    tensors, given = [], {}
    for name, value in operands.items():
        if name in _NUMBERS and not (value is None or isinstance(value, Tensor)):
            given[_NUMBERS[name]], value = value, None
        tensors.append(value)
    for name, value in fields.items():
        if value is not None:
            given[name] = value if name in _NOT_TEXT else _text(value)
    return op.default(*tensors, **given)


def _text(value: Any) -> str:
    if isinstance(value, Enum) and not isinstance(value, str):
        return value.name
    return str(value) if isinstance(value, str | torch.dtype) else dtype_name(value)


def _field_type(parts: list[Any]) -> str:
    scalar = "SymInt" if SIZE in parts else next((kind.__name__ for kind in (int, float, bool) if kind in parts), "str")
    return scalar + "[]" * (tuple in parts)


def _schema(op: Op, function: Function) -> str:
    optional = {name for name, one in op.args.__dataclass_fields__.items() if one.default is not MISSING}
    types = {name: _field_type(parts) for name, parts in field_parts(op.descriptor).items()}
    _NUMBERS.update((name, f"{name}_value") for name in function.numbers)
    _NOT_TEXT.update(name for name, kind in types.items() if kind != "str")
    arguments = [
        *(f"Tensor{'?' * (name in (*optional, *function.numbers))} {name}" for name in function.inputs),
        "*",
        *(f"Scalar? {_NUMBERS[name]}=None" for name in function.numbers),
        *(f"{kind}? {name}=None" for name, kind in types.items()),
    ]
    return f"{op.name}({', '.join(arguments)}) -> Tensor{'[]' * (len(function.results) > 1)}"


def _operands(function: Function, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes the numbers out of `keywords`, which leaves the fields."""
    operands = dict(zip(function.inputs, tensors, strict=True))
    for name in function.numbers:
        operands[name] = keywords.pop(_NUMBERS[name], operands[name])
    return operands


def _real(op: Op, function: Function, /, *tensors: Any, **fields: Any) -> Any:
    operands = _operands(function, tensors, fields)
    new = [name for name in function.results if operands.get(name) is None]
    with torch.no_grad():
        done = calls.call(op, operands, fields)
    return [done[name] for name in new if done.get(name) is not None] if len(function.results) > 1 else done[new[0]]


def _fake(op: Op, function: Function, /, *tensors: Any, **fields: Any) -> Any:
    likes: Any = [*map(Like.of, _operands(function, tensors, fields).values())]
    shapes = op.results(op.symbolic_operands(function.infer(fields, *likes)), likes[0])
    results = [tensors[0].new_empty(one.shape, dtype=torch_type(one.element)) for one in shapes.values()]
    return results if len(function.results) > 1 else results[0]


def _with_autocast(name: str, device: str, activation: Tensor, /, *others: Any, **fields: Any) -> Any:
    """Like `linear`, but the weight's f32 scales stay as they are."""
    if activation.is_floating_point() and activation.dtype != torch.float64:
        activation = activation.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return getattr(ops, name).default(activation, *others, **fields)


def _call_by_definition(op: Op, operands: Mapping[str, Any], fields: Fields) -> Any:
    assert op.function
    return call(getattr(ops, op.name), {name: operands.get(name) for name in op.function.inputs}, fields)


def _differentiate(name: str, function: Function, gradient: Gradient) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
        fields = {name: value for name, value in keyword_only_inputs.items() if value is not None}
        operands = _operands(function, inputs, fields) | {function.results[0]: output}
        tensors = {name: one for name, one in operands.items() if isinstance(one, Tensor)}
        ctx.fields, ctx.shapes = fields, {name: one.shape for name, one in tensors.items()}
        ctx.names = [name for name in gradient.saves(fields) if name in tensors]
        ctx.numbers = {name: operands[name] for name in gradient.saves(fields) if name not in tensors}
        ctx.save_for_backward(*map(tensors.get, ctx.names))

    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        saved = ctx.numbers | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        wanted = [name for name, needs in zip(function.inputs, ctx.needs_input_grad, strict=False) if needs]
        found = gradient.of(Backward(dy, saved, ctx.fields, ctx.shapes, wanted, _call_by_definition, torch.zeros_like))
        return tuple(map(found.get, function.inputs))

    torch.library.register_autograd(f"quantplan::{name}", backward, setup_context=save, lib=_LIBRARY)


def _define(op: Op, function: Function) -> None:
    _LIBRARY.define(_schema(op, function), tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(op.name, partial(_real, op, function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantplan::{op.name}", partial(_fake, op, function), lib=_LIBRARY)
    if function.gradient:
        _differentiate(op.name, function, function.gradient)
    else:
        _LIBRARY.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
    for device in ("cpu", "cuda") if function.linear else ():
        _LIBRARY.impl(op.name, partial(_with_autocast, op.name, device), f"Autocast{device.upper()}")


for _op in OPS.values():
    if _op.function:
        _define(_op, _op.function)
