"""The threads that CPU kernels run on. Kernels release the GIL, and the calling thread works too."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from math import ceil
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
    at_work = [threading.Lock() for _ in range(threads - 1)]

    def drain() -> None:
        for task in unclaimed:
            function(work * task // tasks, work * (task + 1) // tasks)

    def assist(lock: threading.Lock) -> None:
        with lock:
            drain()

    while len(_helpers) < threads - 1:
        helper = threading.Thread(target=_serve, args=(_requests,), name="quantplan", daemon=True)
        helper.start()
        _helpers.append(helper)
    try:
        for lock in at_work:
            _requests.put(partial(assist, lock))
        drain()
    finally:
        _finish(unclaimed, at_work)
    return None


def _finish(unclaimed: Iterator[int], at_work: list[threading.Lock]) -> None:
    """Drop the tasks that no one has started and wait for the rest, however often Ctrl-C is pressed."""
    try:
        for _ in unclaimed:
            pass
        for lock in at_work:
            with lock:
                pass
    except BaseException:
        _finish(unclaimed, at_work)
        raise


def _serve(requests: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        requests.get()()
