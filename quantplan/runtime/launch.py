"""A kernel launch as plain data, and its arguments as the 64-bit words that both back ends take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import itemgetter
from struct import Struct, pack
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from quantplan_kernels.compile.recipe import ArgumentNames, Recipe

Words: TypeAlias = Sequence[int]  # what a call's operands come to: their addresses, and the bits of host numbers
Execute: TypeAlias = Callable[[Words, int, object], None]  # takes the words, the stream, and what owns the memory

_word = Struct("Q").pack


class Record(bytes):
    """Several words, which a kernel takes as one named tuple."""

    FIELDS: tuple[str, ...] = ()


class Divisor(Record):
    """A positive integer, and what a kernel needs to divide by it in a multiplication and a shift."""

    FIELDS = "value", "multiplier32", "multiplier64", "shift"


def record(**values: int) -> Record:
    return _record_type((*values,))(pack(f"{len(values)}Q", *values.values()))


@cache
def _record_type(names: tuple[str, ...]) -> type[Record]:
    return type("Record", (Record,), {"FIELDS": names})


@lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(pack("4Q", value, (1 << 31 + shift) // value + 1, (1 << 63 + shift) // value + 1, shift))


Constants: TypeAlias = Mapping[str, int | Record]  # none is negative


class Axis(NamedTuple):
    """An outer axis of a tensor map."""

    extent: int
    box: int
    stride: int  # in bytes
    padding: int = 0  # the bytes that each element of the operand's padding adds to that


class TensorMap(NamedTuple):
    """How TMA reads an operand, in boxes. Its address comes with each call."""

    operand: str
    row_bytes: int  # of the innermost axis. With 0 there is no map
    box_bytes: int  # which may be more
    axes: tuple[Axis, ...]
    swizzled: bool = False
    word_bytes: int = 4  # or 8. A box has at most 256 words across


class Launch(NamedTuple):
    recipe: Recipe
    work: int  # CTAs on the GPU; on the CPU, the items that threads share out
    operands: Mapping[str, str]  # the kernel's name for a word of the call, and the plan's; one that it lacks is 0
    constants: Constants
    threads: int = 0  # in a CTA, if fewer than the recipe allows
    only_with: str = ""  # an optional operand, without which the launch is left out
    shared_bytes: int = 0  # that the kernel leaves to its launch to provide
    cluster: int = 1  # CTAs that can reach each other's shared memory
    pdl: bool = False  # it may start before the kernel ahead ends, as it is compiled for sm_90 and waits for that
    tensor_maps: tuple[TensorMap, ...] = ()

    @property
    def layout(self) -> ArgumentNames:
        """The names of the kernel's arguments. With the recipe, they are all that it is compiled from."""
        return packing(self, ())[0].layout


class Call(NamedTuple):
    """A step that a library does. `prepare` takes the names of a call's words and the GPU's index."""

    prepare: Callable[[tuple[str, ...], int], Execute]


class Rebound(NamedTuple):
    """Steps that see other words than the call's, such as an output that lies in the workspace."""

    steps: Sequence["Step"]
    words: Mapping[str, Callable[[Mapping[str, int]], int]]  # each from the call's own, by their names

    def around(
        self, prepare: Callable[[Sequence["Step"], tuple[str, ...]], Execute], names: tuple[str, ...]
    ) -> Execute:
        run, rules = prepare(self.steps, (*dict.fromkeys((*names, *self.words)),)), self.words.items()

        def execute(given: Words, stream: int, owners: object) -> None:
            word = dict(zip(names, given, strict=False))
            word.update([(name, rule(word)) for name, rule in rules])
            run([*word.values(), 0], stream, owners)

        return execute


Step: TypeAlias = Launch | Call | Rebound


def launches_in(steps: Sequence[Step]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Rebound):
            yield from launches_in(step.steps)
        elif isinstance(step, Launch):
            yield step


def host_array(address: int, dtype: np.dtype[Any], rows: int, columns: int, padding: int = 0) -> np.ndarray[Any, Any]:
    """For a `Call` on the CPU: the matrix at an address, with so many elements of padding after each row."""
    size, strides = dtype.itemsize, ((columns + padding) * dtype.itemsize, 1)
    interface = {
        "version": 3,
        "typestr": "|u1",
        "shape": (rows, columns * size),
        "strides": strides,
        "data": (address, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


class Panel(NamedTuple):
    """Columns `first` to `last` of `output[m, n]`, whose rows of weights lie decoded at the start of the workspace."""

    dtype: np.dtype[Any]
    m: int
    n: int
    k: int
    first: int
    last: int
    transposed: bool = False  # the panel is `k` rows of these columns

    @staticmethod
    def addresses(word_names: tuple[str, ...]) -> Callable[[Words], tuple[int, ...]]:
        """Of the activation, the bias, the output and the workspace; then the padding of the two matrices' rows."""
        names = "activation", "bias", "output", "workspace", "activation_padding", "output_padding"
        return itemgetter(*map(word_names.index, names))


@dataclass(frozen=True, eq=False)
class Signature:
    """`struct.pack(*pick(words), constants)` gives a kernel's arguments, which are laid out as `layout` says."""

    layout: ArgumentNames
    struct: Struct
    pick: Callable[[Words], tuple[int, ...]]


def packing(launch: Launch, word_names: tuple[str, ...]) -> tuple[Signature, bytes]:
    """A launch's signature and constants. `word_names` names the words of a call; a last one, unnamed, is always 0."""
    constants = launch.constants
    types = (*map(type, constants.values()),)
    signature = _signature((*launch.operands.items(),), (*constants,), types, word_names)
    return signature, b"".join([value if isinstance(value, bytes) else _word(value) for value in constants.values()])


@cache
def _signature(
    operands: tuple[tuple[str, str], ...], names: tuple[str, ...], types: tuple[type, ...], word_names: tuple[str, ...]
) -> Signature:
    constants = [
        (name, kind.FIELDS if issubclass(kind, Record) else ()) for name, kind in zip(names, types, strict=True)
    ]
    size = sum(8 * (len(fields) or 1) for _, fields in constants)
    pick = itemgetter(*(word_names.index(word) if word in word_names else -1 for _, word in operands))
    return Signature((*((name, ()) for name, _ in operands), *constants), Struct(f"{len(operands)}Q{size}s"), pick)
