"""The one validation path: from a call's arguments to the words that kernels take, or to an error."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from math import prod
from typing import Any, NamedTuple

from quantplan.elements import TRAITS, ElementKind
from quantplan.errors import InvalidProblemError, QuantPlanError, UnsupportedError, WorkspaceTooSmallError
from quantplan.frameworks import HOST, Form, Framework, View, framework_of, stream_handle
from quantplan.operands import Operand, check
from quantplan.scalars import is_number

WORKSPACE_ALIGNMENT = 256  # a workspace may start anywhere, so `workspace_size` leaves room to round its address up


class _Slot(NamedTuple):
    """An operand with all that can be worked out before a call."""

    position: int
    name: str
    operand: Operand
    usual_form: Form  # an array with just this form and a sound address needs no closer look
    address_mask: int


@cache
def word_names(operand_names: tuple[str, ...]) -> tuple[str, ...]:
    """The words of a call: each operand's address, each one's bits if it came as a number, and the workspace."""
    return (*operand_names, *(f"{name}_value" for name in operand_names), "workspace")


class Binder:
    """Checks calls against a plan's operands. `bind` is the hot path, so its usual case is all in one loop."""

    def __init__(self, args_type: type, operands: Mapping[str, Operand], place: int, workspace_size: int) -> None:
        self._args_type, self._place, self._workspace_size = args_type, place, workspace_size
        self._slots = [self._slot(position, *item) for position, item in enumerate(operands.items())]
        self._sizes = [operand.nbytes for operand in operands.values()]
        self._unused = [field.name for field in fields(args_type) if field.name not in operands]
        self._blank = [0] * (len(word_names(tuple(operands))) + 1)
        outputs = [slot.position for slot in self._slots if slot.operand.role == "output"]
        self._pairs = [(a, b) for a in outputs for b in range(len(operands)) if b not in outputs or b < a]

    def _slot(self, position: int, name: str, operand: Operand) -> _Slot:
        dtype = TRAITS[operand.element].dtype
        return _Slot(
            position, name, operand, Form(operand.shape, dtype.name, self._place, None, True), dtype.itemsize - 1
        )

    def bind(self, args: Any, stream: Any) -> tuple[list[int], int, list[object]]:
        """The call's words, its stream, and the objects that keep its memory alive."""
        if not isinstance(args, self._args_type):
            raise InvalidProblemError(f"args: expected {self._args_type.__name__}, got {type(args).__name__}")
        handle = self._stream(args, stream)
        words, owners = self._blank.copy(), []
        for position, name, operand, usual_form, address_mask in self._slots:
            value = getattr(args, name)
            framework = framework_of(type(value))
            if framework is None:
                if value is not None or not operand.optional:
                    words[len(self._slots) + position] = _number(name, operand, value)
                continue
            try:
                address, form, owner = framework.view(value, handle)
            except _REFUSALS as error:
                raise _unreadable(name, value, error) from error
            if form != usual_form or address & address_mask or not address:
                check(name, operand, self._place, address, Form(*form), owner)
            words[position] = address
            owners.append(owner)
        for name in self._unused:
            if getattr(args, name) is not None:
                raise InvalidProblemError(f"{name}: expected None, as this plan has no such operand")
        sizes = self._sizes
        for a, b in self._pairs:
            if -sizes[a] < words[a] - words[b] < sizes[b]:
                self._check_overlap(a, b, words)
        return words, handle, owners

    def bind_workspace(self, workspace: Any, words: list[int], stream: int, owners: list[object]) -> None:
        """Add the workspace to a bound call."""
        needed = self._workspace_size
        if workspace is None:
            raise WorkspaceTooSmallError("workspace", needed, 0)
        address, form, owner = _view("workspace", workspace, stream)
        shape = tuple(form[0])
        if form[1:] != ("uint8", self._place, None, True) or not address:
            check("workspace", Operand(shape, ElementKind.U8, "output"), self._place, address, Form(*form), owner)
        if prod(shape) < needed:
            raise WorkspaceTooSmallError("workspace", needed, prod(shape))
        for slot, size, start in zip(self._slots, self._sizes, words, strict=False):
            if start and size and -needed < address - start < size:
                raise InvalidProblemError(f"workspace: expected memory of its own, got some of {slot.name}'s")
        words[-2] = address + -address % WORKSPACE_ALIGNMENT
        owners.append(owner)

    def _stream(self, args: Any, stream: Any) -> int:
        if self._place == HOST:
            if stream is not None:
                raise InvalidProblemError(f"stream: expected None for a plan on the CPU, got {stream!r}")
            return 0
        if stream is not None:
            return stream_handle(stream)
        for slot in self._slots:
            value = getattr(args, slot.name)
            framework = framework_of(type(value))
            if framework and framework.current_stream:
                return framework.current_stream(value)
        return 0

    def _check_overlap(self, a: int, b: int, words: list[int]) -> None:
        output, other = self._slots[a], self._slots[b]
        if not (words[a] and words[b] and self._sizes[a] and self._sizes[b]):
            return
        allowed = other.operand.role == "input" and output.operand._leeway.in_place and other.operand._leeway.in_place
        if not (allowed and words[a] == words[b] and self._sizes[a] == self._sizes[b]):
            exactly = " or exactly in its place" * allowed
            raise InvalidProblemError(
                f"{output.name}: expected to lie apart from {other.name}{exactly}, got an overlap"
            )


_REFUSALS = (QuantPlanError, RuntimeError, BufferError, TypeError, ValueError)


def _unreadable(name: str, value: object, error: Exception) -> QuantPlanError:
    if isinstance(error, InvalidProblemError | UnsupportedError):
        return type(error)(f"{name}: {error}")
    return UnsupportedError(f"{name}: this {type(value).__name__} cannot be read in place: {error}")


def _view(name: str, value: object, stream: int) -> View:
    framework: Framework | None = framework_of(type(value))
    if framework is None:
        raise InvalidProblemError(f"{name}: expected an array, got {type(value).__name__}")
    try:
        return framework.view(value, stream)
    except _REFUSALS as error:
        raise _unreadable(name, value, error) from error


def _number(name: str, operand: Operand, value: object) -> int:
    read = operand._leeway.number
    if read is None or not (type(value) in (float, int) or is_number(value)):
        expected = f"an array of shape {operand.shape}" if read is None else "a number or a one-element array"
        raise InvalidProblemError(
            f"{name}: expected {expected}, got {'None' if value is None else type(value).__name__}"
        )
    try:
        return read(value)
    except (ValueError, OverflowError) as error:
        raise InvalidProblemError(f"{name}: {error}") from None
