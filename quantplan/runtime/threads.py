"""The threads that CPU kernels run on. Kernels release the GIL, and the calling thread works too."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from quantplan.runtime.errors import InvalidProblemError

_requests: SimpleQueue[Callable[[], None]]
_helpers: list[threading.Thread]


def _reset() -> None:
    global _requests, _helpers
    _requests, _helpers = SimpleQueue(), []


_reset()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_reset)


def thread_count() -> int:
    """`QUANTPLAN_NUM_THREADS`, or else the number of cores that the process may use."""
    setting = os.environ.get("QUANTPLAN_NUM_THREADS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise InvalidProblemError(f"QUANTPLAN_NUM_THREADS: expected a positive integer, got {setting!r}")
    return int(setting)


def share_out(function: Callable[[int, int], None], work: int, most_tasks: int) -> None:
    """Call `function(start, stop)` on ranges that cover `work` items, and return when all are done.

    The caller takes whatever tasks no helper has started, so it never waits for helpers that are busy elsewhere.
    """
    threads = min(thread_count(), most_tasks)
    if threads == 1:
        return function(0, work)
    tasks = min(most_tasks, 4 * threads)
    unclaimed = iter(range(tasks))
    finished: SimpleQueue[None] = SimpleQueue()

    def drain() -> None:
        for task in unclaimed:
            function(work * task // tasks, work * (task + 1) // tasks)
            finished.put(None)

    while len(_helpers) < threads - 1:
        helper = threading.Thread(target=_serve, args=(_requests,), name="quantplan", daemon=True)
        helper.start()
        _helpers.append(helper)
    for _ in range(threads - 1):
        _requests.put(drain)
    drain()
    for _ in range(tasks):
        finished.get()
    return None


def _serve(requests: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        requests.get()()
