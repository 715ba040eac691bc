"""What a plan expects of each argument, and the check of one array against it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

from quantplan.interop.arrays import HOST, Form, framework_of
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.interop.tensor_ref import TensorRef
from quantplan.runtime.errors import BufferTooSmallError, InvalidProblemError, MisalignedOperandError, UnsupportedError

Role = Literal["input", "output"]


class OperandRules(NamedTuple):
    """What an argument is, and how it may differ from a dense array of just the stated shape and element."""

    holds: Literal["data", "scale", "zero_point", "count", "bias"] = "data"  # functions convert all but data
    unit_axes: bool = False  # axes of extent 1 are ignored
    any_shape: bool = False  # only the number of elements counts
    any_rows: bool = False  # the axes before the last count only by their product
    padded_rows: bool = False  # rows of the last axis may lie any fixed distance apart
    repeated_rows: bool = False  # that distance may be 0, which makes the padding a negative word
    other_dtype: str | None = None  # a second name for the same bytes
    narrower: ElementKind | None = None  # it may be of this type instead, which kernels are told by a value word of 1
    in_place: bool = False  # an output may be exactly an input, if both have this
    number: Callable[[Any], int] | None = None  # it may be a Python number, which this checks and turns into bits
    absent: int = 0  # the bits that stand in for an optional argument
    axes_of: Literal["weight", "activation", "output"] = "weight"  # in a GEMM, whose leading axes it has with experts


EXACTLY, _WORD = OperandRules(), 2**64


@dataclass(frozen=True, init=False)
class Operand:
    """One argument of a plan, as stored: packed data is `u8`."""

    shape: tuple[int, ...]
    """In elements."""
    element: ElementKind
    """The type in memory."""
    role: Role
    """`input` or `output`."""
    optional: bool
    """Whether it may be `None`."""
    _rules: OperandRules = field(default=EXACTLY, repr=False, compare=False)

    def __init__(
        self,
        shape: tuple[int, ...],
        element: ElementKind,
        role: Role,
        optional: bool = False,
        _rules: OperandRules = EXACTLY,
    ) -> None:
        # A frozen dataclass's own takes three times as long, which shows in `select`.
        vars(self).update(shape=shape, element=element, role=role, optional=optional, _rules=_rules)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * TRAITS[self.element].dtype.itemsize


def span(operand: Operand, padding: int) -> int:
    """The bytes from the first element to the last, given what `check` returned."""
    if padding and operand._rules.narrower:
        return prod(operand.shape) * TRAITS[operand._rules.narrower].dtype.itemsize
    return (operand.nbytes + padding * (prod(operand.shape[:-1]) - 1) * TRAITS[operand.element].dtype.itemsize) % _WORD


def check(name: str, operand: Operand, place: int, address: int, form: Form, owner: object) -> int:
    """Raise the error that an array deserves as the argument `name` of a plan on `place`, or return its padding."""
    dtype, rules = TRAITS[operand.element].dtype, operand._rules
    if rules.narrower and form.dtype == TRAITS[rules.narrower].dtype.name:
        narrow = Operand(operand.shape, rules.narrower, operand.role, False, rules._replace(narrower=None))
        return check(name, narrow, place, address, form, owner) + 1
    if form.place != place:
        raise InvalidProblemError(f"{name}: expected an array on {_place_name(place)}, got {_place_name(form.place)}")
    if form.dtype not in (dtype.name, rules.other_dtype):
        other = f" or {rules.narrower}" if rules.narrower else ""
        raise InvalidProblemError(f"{name}: expected {operand.element} ({dtype.name}){other}, got {form.dtype}")
    if rules.any_shape:
        if (size := prod(form.shape) * dtype.itemsize) != operand.nbytes:
            raise InvalidProblemError(f"{name}: expected {operand.nbytes} bytes, got {size}")
    elif _significant(form.shape, operand) != _significant(operand.shape, operand):
        raise InvalidProblemError(f"{name}: expected shape {operand.shape}, got {tuple(form.shape)}")
    if operand.role == "output" and not form.writable:
        raise InvalidProblemError(f"{name}: expected a writable array, got a read-only one")
    if not operand.nbytes:
        return 0
    padding = _row_padding(form, rules)
    if padding is None or (padding and not rules.padded_rows):
        strides = ", ".join(f"{stride:g}" for stride in form.strides or ())
        layout = "dense rows a fixed distance apart" if rules.padded_rows else "a dense row-major array"
        raise UnsupportedError(f"{name}: expected {layout}, got strides ({strides}): make it contiguous")
    if isinstance(owner, TensorRef) and owner.byte_length < span(operand, padding):
        raise BufferTooSmallError(name, span(operand, padding), owner.byte_length)
    if not address:
        raise InvalidProblemError(f"{name}: expected an array with memory behind it, got a null address")
    if address % dtype.itemsize:
        raise MisalignedOperandError(f"{name}: expected an address divisible by {dtype.itemsize}, got {address:#x}")
    return padding


def has_dense_rows(array: Any, rules: OperandRules) -> bool:
    """False, too, for an array that cannot be read as it is."""
    framework = framework_of(type(array))
    try:
        return framework is not None and _row_padding(Form(*framework.view(array, 0)[1]), rules) is not None
    except UnsupportedError:
        return False


def _place_name(place: int | str) -> str:
    return place if isinstance(place, str) else "cpu" if place == HOST else f"cuda:{place}"


def _significant(shape: tuple[int, ...], operand: Operand) -> list[int]:
    if operand._rules.any_rows and shape:
        return [prod(shape[:-1]), shape[-1]]
    return [extent for extent in shape if extent != 1 or not operand._rules.unit_axes]


def _row_padding(form: Form, rules: OperandRules) -> int | None:
    """The elements between one dense row and the next, or `None` if no one number says it."""
    if not form.strides:
        return 0
    *outer, width = form.shape
    pitches = {form.strides[axis] / prod(outer[axis + 1 :]) for axis, extent in enumerate(outer) if extent > 1}
    padding = max(pitches, default=width) - width
    is_regular = len(pitches) < 2 and padding % 1 == 0 and (width == 1 or form.strides[-1] == 1)
    return int(padding) % _WORD if is_regular and (padding >= 0 or (rules.repeated_rows and pitches == {0})) else None
