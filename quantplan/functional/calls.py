"""One call: find its plan, allocate its results and its workspace, and run."""

import sys
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from quantplan.core.op import Fields, Like, Op
from quantplan.core.operands import has_dense_rows
from quantplan.core.plan import Plan, select
from quantplan.core.shortcut import Shortcut, keep
from quantplan.interop.allocation import Arrays, arrays_of
from quantplan.interop.arrays import framework_of
from quantplan.interop.devices import device_name
from quantplan.interop.elements import FLOATS, TRAITS, ElementKind, dtype_name
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.launch import Execute

MOST_PLANS = 1024


def call(op: Op, operands: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """`operands`, which are the inputs of the op's function in order, with its results added."""
    try:
        known = _shortcuts(op, next(iter(operands.values())).shape, **fields)
    except (AttributeError, TypeError):  # no array, or a field such as a list, which cannot be a key
        known = []
    for shortcut, execute in known:
        if bound := shortcut(operands):
            execute(*bound)
            return operands
    _run(op, operands, fields, known)
    return operands


def _run(op: Op, operands: dict[str, Any], fields: Fields, known: list[tuple[Shortcut, Execute]]) -> None:
    name, first = next(iter(operands.items()))
    if not (arrays := arrays_of(type(first))):
        raise InvalidProblemError(f"{name}: expected a NumPy, torch or CuPy array, got {type(first).__name__}")
    frozen = {name: value if isinstance(value, Hashable) else tuple(value) for name, value in fields.items()}
    likes = tuple(map(Like.of, operands.values()))
    plan, allocators, workspace = _prepared(op, arrays, likes, device_name(first.device), **frozen)
    fitted = {name: _fitted(name, value, plan, arrays) for name, value in operands.items()}
    as_they_came = all(fitted[name] is value for name, value in operands.items())
    operands |= (outputs := {name: allocate() for name, allocate in allocators.items()})
    if workspace or not as_they_came:
        plan.run(op.args(**fitted | outputs), workspace=workspace and workspace())
        return
    bound, learnt = plan._binder.check(operands, None, allocators)
    plan._execute(*bound)
    if learnt:
        keep(known, (learnt, plan._execute))


@lru_cache(MOST_PLANS, typed=True)
def _shortcuts(op: Op, shape: tuple[int, ...], /, **fields: Any) -> list[tuple[Shortcut, Execute]]:
    return []


class _Prepared(NamedTuple):
    plan: Plan[Any, Any]
    allocators: dict[str, Callable[[], Any]]
    workspace: Callable[[], Any] | None


@lru_cache(MOST_PLANS, typed=True)
def _prepared(op: Op, arrays: Arrays, likes: tuple[Like, ...], device: str, /, **fields: Any) -> _Prepared:
    assert op.function
    plan = select(op.descriptor(**op.function.infer(fields, *likes)), device=device)
    results = op.results(plan.operands, likes[0])
    outputs = {name: arrays.allocator(one.shape, one.element, device) for name, one in results.items()}
    size = plan.workspace_size
    return _Prepared(plan, outputs, arrays.allocator((size,), ElementKind.U8, device) if size else None)


def _fitted(name: str, value: Any, plan: Plan[Any, Any], leading: Arrays) -> Any:
    """An input as the plan takes it, if a copy can make it so. The plan refuses whatever else is wrong."""
    if not framework_of(type(value)) or name not in plan.operands:
        return value
    arrays, operand = arrays_of(type(value)), plan.operands[name]
    if arrays is not leading and plan.device != "cpu":  # its work would be on another stream
        raise InvalidProblemError(f"{name}: expected an array of the first operand's framework, got {type(value)}")
    if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise InvalidProblemError(
            f"{name}: expected a tensor that does not require grad, as autograd would not see this call: "
            "use quantplan.torch, or torch.no_grad()"
        )
    if not arrays or (operand._rules.row_gaps and has_dense_rows(value)):
        return value
    return arrays.dense(
        value, operand.element if operand._rules.holds != "data" and _kindred(value.dtype, operand.element) else None
    )


@cache
def _kindred(dtype: Any, element: ElementKind) -> bool:
    name = dtype_name(dtype)
    if element in FLOATS:
        return name in (TRAITS[one].dtype.name for one in FLOATS)
    return element in (ElementKind.I32, ElementKind.I64) and name.startswith(("int", "uint"))
