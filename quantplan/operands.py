"""What a plan expects of each argument, and the check of one array against it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

from quantplan.elements import TRAITS, ElementKind
from quantplan.errors import BufferTooSmallError, InvalidProblemError, MisalignedOperandError, UnsupportedError
from quantplan.frameworks import HOST, Form
from quantplan.tensor_ref import TensorRef


class Leeway(NamedTuple):
    """The ways in which an argument may differ from a dense array of just the stated shape and element."""

    unit_axes: bool = False  # axes of extent 1 are ignored
    in_place: bool = False  # an output may be exactly an input, if both have this
    number: Callable[[Any], int] | None = None  # it may be a Python number, which this checks and turns into bits


@dataclass(frozen=True, slots=True)
class Operand:
    """One argument of a plan, as stored: packed data is `u8`."""

    shape: tuple[int, ...]
    element: ElementKind
    role: Literal["input", "output"]
    optional: bool = False
    _leeway: Leeway = field(default=Leeway(), repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * TRAITS[self.element].dtype.itemsize


def check(name: str, operand: Operand, place: int, address: int, form: Form, owner: object) -> None:
    """Raise the error that an array deserves, if any, as the argument `name` of a plan on `place`."""
    dtype = TRAITS[operand.element].dtype
    if form.place != place:
        raise InvalidProblemError(f"{name}: expected an array on {_place_name(place)}, got {_place_name(form.place)}")
    if form.dtype != dtype.name:
        raise InvalidProblemError(f"{name}: expected {operand.element} ({dtype.name}), got {form.dtype}")
    if _significant(form.shape, operand) != _significant(operand.shape, operand):
        raise InvalidProblemError(f"{name}: expected shape {operand.shape}, got {tuple(form.shape)}")
    if operand.role == "output" and not form.writable:
        raise InvalidProblemError(f"{name}: expected a writable array, got a read-only one")
    if not operand.nbytes:
        return
    if not _is_dense(form):
        strides = ", ".join(f"{stride:g}" for stride in form.strides or ())
        raise UnsupportedError(f"{name}: expected a dense row-major array, got strides ({strides}): make it contiguous")
    if isinstance(owner, TensorRef) and owner.byte_length < operand.nbytes:
        raise BufferTooSmallError(name, operand.nbytes, owner.byte_length)
    if not address:
        raise InvalidProblemError(f"{name}: expected an array with memory behind it, got a null address")
    if address % dtype.itemsize:
        raise MisalignedOperandError(f"{name}: expected an address divisible by {dtype.itemsize}, got {address:#x}")


def _place_name(place: int | str) -> str:
    return place if isinstance(place, str) else "cpu" if place == HOST else f"cuda:{place}"


def _significant(shape: tuple[int, ...], operand: Operand) -> list[int]:
    return [extent for extent in shape if extent != 1 or not operand._leeway.unit_axes]


def _is_dense(form: Form) -> bool:
    axes = enumerate(form.strides or ())
    return all(form.shape[axis] == 1 or stride == prod(form.shape[axis + 1 :]) for axis, stride in axes)
