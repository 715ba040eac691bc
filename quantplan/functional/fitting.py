"""From what a function's caller gives to what a plan takes."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from quantplan.core.op import Op
from quantplan.core.operands import Operand, has_dense_rows
from quantplan.core.plan import Plan
from quantplan.interop.allocation import Arrays, arrays_of, saturated
from quantplan.interop.arrays import framework_of, is_torch_tensor, refusal
from quantplan.interop.elements import FLOATS, TRAITS, ElementKind, dtype_name
from quantplan.interop.torch_tensors import is_traced, vet_memory
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError


def named_outputs(op: Op, out: Any, operands: dict[str, Any]) -> tuple[str, ...]:
    """Add the arrays of `out` to a call's operands, and return their names. `out` may be an earlier call's result."""
    assert op.function
    names = op.function.results
    if len(names) == 1:
        operands[names[0]] = out
        return names
    if not isinstance(out, tuple) or any(array is not None for array in out[len(names) :]):
        raise InvalidProblemError(f"out: expected a tuple of arrays for {', '.join(names)}, any of which may be None")
    outputs = {name: one for name, one in zip(names, out, strict=False) if one is not None}
    for name in [name for name in outputs if operands.get(name) is not None]:  # an input, which is handed back
        if outputs.pop(name) is not operands[name]:
            raise InvalidProblemError(f"out: expected None for {name}, which this call is given")
    operands |= outputs
    return (*outputs,)


def vet(operands: Mapping[str, Any]) -> None:
    """Refuse a tensor that is not even safe to ask for its shape or to copy, or whose watchers would miss this call."""
    for name, value in operands.items():
        if not is_torch_tensor(value):
            continue
        if is_traced():
            raise UnsupportedError(
                f"{name}: a tracer would not see this call, and so not replay it: use quantplan.torch"
            )
        try:
            vet_memory(value)
        except Exception as error:
            raise refusal(name, value, error) from None
        if value.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise InvalidProblemError(
                f"{name}: expected a tensor that does not require grad, as autograd would not see this call: "
                "use quantplan.torch, or torch.no_grad()"
            )


def fitted(name: str, value: Any, plan: Plan[Any, Any], leading: Arrays) -> Any:
    """An input as the plan takes it, if a copy can make it so. The plan refuses whatever else is wrong."""
    if not framework_of(type(value)) or name not in plan.operands:
        return value
    arrays, operand = arrays_of(type(value)), plan.operands[name]
    if arrays is not leading and plan.device != "cpu":  # its work would be on another stream
        raise InvalidProblemError(f"{name}: expected an array of the first operand's framework, got {type(value)}")
    if not arrays or operand.role == "output" or (operand._rules.padded_rows and has_dense_rows(value, operand._rules)):
        return value
    if (narrower := operand._rules.narrower) and dtype_name(value.dtype) == TRAITS[narrower].dtype.name:
        return arrays.dense(value, None)
    if not converts(value.dtype, operand):
        return arrays.dense(value, None)
    return arrays.dense(in_range(name, value, operand), operand.element)


def in_range(name: str, array: Any, operand: Operand) -> Any:
    """An integer that the operand's type cannot hold becomes the nearest that it can. A seed keeps its 64 bits."""
    return array if name == "seed" else saturated(array, operand.element)


def converts(dtype: Any, operand: Operand) -> bool:
    """Whether a function takes that type for it. A zero point that could be learnt may be an integer all the same."""
    holds = operand._rules.holds
    return (holds != "data" and _kindred(dtype, operand.element)) or (
        holds == "zero_point" and _kindred(dtype, ElementKind.I32)
    )


@cache
def _kindred(dtype: Any, element: ElementKind) -> bool:
    name = dtype_name(dtype)
    if element in FLOATS:
        return name in (TRAITS[one].dtype.name for one in FLOATS)
    return element in (ElementKind.I32, ElementKind.I64) and name.startswith(("int", "uint"))
