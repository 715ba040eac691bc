"""The one definition of an op, from which `select`, the SKU list, `verify` and the frameworks' ops all follow."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, NoReturn, TypeAlias, get_args

from quantplan.core.operands import Operand
from quantplan.core.schema import SIZE, field_parts
from quantplan.core.selection import Candidate, SelectContext
from quantplan.interop.devices import Device
from quantplan.interop.elements import ElementKind
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

Fields: TypeAlias = Mapping[str, Any]

OPS: dict[type, "Op"] = {}  # by the type of their descriptor


class Probes(NamedTuple):
    """Each of the `settings` has kernels of its own. Between them, the `problems` call for every candidate."""

    settings: Sequence[Fields]
    problems: Sequence[Fields]


def every(**choices: Iterable[Any]) -> list[Fields]:
    """Every combination of some fields' values."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


class Like(NamedTuple):
    """All that a function's fields can depend on of an array. Under a tracing compiler its extents may be symbolic."""

    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, value: Any) -> "Like | None":
        return None if value is None else cls(tuple(getattr(value, "shape", ())), getattr(value, "dtype", None))


def of_floats(given: Fields, first: Like, *others: Like | None) -> Fields:
    return {"element": first.dtype, "shape": first.shape, **given}


class Backward(NamedTuple):
    """What a framework hands to a gradient."""

    dy: Any
    saved: Mapping[str, Any]
    fields: Fields  # as they were given to the forward function
    shapes: Mapping[str, tuple[int, ...]]  # of the forward function's first input, by its name
    wanted: Collection[str]  # the inputs that need a gradient
    call: Callable[["Op", Mapping[str, Any], Fields], Any]  # another op's function
    zeros_like: Callable[[Any], Any]
    scatter_add: Callable[[Any, Any], Any]  # adds each `x[..., j]` to column `index[..., j]` of zeros, if there is one
    # Over all axes but the last, added in f32 and given in the operand's own type. With an id for each row and a count,
    # there is a sum for each id below that.
    sum_rows: Callable[..., Any]
    cast: Callable[[Any, Any], Any]  # gives the first in the type of the second


class Gradient(NamedTuple):
    """In no framework's terms. An input that `of` leaves out is a constant."""

    of: Callable[[Backward], Mapping[str, Any]]
    saves: Callable[[Fields, Fields], Collection[str]] = lambda fields, inputs: ()  # inputs and results that `of` reads
    diagonal: bool = False  # an element of the result depends on just the same one of the first input
    result: str | None = None  # of several results, the only one that has a gradient. A call may lack it


def _refuse(backward: Backward) -> NoReturn:
    raise UnsupportedError("quantplan's gradients have no gradients of their own")


NO_SECOND_DERIVATIVE = Gradient(_refuse)


class Function(NamedTuple):
    """An op as one call. Its first input tells the framework and the device."""

    inputs: tuple[str, ...]
    results: tuple[str, ...] = ("output",)  # a plan may lack some of them
    infer: Callable[..., Fields] = of_floats  # all the fields, from those given and from each input's `Like`
    numbers: tuple[str, ...] = ()  # the inputs that a framework's op also takes as a Python number
    gradient: Gradient | None = None  # with none, results do not require one
    linear: bool = False  # as in a linear layer, results keep the first input's leading axes, and autocast applies
    per_row: tuple[str, ...] = ()  # a linear function's other inputs that have something for each row of the first
    added: tuple[
        str, ...
    ] = ()  # optional inputs that came after the op's release, and so have defaults in its torch schema


@dataclass(frozen=True, eq=False)
class Op:
    """Making one registers it."""

    name: str
    plan: type[Any]
    operands: Callable[[Any], dict[str, Operand]]  # from a descriptor, whose sizes may be symbolic
    make_problem: Callable[[Any, SelectContext], Any]  # what the candidates take
    candidates: Callable[[Any], Sequence[Candidate[Any]]]  # from the descriptor
    probes: Callable[[ElementKind, Device], Iterable[Probes]]  # all fields but `element`
    function: Function | None = None
    spare: tuple[str, ...] = ()  # arguments that are ignored, not refused, where there is no use for them
    row_counts: Callable[[Any], Iterable[int] | None] = lambda desc: None  # if `m` varies: enough to meet every kernel
    descriptor: type[Any] = field(init=False)
    args: type[Any] = field(init=False)

    def __post_init__(self) -> None:
        descriptor, args = get_args(self.plan.__orig_bases__[0])
        vars(self).update(descriptor=descriptor, args=args)
        OPS[descriptor] = self

    def results(self, operands: Mapping[str, Operand], first: Like) -> dict[str, Operand]:
        """What the function allocates for a plan's `operands`, in the order that it returns them."""
        assert self.function
        outputs = {name: one for name in self.function.results if (one := operands.get(name)) and one.role == "output"}
        if not self.function.linear:
            return outputs
        leading = first.shape[: 1 - len(operands[self.function.inputs[0]].shape)]
        return {name: Operand((*leading, *one.shape[1:]), one.element, one.role) for name, one in outputs.items()}

    def symbolic_operands(self, fields: Fields) -> dict[str, Operand]:
        """Sizes are left unchecked, since comparing a symbol with a number would pin it."""
        given = {name: fields[name] for name, parts in field_parts(self.descriptor).items() if SIZE in parts}
        sizes = {name: tuple(size) if isinstance(size, Sequence) else size for name, size in given.items()}
        desc = self.descriptor(**{**fields, **{name: _stand_in(size) for name, size in sizes.items()}})
        vars(desc).update(sizes)
        return self.operands(desc)


def _stand_in(size: Any) -> Any:
    """A size that is whole blocks of any format."""
    return ((2,) * len(size) + (256,))[1:] if isinstance(size, tuple) else 256


def op_of(desc: object) -> Op:
    for kind in type(desc).__mro__:
        if kind in OPS:
            return OPS[kind]
    raise InvalidProblemError(f"desc: expected a descriptor, got {type(desc).__name__}")
