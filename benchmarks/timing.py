"""Clocks. Each takes calls that work on different memory, and gives the median time of one, in microseconds."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from statistics import median
from timeit import timeit

import torch

Calls = Sequence[Callable[[], object]]
PAST_CACHE = 256 * 2**20  # bytes to rotate over


def card(device: str) -> str:
    """Such as "H100", by which targets and results go."""
    if device == "cpu":
        return "CPU"
    name = torch.cuda.get_device_name()
    return found[0] if (found := re.search(r"\b[ABHL]\d+S?\b", name)) else name


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def bring_clocks_up(device: str, seconds: float = 0.2) -> None:
    """An idle GPU slows down. Copies wake it, without drawing the power that would slow what comes next."""
    if device != "cpu":
        source, copy = torch.empty(2, PAST_CACHE, dtype=torch.uint8, device=device)
        torch.cuda.synchronize()
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for _ in range(16):
                copy.copy_(source)
            torch.cuda.synchronize()


@contextmanager
def capture_stream(device: str) -> Iterator[None]:
    """Where graphs are captured. A backward pass runs on its forward pass's stream, so that must run here too."""
    if device == "cpu":
        yield
        return
    outer, inner = torch.cuda.current_stream(), _side_stream()
    inner.wait_stream(outer)
    with torch.cuda.stream(inner):
        yield
    outer.wait_stream(inner)


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def gpu_time(calls: Calls, least: int = 6, replays: int = 9) -> float:
    """Events around replays of a CUDA graph that goes through the calls until it has made `least`."""
    calls = [*calls] * -(-least // len(calls))
    graph = torch.cuda.CUDAGraph()
    with capture_stream("cuda"):  # `torch.cuda.graph` would collect garbage, which takes longer than all this
        calls[0]()
        graph.capture_begin()
        try:
            results = [call() for call in calls[:2]]  # held, so that calls that allocate do not write to one buffer
            for turn, call in enumerate(calls[2:]):
                results[turn % 2] = call()
        finally:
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


def cpu_times(contenders: Mapping[str, Calls], rounds: int = 5, seconds: float = 0.2) -> dict[str, float]:
    """Each one's best round. They take turns, since whatever else uses the machine comes and goes."""
    in_turn = {name: itertools.cycle(calls) for name, calls in contenders.items()}

    def one_round(name: str) -> float:
        time.sleep(0.75 * seconds * (len(contenders) > 1))  # OpenBLAS's threads spin for a tenth of a second
        times: list[float] = []
        while sum(times) < seconds:
            times.append(timeit(next(in_turn[name]), number=1))
        return median(times) * 1e6

    for call in itertools.chain(*contenders.values()):
        call()
    table = [{name: one_round(name) for name in contenders} for _ in range(rounds)]
    return {name: min(each[name] for each in table) for name in contenders}


def cpu_time(calls: Calls) -> float:
    time.sleep(0.05)  # lets the last library's threads stop spinning
    return cpu_times({"": calls})[""]


def wall_times(calls: Mapping[str, Callable[[], object]], device: str, rounds: int) -> dict[str, float]:
    """The time until each call's work is done, on the host and on the GPU. They take turns."""
    return _in_turns(calls, device, rounds, 1, lambda: synchronize(device))


def host_times(calls: Mapping[str, Callable[[], object]], device: str, rounds: int = 41) -> dict[str, float]:
    """The time until each call returns. They take turns, in batches short enough never to fill the GPU's queue."""
    return _in_turns(calls, device, rounds, 200, lambda: None)


def _in_turns(
    calls: Mapping[str, Callable[[], object]], device: str, rounds: int, batch: int, finish: Callable[[], None]
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            synchronize(device)
            start = time.perf_counter()
            for _ in range(batch):
                call()
            finish()
            times[name].append((time.perf_counter() - start) / batch)
    return {name: median(samples) * 1e6 for name, samples in times.items()}
