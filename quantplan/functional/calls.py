"""One call: find its plan, allocate its results and its workspace, and run."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from quantplan.devices import device_name
from quantplan.elements import FLOATS, TRAITS, ElementKind, dtype_name
from quantplan.errors import InvalidProblemError, MisalignedOperandError, UnsupportedError
from quantplan.frameworks import framework_of
from quantplan.functional.arrays import TORCH, Arrays, arrays_of
from quantplan.functional.fields import Fields, Shape
from quantplan.operands import Operand
from quantplan.plan import Descriptor, Plan, select

MOST_PLANS = 1024
_CONVERTIBLE = "scale", "zero_point", "scale_ub", "valid_rows", "global_scale", "absmax", "bias"
_FLOAT_NAMES = {TRAITS[element].dtype.name for element in FLOATS}


@dataclass(frozen=True, eq=False)
class Function:
    """A plan as a function of its inputs. The first of them tells the device and the framework."""

    descriptor: type[Descriptor[Any]]
    infer: Callable[[Shape, Any, Fields], Fields]

    def __call__(self, operands: dict[str, Any], fields: Fields) -> dict[str, Any]:
        """`operands`, with the plan's outputs added."""
        values = (*operands.values(),)
        first, types = values[0], (*map(type, values),)
        try:
            prepared = _prepared(self, (*operands,), types, first.shape, first.dtype, first.device, **fields)
        except (AttributeError, TypeError):  # no array, or a list or a CuPy device, which cannot be keys
            _check_frameworks((*operands,), types, "cpu")
            frozen = {name: value if isinstance(value, Hashable) else tuple(value) for name, value in fields.items()}
            device = device_name(first.device)
            prepared = _prepared(self, (*operands,), types, first.shape, first.dtype, device, **frozen)
        plan, args_type, allocators, workspace, tensors, grad_is_enabled = prepared
        if tensors and grad_is_enabled():
            for name in tensors:
                if operands[name].requires_grad:
                    raise InvalidProblemError(
                        f"{name}: expected a tensor that does not require grad, as autograd would not see this call: "
                        "use quantplan.torch, or torch.no_grad()"
                    )
        for name, allocate in allocators:
            operands[name] = allocate()
        scratch = workspace and workspace()
        try:  # a plan checks all that there is to check, so nothing is looked at twice unless it objects
            plan.run(args_type(**operands), workspace=scratch)
            return operands
        except (InvalidProblemError, MisalignedOperandError, UnsupportedError):
            pass
        fitted = {name: _fitted(name, operands[name], operand) for name, operand in plan.operands.items()}
        plan.run(args_type(**operands | fitted), workspace=scratch)
        return operands


class _Prepared(NamedTuple):
    plan: Plan[Any, Any]
    args_type: type
    allocators: list[tuple[str, Callable[[], Any]]]
    workspace: Callable[[], Any] | None
    tensors: list[str]  # the operands that are torch's
    grad_is_enabled: Callable[[], bool]


@lru_cache(MOST_PLANS, typed=True)
def _prepared(
    function: Function,
    names: tuple[str, ...],
    types: tuple[type, ...],
    shape: Shape,
    dtype: Any,
    device: Any,
    /,
    **fields: Any,
) -> _Prepared:
    arrays = _check_frameworks(names, types, device)
    plan = select(function.descriptor(**function.infer(tuple(shape), dtype, fields)), device=device)
    outputs = [(name, operand) for name, operand in plan.operands.items() if operand.role == "output"]
    tensors = [name for name, kind in zip(names, types, strict=True) if arrays_of(kind) is TORCH]
    workspace = Operand((plan.workspace_size,), ElementKind.U8, "output")
    return _Prepared(
        plan,
        plan._args_type,
        [(name, arrays.allocator(operand, plan.device)) for name, operand in outputs],
        arrays.allocator(workspace, plan.device) if plan.workspace_size else None,
        tensors,
        sys.modules["torch"].is_grad_enabled if tensors else bool,
    )


def _check_frameworks(names: tuple[str, ...], types: tuple[type, ...], device: Any) -> Arrays:
    if not (arrays := arrays_of(types[0])):
        raise InvalidProblemError(f"{names[0]}: expected a NumPy, torch or CuPy array, got {types[0].__name__}")
    for name, kind in zip(names, types, strict=True):
        if framework_of(kind) and arrays_of(kind) is not arrays and device_name(device) != "cpu":
            raise InvalidProblemError(  # another framework's work would be on another stream
                f"{name}: expected an array of the same framework as {names[0]}, got {kind.__module__}.{kind.__name__}"
            )
    return arrays


def _fitted(name: str, value: Any, operand: Operand) -> Any:
    """The array made dense and, if it holds scales or the like in a kindred type, converted."""
    if not (arrays := arrays_of(type(value))):
        return value
    dtype, element = dtype_name(value.dtype), operand.element
    floats = element in FLOATS and dtype in _FLOAT_NAMES
    integers = element in (ElementKind.I32, ElementKind.I64) and dtype.startswith(("int", "uint"))
    return arrays.dense(value, element if name in _CONVERTIBLE and (floats or integers) else None)
