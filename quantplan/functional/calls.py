"""One call: find its plan, allocate its results and its workspace, and run."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from quantplan.devices import device_name
from quantplan.elements import FLOATS, TRAITS, ElementKind, dtype_name
from quantplan.errors import InvalidProblemError
from quantplan.frameworks import framework_of
from quantplan.functional.arrays import Arrays, arrays_of
from quantplan.functional.fields import Fields, Shape
from quantplan.operands import Operand, has_dense_rows
from quantplan.plan import Descriptor, Plan, select
from quantplan.runtime.launch import Execute
from quantplan.shortcut import Shortcut, keep

MOST_PLANS = 1024
_CONVERTIBLE = "scale", "zero_point", "scale_ub", "valid_rows", "global_scale", "absmax", "bias"


@dataclass(frozen=True, eq=False)
class Function:
    """A plan as a function of its inputs. The first of them tells the device and the framework."""

    descriptor: type[Descriptor[Any]]
    infer: Callable[[Shape, Any, Fields], Fields]

    def __call__(self, operands: dict[str, Any], fields: Fields) -> dict[str, Any]:
        """`operands`, with the plan's outputs added."""
        try:
            known = _shortcuts(self, next(iter(operands.values())).shape, **fields)
        except (AttributeError, TypeError):  # no array, or a field such as a list, which cannot be a key
            known = []
        for shortcut, execute in known:
            if bound := shortcut(operands):
                execute(*bound)
                return operands
        self._run(operands, fields, known)
        return operands

    def _run(self, operands: dict[str, Any], fields: Fields, known: list[tuple[Shortcut, Execute]]) -> None:
        name, first = next(iter(operands.items()))
        if not (arrays := arrays_of(type(first))):
            raise InvalidProblemError(f"{name}: expected a NumPy, torch or CuPy array, got {type(first).__name__}")
        frozen = {name: value if isinstance(value, Hashable) else tuple(value) for name, value in fields.items()}
        plan, allocators, workspace = _prepared(
            self, arrays, first.shape, first.dtype, device_name(first.device), **frozen
        )
        fitted = {name: _fitted(name, value, plan, arrays) for name, value in operands.items()}
        as_they_came = all(fitted[name] is value for name, value in operands.items())
        operands |= (outputs := {name: allocate() for name, allocate in allocators.items()})
        if workspace or not as_they_came:
            plan.run(plan._args_type(**fitted | outputs), workspace=workspace and workspace())
            return
        bound, learnt = plan._binder.check(operands, None, allocators)
        plan._execute(*bound)
        if learnt:
            keep(known, (learnt, plan._execute))


@lru_cache(MOST_PLANS, typed=True)
def _shortcuts(function: Function, shape: Shape, /, **fields: Any) -> list[tuple[Shortcut, Execute]]:
    return []


class _Prepared(NamedTuple):
    plan: Plan[Any, Any]
    allocators: dict[str, Callable[[], Any]]
    workspace: Callable[[], Any] | None


@lru_cache(MOST_PLANS, typed=True)
def _prepared(function: Function, arrays: Arrays, shape: Shape, dtype: Any, device: str, /, **fields: Any) -> _Prepared:
    plan = select(function.descriptor(**function.infer(tuple(shape), dtype, fields)), device=device)
    outputs = {name: arrays.allocator(one, device) for name, one in plan.operands.items() if one.role == "output"}
    workspace = Operand((plan.workspace_size,), ElementKind.U8, "output")
    return _Prepared(plan, outputs, arrays.allocator(workspace, device) if plan.workspace_size else None)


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
    if not arrays or (operand._leeway.row_gaps and has_dense_rows(value)):
        return value
    return arrays.dense(
        value, operand.element if name in _CONVERTIBLE and _kindred(value.dtype, operand.element) else None
    )


@cache
def _kindred(dtype: Any, element: ElementKind) -> bool:
    name = dtype_name(dtype)
    if element in FLOATS:
        return name in (TRAITS[one].dtype.name for one in FLOATS)
    return element in (ElementKind.I32, ElementKind.I64) and name.startswith(("int", "uint"))
