"""Time points beside the dense GEMM and their rivals, a shape at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from benchmarks.gemm.operands import Dense, Packed
from benchmarks.gemm.points import Point
from benchmarks.rows import Notes, Row, speed_over
from benchmarks.timing import Calls, bring_clocks_up, cpu_times, gpu_time

OURS, DENSE = "ours", "dense"


class Contender(NamedTuple):
    calls: Callable[[], Calls]
    ours: bool = False


Contenders = Callable[[Point, Packed], Mapping[str, Contender]]  # one of which is `OURS`


class Timed(NamedTuple):
    point: Point
    times: dict[str, float | None]  # by contender
    notes: Notes

    def over(self, rival: str) -> float | None:
        return speed_over(self.times.get(rival), self.times[OURS])

    def cells(self) -> Row:
        rivals = {f"{name} µs": time for name, time in self.times.items() if name not in (OURS, DENSE)}
        ours = {"µs": self.times[OURS], "dense µs": self.times[DENSE], "speed over dense": self.over(DENSE)}
        return {"case": self.point.name, **ours, **rivals}


def sweep(points: list[Point], contenders: Contenders, device: str, *, backward: bool = False) -> Iterator[Timed]:
    shapes = defaultdict(list)
    for point in points:
        shapes[point.element, point.n, point.k].append(point)
    for same_shape in shapes.values():
        yield from _of_one_shape(same_shape, contenders, device, backward)
        torch.cuda.empty_cache()


def _of_one_shape(points: list[Point], contenders: Contenders, device: str, backward: bool) -> Iterator[Timed]:
    """Few tokens come first: a GEMM of thousands draws enough power to slow whatever is timed next."""
    dense = Dense(points[0].element, max(point.m for point in points), points[0].n, points[0].k, device)
    weights = {format: Packed(format, dense) for format in {point.format for point in points}}
    dense_calls = dense.backward if backward else dense.forward
    dense_time = cache(lambda m: graph_time(dense_calls(m), m))
    bring_clocks_up(device)
    for point in sorted(points, key=lambda point: point.m):
        notes, named = Notes(), contenders(point, weights[point.format])
        ready = {name: calls for name, one in named.items() if (calls := notes.attempt(name, one.calls, ours=one.ours))}
        if device == "cpu":
            times = cpu_times({DENSE: dense_calls(point.m), **ready})
        else:
            times = {DENSE: dense_time(point.m)}
            for name, calls in ready.items():
                times[name] = notes.attempt(name, partial(graph_time, calls, point.m), ours=named[name].ours)
        yield Timed(point, dict.fromkeys(named) | times, notes)


def graph_time(calls: Calls, m: int) -> float:
    """Short calls take a longer graph, so that the gap between two replays hardly counts."""
    return gpu_time(calls, 24 if m <= 128 else 4, replays=7)
