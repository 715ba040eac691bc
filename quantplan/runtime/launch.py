"""A kernel launch as plain data, and its arguments as the 64-bit words that both back ends take."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from struct import Struct, pack
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from quantplan_kernels.recipe import Layout, Recipe

Words: TypeAlias = Sequence[int]  # what a call's operands come to: their addresses, and the bits of host numbers
Execute: TypeAlias = Callable[[Words, int, object], None]  # takes the words, the stream, and what owns the memory


class Divisor(NamedTuple):
    """A positive integer with what a kernel needs to divide by it in a multiplication and a shift."""

    value: int
    multiplier32: int
    multiplier64: int
    shift: int


@lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 31 + shift) // value + 1, (1 << 63 + shift) // value + 1, shift)


Constants: TypeAlias = Mapping[str, int | Divisor]  # none is negative


class Launch(NamedTuple):
    recipe: Recipe
    work: int  # blocks of threads on the GPU; on the CPU, the items that threads share out
    operands: Mapping[str, str]  # the kernel's name for a word of the call, and the plan's; one that it lacks is 0
    constants: Constants
    threads: int = 0  # in a block, if fewer than the recipe allows
    only_with: str = ""  # an optional operand of a GPU plan, without which the launch is left out


class Call(NamedTuple):
    """A step that a library does. `prepare` takes the names of a call's words and the GPU's index."""

    prepare: Callable[[tuple[str, ...], int], Execute]


Step: TypeAlias = Launch | Call


class Panel(NamedTuple):
    """Columns `first` to `last` of `output[m, n]`, whose rows of weights lie decoded at the start of the workspace."""

    dtype: np.dtype[Any]
    m: int
    n: int
    k: int
    first: int
    last: int

    @staticmethod
    def addresses(word_names: tuple[str, ...]) -> Callable[[Words], tuple[int, int, int, int]]:
        return itemgetter(*map(word_names.index, ("activation", "bias", "output", "workspace")))


class Packing(NamedTuple):
    """`struct.pack(*pick(words), constants)` gives a kernel's arguments, which are laid out as `layout` says."""

    layout: Layout
    struct: Struct
    pick: Callable[[Words], tuple[int, ...]]
    constants: bytes


def packing(launch: Launch, word_names: tuple[str, ...]) -> Packing:
    """`word_names` names the words of a call. A last word, which has no name, is always 0."""
    words: list[int] = []
    for value in launch.constants.values():
        words += value if isinstance(value, Divisor) else (value,)
    constants = tuple(launch.constants), tuple(map(type, launch.constants.values()))
    return Packing(*_shared(tuple(launch.operands.items()), *constants, word_names), pack(f"{len(words)}Q", *words))


@lru_cache(maxsize=1024)
def _shared(
    operands: tuple[tuple[str, str], ...], names: tuple[str, ...], types: tuple[type, ...], word_names: tuple[str, ...]
) -> tuple[Layout, Struct, Callable[[Words], tuple[int, ...]]]:
    """The part of a packing that every shape has in common."""
    constants = [(name, Divisor._fields if kind is Divisor else ()) for name, kind in zip(names, types, strict=True)]
    size = sum(8 * (len(fields) or 1) for _, fields in constants)
    pick = itemgetter(*(word_names.index(word) if word in word_names else -1 for _, word in operands))
    return (*((name, ()) for name, _ in operands), *constants), Struct(f"{len(operands)}Q{size}s"), pick
