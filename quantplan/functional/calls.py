"""One call: find its plan, allocate its results and its workspace, and run."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple, TypedDict

import numpy as np

from quantplan.core.op import Fields, Like, Op
from quantplan.core.operands import Operand
from quantplan.core.plan import Plan, select
from quantplan.core.shortcut import Shortcut, keep
from quantplan.core.sku import PlanPreference
from quantplan.core.warming import remember, warmed_or_selected
from quantplan.functional.fitting import fitted, named_outputs, vet
from quantplan.interop.allocation import Arrays, arrays_of, mark_written
from quantplan.interop.devices import device_name
from quantplan.interop.elements import ElementKind, FloatLike
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.launch import Execute

MOST_PLANS = 1024
MOST_WORKSPACE_BYTES = 2**28

_IMMUTABLE = str, Number, Enum, type, type(None), np.generic, np.dtype
_FRUGAL = PlanPreference(max_workspace_bytes=MOST_WORKSPACE_BYTES)
_IS_WARMING = ContextVar("is_warming", default=False)


class TensorFields(TypedDict, total=False):
    """The keywords of every function that maps one tensor."""

    element: FloatLike
    shape: Sequence[int]


def call(
    op: Op, operands: dict[str, Any], fields: Fields, out: Any = None, preference: PlanPreference | None = None
) -> dict[str, Any]:
    """`operands`, which are the inputs of the op's function in order, with its results added."""
    outputs = () if out is None else named_outputs(op, out, operands)
    try:
        known = _shortcuts(op, next(iter(operands.values())).shape, preference, outputs, **fields)
    except (AttributeError, RuntimeError, TypeError):  # no array with a shape, or a field that cannot be a key
        known = []
    for shortcut, execute in known:
        if bound := shortcut(operands):
            execute(*bound)
            break
    else:
        _run(op, operands, fields, outputs, preference, known)
    if outputs:
        mark_written([operands[name] for name in outputs])
    return operands


def shortcuts_for(op: Op, operands: dict[str, Any], fields: Fields) -> list[tuple[Shortcut, Execute]]:
    """Those that `call` has learnt so far from torch tensors of this shape, for a caller that holds on to one."""
    return _shortcuts(op, next(iter(operands.values())).shape, None, (), **fields)


@contextmanager
def warming() -> Iterator[None]:
    """Within the block, each call's plan is remembered for later calls with other numbers of rows."""
    for known in _shortcuts, _prepared:
        known.cache_clear()
    token = _IS_WARMING.set(True)
    try:
        yield
    finally:
        _IS_WARMING.reset(token)


def frugal(preference: PlanPreference | None) -> PlanPreference:
    """The caller's preference, with the functions' own limit on workspace if it sets none."""
    if preference is None:
        return _FRUGAL
    if not isinstance(preference, PlanPreference):
        raise InvalidProblemError(f"preference: expected a PlanPreference or None, got {type(preference).__name__}")
    if preference.max_workspace_bytes is None:
        return preference.model_copy(update={"max_workspace_bytes": MOST_WORKSPACE_BYTES})
    return preference


def _run(
    op: Op,
    operands: dict[str, Any],
    fields: Fields,
    outputs: tuple[str, ...],
    preference: PlanPreference | None,
    known: list[tuple[Shortcut, Execute]],
) -> None:
    assert op.function
    name, first = next(iter(operands.items()))
    if not (arrays := arrays_of(type(first))):
        raise InvalidProblemError(f"{name}: expected a NumPy, torch or CuPy array, got {type(first).__name__}")
    vet(operands)
    likes = tuple(None if name in outputs else Like.of(operands.get(name)) for name in op.function.inputs)
    frozen = {name: _frozen(value) for name, value in fields.items()}
    is_key = all(map(_is_immutable, frozen.values())) and isinstance(preference, PlanPreference | None)
    prepare = _prepared if is_key else _prepared.__wrapped__
    plan, results, allocators = prepare(op, arrays, likes, device_name(first.device), preference, **frozen)

    for name in outputs:
        _check_output(name, operands[name], results.get(name))
    taken = {name: fitted(name, value, plan, arrays) for name, value in operands.items()}
    as_they_came = all(taken[name] is value for name, value in operands.items())
    allocators = {name: allocate for name, allocate in allocators.items() if name not in outputs}
    operands |= (new := {name: allocate() for name, allocate in allocators.items()})
    bound, learnt = plan._binder.check(taken | new, None, allocators)
    plan._execute(*bound)
    if learnt and as_they_came:
        keep(known, (learnt, plan._execute))


def _check_output(name: str, array: Any, result: Operand | None) -> None:
    """A plan would take some other shapes too."""
    if result is None:
        raise InvalidProblemError(f"out: expected None for {name}, which this call does not compute")
    if not arrays_of(type(array)):
        raise InvalidProblemError(f"out: expected a NumPy, torch or CuPy array for {name}, got {type(array).__name__}")
    if tuple(array.shape) != result.shape:
        raise InvalidProblemError(f"out: expected shape {result.shape} for {name}, got {tuple(array.shape)}")


@lru_cache(MOST_PLANS, typed=True)
def _shortcuts(
    op: Op, shape: tuple[int, ...], preference: object, outputs: tuple[str, ...], /, **fields: Any
) -> list[tuple[Shortcut, Execute]]:
    if not all(map(_is_immutable, (shape, *fields.values()))):
        raise TypeError("a tensor has a hash, but its value may change")
    return []


def _frozen(value: Any) -> Any:
    is_list = not isinstance(value, Hashable) and isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return tuple(value) if is_list else value


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE) or type(value).__name__ == "dtype"


class _Prepared(NamedTuple):
    plan: Plan[Any, Any]
    results: dict[str, Operand]
    allocators: dict[str, Callable[[], Any]]  # of the results and the workspace


@lru_cache(MOST_PLANS, typed=True)
def _prepared(
    op: Op, arrays: Arrays, likes: tuple[Like, ...], device: str, preference: PlanPreference | None, /, **fields: Any
) -> _Prepared:
    assert op.function
    desc = op.descriptor(**op.function.infer(fields, *likes))
    if _IS_WARMING.get():
        remember(select(desc, frugal(preference), device=device))
    plan = warmed_or_selected(desc, frugal(preference), device)
    results = op.results(plan.operands, likes[0])
    allocators = {name: arrays.allocator(one.shape, one.element, device) for name, one in results.items()}
    if plan.workspace_size:
        allocators["workspace"] = arrays.allocator((plan.workspace_size,), ElementKind.U8, device)
    return _Prepared(plan, results, allocators)
