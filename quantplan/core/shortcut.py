"""Recognising, in a fraction of the time, a call on torch tensors that is just like one already checked.

Reading a tensor's shape, dtype, device and strides from Python takes most of a microsecond, so checking four tensors
takes longer than launching the kernel. torch has a native comparison of all these, which its compiler uses for the
same purpose. What is left is written out with no loop, as `dataclasses` writes an `__init__`:

    def shortcut(args):
        x, y, = args.x, args.y,
        if same_forms(x, y):
            x_at, y_at, = x.data_ptr(), y.data_ptr(),
            if x_at and not x_at & 1 and y_at and not y_at & 1 and not -4096 < y_at - x_at < 4096:
                return [x_at, y_at, 0, 0, 0, 0], current_stream(0), (x, y)

Nothing is decided here: whatever is not recognised goes through the full check.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from quantplan.core.scalars import is_number
from quantplan.interop import torch_private
from quantplan.interop.arrays import is_torch_tensor

T = TypeVar("T")
BoundCall: TypeAlias = tuple[list[int], int, object]  # a call's words, its stream, and what keeps its memory alive
Shortcut: TypeAlias = Callable[[Any], BoundCall | None]
Distances: TypeAlias = tuple[int, int, int, int]  # two operands, which overlap if their addresses differ by between two

_MOST_KEPT = 4
_SOURCE = """
def specialise({given}):
    def shortcut(args):
        {fields}, = {attributes},
        if {forms}:
            {outputs}
            {addresses}, = {pointers},
            if {places}:
                return [{words}], {stream}, ({tensors},)
    return shortcut
"""


def learn(
    values: Mapping[str, Any],
    checked: Sequence[int],
    readers: Sequence[Callable[[Any], int]],
    too_close: Sequence[Distances],
    gpu: int | None,
    allocators: Mapping[str, Callable[[], Any]],
) -> Shortcut | None:
    """A shortcut for calls like this sound one, whose words are `checked`. `readers` take each operand as a number.

    With `allocators`, the shortcut takes a dict of the inputs, and adds outputs that are new and so need no check.
    It leaves out calls that autograd would follow.
    """
    names, given = list(values), list[Any]()
    tensors = {name: word for word, name in enumerate(names[: len(readers)]) if is_torch_tensor(values[name])}
    if not tensors or not all(checked[word] for word in tensors.values()):
        return None
    numbers = {name: word for word, name in enumerate(names[: len(readers)]) if is_number(values[name])}
    absent = [name for name in names if values[name] is None]
    if len(tensors) + len(numbers) + len(absent) < len(names):
        return None

    def use(value: Any) -> str:
        """Only the Args' field names go into the source, so plans of one op share their code."""
        given.append(value)
        return f"given{len(given) - 1}"

    brought = [name for name in tensors if name not in allocators]
    torch, first = sys.modules["torch"], {id(values[name]): name for name in reversed(brought)}
    if not (same_forms := torch_private.same_forms(*map(values.get, first.values()))):
        return None
    forms = [f"{name} is None" for name in absent]
    forms += [f"args.get({name!r}) is None" for name in allocators]  # given, it would be another plan's input
    forms += [f"type({name}) is {use(type(values[name]))}" for name in numbers]
    forms += [f"{name} is {first[id(values[name])]}" for name in brought if name not in first.values()]
    forms += [f"{use(same_forms)}({', '.join(first.values())})"]  # which takes no tensor twice
    if allocators and any(values[name].requires_grad for name in brought):
        forms.append(f"not {use(torch.is_grad_enabled)}()")

    places = [f"{name}_at" for name in brought]
    places += [f"not {name}_at & {mask}" for name in brought if (mask := values[name].element_size() - 1)]
    for a, b, least, most in too_close:
        if checked[a] and checked[b] and not allocators:
            distance, in_place = f"{names[a]}_at - {names[b]}_at", checked[a] == checked[b]
            places.append(f"{distance} == 0" if in_place else f"not {use(least)} < {distance} < {use(most)}")

    varying = {word: f"{name}_at" for name, word in tensors.items()}
    varying |= {
        len(readers) + word: f"{use(lru_cache(16, typed=True)(readers[word]))}({name})"
        for name, word in numbers.items()
    }
    fields = [name for name in names if name not in allocators]
    outputs = "; ".join(f"{name} = args[{name!r}] = {use(allocate)}()" for name, allocate in allocators.items())
    parts = {
        "fields": fields,
        "attributes": [f"args.get({name!r})" if allocators else f"args.{name}" for name in fields],
        "addresses": [f"{name}_at" for name in tensors],
        "pointers": [f"{name}.data_ptr()" for name in tensors],
        "words": [varying.get(word) or (use(value) if value else "0") for word, value in enumerate(checked)],
        "stream": ["0" if gpu is None else f"{use(torch_private.stream_getter())}({gpu})"],
        "tensors": list(tensors),
        "given": [f"given{number}" for number in range(len(given))],
    }
    lists = {name: ", ".join(items) for name, items in parts.items()}
    return _define(_SOURCE.format(outputs=outputs, forms=" and ".join(forms), places=" and ".join(places), **lists))(
        *given
    )


def keep(known: list[T], latest: T) -> None:
    """Safe while other threads go through `known`."""
    known[:] = [latest, *known[: _MOST_KEPT - 1]]


@lru_cache(maxsize=256)
def _define(source: str) -> Callable[..., Shortcut]:
    namespace: dict[str, Callable[..., Shortcut]] = {}
    exec(source, {}, namespace)
    return namespace["specialise"]
