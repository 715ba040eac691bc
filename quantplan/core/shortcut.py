"""Recognising, in a fraction of the time, a call on torch tensors that is just like one already checked.

Reading a tensor's shape, dtype, device and strides from Python takes most of a microsecond, so checking four tensors
takes longer than launching the kernel. torch has a native comparison of all these, which its compiler uses for the
same purpose. What is left is written out with no loop, as `dataclasses` writes an `__init__`:

    def shortcut(args, workspace=None):
        x, y, = args.x, args.y,
        if not x.is_nested and not y.is_nested and same_forms(x, y):
            x_at, y_at, = x.data_ptr(), y.data_ptr(),
            place = x_at, y_at, y.untyped_storage().nbytes(),
            if place in sound or not x_at & 1 and not -4096 < y_at - x_at < 4096 and ... and sound.remember(place):
                return [x_at, y_at, 0, 0, 0, 0], current_stream(0), (x, y)

At a new place, the tensors must be aligned, apart, and inside their storage. Allocators hand out the same addresses
again and again, so the verdict is kept. To free or shrink a storage moves it, so an address stands for the size of a
plan's input. Nothing is decided here: whatever is not recognised goes through the full check.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from quantplan.core.scalars import is_number
from quantplan.interop import torch_private
from quantplan.interop.arrays import is_torch_tensor

T = TypeVar("T")
BoundCall: TypeAlias = tuple[list[int], int, object]  # a call's words, its stream, and what keeps its memory alive
Allocators: TypeAlias = Mapping[str, Callable[[], Any]]
Distances: TypeAlias = tuple[str, str, int, int]  # two arrays, which overlap if their addresses differ by between two

WORKSPACE_WORD = -2
WORKSPACE_ALIGNMENT = 256  # a workspace may start anywhere, so `workspace_size` leaves room to round its address up

_MOST_KEPT = 4
_MOST_PLACES = 256
_SOURCE = """
def specialise({given}):
    sound = Places()

    def shortcut(args, workspace=None):
        {fields}, = {attributes},
        try:
            if not ({alike}):
                return None
        except Exception:
            return None
        {brought_at}, = {pointers},
        place = {brought_at}, {rooms}
        if place in sound or {placed} and sound.remember(place):
            {allocations}
            return [{words}], {stream}, ({tensors},)

    return shortcut
"""


class Shortcut(Protocol):
    def __call__(self, args: Any, workspace: Any = None, /) -> BoundCall | None: ...


class _Places(set[tuple[int, ...]]):
    def remember(self, place: tuple[int, ...]) -> bool:
        if len(self) >= _MOST_PLACES:
            self.clear()
        self.add(place)
        return True


class SoundCall(NamedTuple):
    """What the full check found. `values` has the plan's operands in order, then its other arguments."""

    values: Mapping[str, Any]
    words: Sequence[int]
    readers: Mapping[str, Callable[[Any], int]]  # which take each operand as a number
    spans: Mapping[str, int]  # the bytes of each array that kernels may touch
    written: Sequence[str]
    too_close: Sequence[Distances]
    gpu: int | None


def learn(call: SoundCall, allocators: Allocators | None) -> Shortcut | None:
    """A shortcut for calls like this one. A workspace that is no torch tensor is left for the caller to bind.

    With `allocators`, the shortcut is a function's. It takes a dict of the operands and adds new arrays to it, which
    need no check. It leaves out calls that autograd or a tracer would follow.
    """
    tensors = {name: value for name in call.spans if is_torch_tensor(value := call.values[name])}
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        return None
    others = (call.values[name] for name in call.readers if name not in tensors)
    if not all(value is None or is_number(value) for value in others):
        return None
    return _Writer(call, tensors, allocators).shortcut()


class _Writer:
    """Only the Args' field names go into the source, so plans of one op share their code."""

    def __init__(self, call: SoundCall, tensors: Mapping[str, Any], allocators: Allocators | None) -> None:
        self.call, self.tensors, self.for_function, self.new = call, tensors, allocators is not None, allocators or {}
        self.brought = {name: tensor for name, tensor in tensors.items() if name not in self.new}
        self.given: list[Any] = []

    def use(self, value: Any) -> str:
        self.given.append(value)
        return f"given{len(self.given) - 1}"

    def shortcut(self) -> Shortcut | None:
        if not (alike := self.alike()):
            return None
        call, brought = self.call, self.brought
        fields = [name for name in call.values if name not in self.new and name != "workspace"]
        sized = brought if self.for_function else call.written
        lists = {
            "fields": fields,
            "attributes": [f"args.get({name!r})" if self.for_function else f"args.{name}" for name in fields],
            "brought_at": [f"{name}_at" for name in brought],
            "pointers": [f"{name}.data_ptr()" for name in brought],
            "rooms": [f"{name}.untyped_storage().nbytes()" for name in brought if name in sized],
            "words": self.words(),
            "tensors": [*self.tensors],
        }
        allocation = "{0} = args[{0!r}] = {1}(); {0}_at = {0}.data_ptr()"
        source = _SOURCE.format(
            **{name: ", ".join(items) for name, items in lists.items()},
            alike=" and ".join(alike),
            placed=" and ".join(self.placed()),
            allocations="; ".join(allocation.format(name, self.use(make)) for name, make in self.new.items()),
            stream="0" if call.gpu is None else f"{self.use(torch_private.stream_getter())}({call.gpu})",
            given=", ".join(f"given{number}" for number in range(len(self.given))),
        )
        return _define(source)(*self.given)

    def alike(self) -> list[str] | None:
        """The conditions on all but addresses, or `None` if this torch cannot tell them quickly."""
        values = self.call.values
        first = {id(tensor): name for name, tensor in reversed(self.brought.items())}
        if not (first and (same_forms := torch_private.same_forms(*map(values.get, first.values())))):
            return None
        tests = [f"{name} is None" for name, value in values.items() if value is None and name != "workspace"]
        tests += [f"type({name}) is {self.use(type(value))}" for name, value in values.items() if is_number(value)]
        tests += [f"{name} is {first[id(one)]}" for name, one in self.brought.items() if name not in first.values()]
        tests += [f"not {name}.is_nested" for name in first.values()]  # on which `same_forms` aborts
        tests += [f"{self.use(same_forms)}({', '.join(first.values())})"]  # which takes no tensor twice
        if "workspace" in values and "workspace" not in self.tensors:
            tests.append(f"not {self.use(is_torch_tensor)}(workspace)")
        if not self.for_function:
            return tests
        if not (modes := torch_private.mode_counter()):
            return None
        tests += [f"args.get({name!r}) is None" for name in self.new if name != "workspace"]  # else it is an input
        if any(tensor.requires_grad for tensor in self.brought.values()):
            tests.append(f"not {self.use(sys.modules['torch'].is_grad_enabled)}()")
        return [*tests, f"not {self.use(modes)}()"]

    def placed(self) -> Iterator[str]:
        """The conditions on addresses and storages."""
        for name, tensor in self.brought.items():
            size, span = tensor.element_size(), self.use(self.call.spans[name])
            yield f"{name}_at > (start := {size} * {name}.storage_offset())"
            yield f"start + {span} <= {name}.untyped_storage().nbytes()"
            if size > 1:
                yield f"not {name}_at & {size - 1}"
        for a, b, least, most in self.call.too_close:
            if a in self.brought and b in self.brought:
                distance, in_place = f"{a}_at - {b}_at", self.brought[a].data_ptr() == self.brought[b].data_ptr()
                yield f"{distance} == 0" if in_place else f"not {self.use(least)} < {distance} < {self.use(most)}"

    def words(self) -> list[str]:
        call, varying = self.call, {}
        for word, (name, read) in enumerate(call.readers.items()):
            if name in self.tensors:
                varying[word] = f"{name}_at"
            elif call.values[name] is not None:
                varying[len(call.readers) + word] = f"{self.use(lru_cache(16, typed=True)(read))}({name})"
        aligned = f"workspace_at + {WORKSPACE_ALIGNMENT - 1} & {-WORKSPACE_ALIGNMENT}"
        varying[len(call.words) + WORKSPACE_WORD] = aligned if "workspace" in self.tensors else "0"
        return [varying.get(word) or (self.use(value) if value else "0") for word, value in enumerate(call.words)]


def keep(known: list[T], latest: T) -> None:
    """Safe while other threads go through `known`."""
    known[:] = [latest, *known[: _MOST_KEPT - 1]]


@lru_cache(maxsize=256)
def _define(source: str) -> Callable[..., Shortcut]:
    namespace: dict[str, Callable[..., Shortcut]] = {}
    exec(source, {"Places": _Places}, namespace)
    return namespace["specialise"]
