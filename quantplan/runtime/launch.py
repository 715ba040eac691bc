"""A kernel launch as plain data, and its arguments as the 64-bit words that both back ends take."""

from collections.abc import Callable, Mapping, Sequence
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


class Divisor(bytes):
    """The words of a positive integer and of what a kernel needs to divide by it in a multiplication and a shift."""

    FIELDS = "value", "multiplier32", "multiplier64", "shift"


@lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(pack("4Q", value, (1 << 31 + shift) // value + 1, (1 << 63 + shift) // value + 1, shift))


Constants: TypeAlias = Mapping[str, int | Divisor]  # none is negative


class TensorMap(NamedTuple):
    """How TMA reads a matrix of 32-bit words, in boxes. The matrix's address comes with each call."""

    operand: str
    rows: int
    row_bytes: int
    box_rows: int
    box_bytes: int
    swizzled: bool = False


class Launch(NamedTuple):
    recipe: Recipe
    work: int  # CTAs on the GPU; on the CPU, the items that threads share out
    operands: Mapping[str, str]  # the kernel's name for a word of the call, and the plan's; one that it lacks is 0
    constants: Constants
    threads: int = 0  # in a CTA, if fewer than the recipe allows
    only_with: str = ""  # an optional operand, without which the launch is left out
    shared_bytes: int = 0  # that the kernel leaves to its launch to provide
    cluster: int = 1  # CTAs that can reach each other's shared memory
    pdl: bool = False  # the kernel may start before the one ahead of it ends, since it waits for that itself
    tensor_maps: tuple[TensorMap, ...] = ()


class Call(NamedTuple):
    """A step that a library does. `prepare` takes the names of a call's words and the GPU's index."""

    prepare: Callable[[tuple[str, ...], int], Execute]


Step: TypeAlias = Launch | Call


def host_array(address: int, dtype: np.dtype[Any], rows: int, columns: int, gap: int = 0) -> np.ndarray[Any, Any]:
    """For a `Call` on the CPU: the matrix at an address, with a gap of so many elements after each row."""
    size, strides = dtype.itemsize, ((columns + gap) * dtype.itemsize, 1)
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
        """Of the activation, the bias, the output and the workspace; then the gaps after rows of the two matrices."""
        names = "activation", "bias", "output", "workspace", "activation_value", "output_value"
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
    return signature, b"".join([value if type(value) is Divisor else _word(value) for value in constants.values()])


@cache
def _signature(
    operands: tuple[tuple[str, str], ...], names: tuple[str, ...], types: tuple[type, ...], word_names: tuple[str, ...]
) -> Signature:
    constants = [(name, Divisor.FIELDS if kind is Divisor else ()) for name, kind in zip(names, types, strict=True)]
    size = sum(8 * (len(fields) or 1) for _, fields in constants)
    pick = itemgetter(*(word_names.index(word) if word in word_names else -1 for _, word in operands))
    return Signature((*((name, ()) for name, _ in operands), *constants), Struct(f"{len(operands)}Q{size}s"), pick)
