"""Clocks. Each takes calls that work on different memory, and gives the median time of one, in microseconds."""

import itertools
import time
from collections.abc import Callable, Sequence
from statistics import median
from timeit import timeit

import torch

Calls = Sequence[Callable[[], object]]


def gpu_time(calls: Calls, replays: int = 9) -> float:
    """Events around replays of a CUDA graph that makes the calls several times over."""
    calls = [*calls] * -(-6 // len(calls))
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):  # `torch.cuda.graph` would collect garbage, which takes longer than this
        graph.capture_begin()
        results = [call() for call in calls[:2]]  # held, so that peers that allocate do not write to one buffer only
        for turn, call in enumerate(calls[2:]):
            results[turn % 2] = call()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    return _median_between(marks) / len(calls)


def default_stream_time(calls: Calls, count: int = 30) -> float:
    """For long kernels that ignore the current stream, and so cannot be captured."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark, call in zip(marks, itertools.cycle(calls), strict=False):
        call()
        mark.record()
    return _median_between(marks)


def _median_between(marks: list[torch.cuda.Event]) -> float:
    torch.cuda.synchronize()
    return median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3


def cpu_time(calls: Calls, rounds: int = 5, seconds: float = 0.2) -> float:
    """The best round's median, since whatever else uses the machine's memory comes and goes."""
    time.sleep(0.05)  # lets the last library's threads stop spinning
    for call in calls:
        call()
    in_turn = itertools.cycle(calls)

    def one_round() -> float:
        times: list[float] = []
        while sum(times) < seconds:
            times.append(timeit(next(in_turn), number=1))
        return median(times)

    return min(one_round() for _ in range(rounds)) * 1e6


def host_times(calls: dict[str, Callable[[], object]], device: str, batch: int = 200) -> dict[str, float]:
    """The time until each call returns. They take turns, in batches short enough never to fill the GPU's queue."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(41):
        for name, call in calls.items():
            if device != "cpu":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(batch):
                call()
            times[name].append((time.perf_counter() - start) / batch)
    return {name: median(samples) * 1e6 for name, samples in times.items()}


def _capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream
