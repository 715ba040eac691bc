"""Filling the disk cache in several processes, as a compile holds the interpreter's lock.

`multiprocessing` would either fork a process that has used CUDA, or run the user's script again.
"""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from quantplan.runtime.threads import thread_count

_MOST_PROCESSES = 16  # each holds a compiler of some hundreds of MB


def compile_all(jobs: Sequence[Callable[[], object]], on_done: Callable[[], object]) -> None:
    """Run jobs whose only use is what they leave in the cache. What fails elsewhere, `select` will meet."""
    count = min(thread_count(), len(jobs), _MOST_PROCESSES)
    if count < 2:
        for job in jobs:
            job()
            on_done()
        return
    idle: SimpleQueue[Any] = SimpleQueue()

    def run(job: Callable[[], object]) -> None:
        process = idle.get()
        try:
            with suppress(OSError):
                process.stdin.write(pickle.dumps(job))
                process.stdout.readline()
        finally:
            idle.put(process)

    with ExitStack() as stack:
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        for _ in range(count):
            idle.put(stack.enter_context(Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            future.result()
            on_done()


def serve() -> None:
    """Run each job that comes on the standard input, and answer it with a line."""
    answers, sys.stdout = sys.stdout, sys.stderr
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        job = pickle.load(sys.stdin.buffer)
        with suppress(Exception):
            job()
        print(file=answers, flush=True)
