"""Filling the disk cache on every core before anything is timed, since compiling takes far longer than timing."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context
from typing import NamedTuple

_MOST_WORKERS = 16  # each has a CUDA context


class Rehearsal(NamedTuple):
    kernel: Hashable  # equal for calls that are likely to compile the same
    call: Callable[[], object]  # which can be pickled


def in_parallel(sections: Iterable[Iterator[Rehearsal]]) -> None:
    """One call for each kernel goes first, so that the others find it in the cache.

    Errors are dropped here: the section meets them again, and reports them in their rows.
    """
    rehearsals: list[Rehearsal] = []
    for section in sections:
        with suppress(Exception):
            rehearsals.extend(section)
    firsts = {one.kernel: one for one in reversed(rehearsals)}
    ordered = sorted(rehearsals, key=lambda one: firsts[one.kernel] is not one)
    if workers := min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(firsts)):
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            wait([pool.submit(_rehearse, one.call) for one in ordered])


def _rehearse(call: Callable[[], object]) -> None:
    call()
