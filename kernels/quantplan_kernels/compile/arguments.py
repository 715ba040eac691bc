"""A kernel's launch arguments, as numba types them."""

from collections import namedtuple
from functools import cache
from typing import Any

from numba import types

from quantplan_kernels.compile.recipe import ArgumentNames


def arguments_type(names: ArgumentNames) -> Any:
    """The numba type of a kernel's `Arguments`."""
    fields = [_record(words, [types.int64] * len(words)) if words else types.int64 for _, words in names]
    return _record(tuple(name for name, _ in names), fields)


def _record(names: tuple[str, ...], fields: list[Any]) -> Any:
    return types.NamedTuple(fields, _named_tuple(names))


@cache
def _named_tuple(names: tuple[str, ...]) -> type:
    return namedtuple("Arguments", names)
