"""The threads that CPU kernels run on. Kernels release the GIL, and the calling thread works too."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from math import ceil
from operator import methodcaller
from pathlib import Path
from queue import SimpleQueue

from quantplan.runtime.errors import InvalidProblemError

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]  # of cgroups v2 and v1

_requests: SimpleQueue[Callable[[], None]]
_helpers: list[threading.Thread]


def _reset() -> None:
    global _requests, _helpers
    _requests, _helpers = SimpleQueue(), []


_reset()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_reset)


def thread_count() -> int:
    """`QUANTPLAN_NUM_THREADS`, or else the number of cores that the process may use and has the quota for."""
    setting = os.environ.get("QUANTPLAN_NUM_THREADS", "").strip()
    if not setting:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _quota(_CGROUP) or cores)
    if not setting.isdecimal() or int(setting) < 1:
        raise InvalidProblemError(f"QUANTPLAN_NUM_THREADS: expected a positive integer, got {setting!r}")
    return int(setting)


@cache
def _quota(cgroup: Path) -> int | None:
    """The cores' worth of time that a container gets. More threads than that only use it up sooner, and then stall."""
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # with no limit, the time is "max" or -1
            time, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
            return ceil(time / period) if time > 0 else None
    return None


def share_out(function: Callable[[int, int], None], work: int, most_tasks: int) -> None:
    """Call `function(start, stop)` on ranges that cover `work` items, and return when all are done.

    The caller takes whatever tasks no helper has started, so it never waits for helpers that are busy elsewhere.
    If it is interrupted, it raises only once no helper is at work.
    """
    threads = min(thread_count(), most_tasks)
    if threads == 1:
        return function(0, work)
    tasks = min(most_tasks, 4 * threads)
    unclaimed = iter(range(tasks))
    at_work = [threading.RLock() for _ in range(threads - 1)]
    finish = _finisher(unclaimed, at_work)

    def drain() -> None:
        for task in unclaimed:
            function(work * task // tasks, work * (task + 1) // tasks)

    def assist(lock: "threading.RLock") -> None:
        if lock.acquire(blocking=False):  # or else the caller has finished
            try:
                drain()
            finally:
                lock.release()

    while len(_helpers) < threads - 1:
        helper = threading.Thread(target=_serve, args=(_requests,), name="quantplan", daemon=True)
        helper.start()
        _helpers.append(helper)
    try:
        for lock in at_work:
            _requests.put(partial(assist, lock))
        drain()
    finally:
        finish()
    return None


def _finisher(unclaimed: Iterator[int], at_work: Iterable[object]) -> Callable[[], object]:
    """A call that drops the tasks that no one has started and waits for the rest, however often Ctrl-C is pressed.

    Python handles a signal on entering any function of its own, and in a lock's `acquire`. So this is one call into C,
    and takes the locks for good in the way that `threading.Condition` takes its own back, which no signal can break.
    """
    take = methodcaller("_acquire_restore", (1, threading.get_ident()))
    return partial(deque, chain(unclaimed, map(take, at_work)), 0)


def _serve(requests: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        requests.get()()
