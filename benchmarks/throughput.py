"""Time each case of a memory-bound family beside the copy and its peers, after checking its result.

Compiling takes far longer than timing. So for a GPU, several processes compile at once, and take turns to use it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from math import inf, prod
from multiprocessing import get_context
from multiprocessing.pool import Pool
from typing import Any, NamedTuple

import torch

import quantplan as qp
from benchmarks.case import CPU_SHAPE, GPU_SHAPE, Case, Tensors, allocate
from benchmarks.rows import Notes, Options, Row, Target, verdict
from benchmarks.timing import PAST_CACHE, bring_clocks_up, cpu_time, default_stream_time, gpu_time

MOST_SETS = 64  # which leaves the smallest problems in the cache, as they would be in a model
BYTES_FOR_A_WORKER = 6 * 2**30

_turn: AbstractContextManager[Any] = nullcontext()


class Figures(NamedTuple):
    time: float
    peers: dict[str, float | None]
    bytes_moved: int  # the operands', with an input counted twice if its scale must be known before it is read
    notes: Notes


@cache
def cases(family: str, options: Options) -> list[Case]:
    module = import_module(f"benchmarks.families.{family}")
    every = module.cpu_cases() if options.device == "cpu" else module.gpu_cases()
    return [case for case in every if options.wants(case.name)]


def copy_time(device: str) -> float:
    """Microseconds to copy the benchmark's float tensor: bf16 on the GPU, and f32 on all cores of the CPU."""
    shape, dtype, clock = (
        (CPU_SHAPE, torch.float32, cpu_time) if device == "cpu" else (GPU_SHAPE, torch.bfloat16, gpu_time)
    )
    sources = [torch.randn(shape, dtype=dtype, device=device) for _ in range(2)]
    return clock([partial(torch.empty_like(x).copy_, x) for x in sources])


def input_sets(case: Case, plan: qp.Plan) -> list[Tensors]:
    """Enough of them to outgrow the cache."""
    return [case.inputs(plan) for _ in range(min(max(2, PAST_CACHE // plan.cost.bytes_moved), MOST_SETS))]


def our_calls(case: Case, plan: qp.Plan, sets: list[Tensors]) -> tuple[list[Callable[[], None]], bool]:
    """A call on each set of inputs, and whether the first gives the right result."""
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=plan.device)
    written = {name: operand for name, operand in plan.operands.items() if operand.role == "output"}
    outputs = [{name: allocate(operand, plan.device) for name, operand in written.items()} for _ in sets]
    calls = [partial(plan.run, case.args(**i, **o), workspace=workspace) for i, o in zip(sets, outputs, strict=True)]
    calls[0]()
    return calls, all(case.agrees(outputs[0][name], expected) for name, expected in case.formula(**sets[0]).items())


def measure(family: str, options: Options) -> Iterator[Row]:
    every, timed = cases(family, options), partial(_timed, family, options)
    if options.device == "cpu":
        times: dict[str, float] = {}
        for number, case in enumerate(every):
            figures = timed(number)
            times[case.name] = figures.time
            yield _row(case, figures, *_beside_cpu_copy(case, figures, times))
    elif every:
        bandwidth = _copy_bandwidth()
        for case, figures in zip(every, _pool().imap(timed, range(len(every))), strict=True):
            share = figures.bytes_moved / figures.time / bandwidth
            wanted = [Target(f"{case.target:.0%} of copy", share >= case.target)] if case.target else []
            yield _row(case, figures, {"of copy bandwidth": f"{share:.0%}"}, wanted)


def _beside_cpu_copy(case: Case, figures: Figures, times: dict[str, float]) -> tuple[Row, list[Target]]:
    """A 16-bit type's target is the time of the same case in f32."""
    copy, in_f32 = copy_time("cpu"), case.name.replace(" bf16", " f32").replace(" f16", " f32")
    cells = {"of the copy's time": figures.time / copy}
    if case.target and in_f32 != case.name and in_f32 in times:
        return cells, [Target("f32's time", figures.time <= times[in_f32])]
    return cells, [Target(f"{case.target}× the copy's time", figures.time <= case.target * copy)] if case.target else []


def _row(case: Case, figures: Figures, beside_copy: Row, wanted: list[Target]) -> Row:
    times = {peer: time for peer, time in figures.peers.items() if time}
    for peer, margin in case.peer_margins.items():
        others = [time for name, time in times.items() if name not in case.peer_margins]
        best = min(others, default=inf) if peer == "any" else times.get(peer, inf)
        if best < inf:
            text = f"{margin:.3g}× the time of {'any peer' if peer == 'any' else peer}"
            wanted = [*wanted, Target(text, figures.time <= margin * best)]
    cells = {"case": case.name, "µs": figures.time, **beside_copy, **{f"{peer} µs": t for peer, t in times.items()}}
    return cells | verdict(wanted, figures.notes)


@cache
def _copy_bandwidth() -> float:
    """Bytes in a microsecond, read and written."""
    bring_clocks_up("cuda")
    time = min(copy_time("cuda") for _ in range(5))
    torch.cuda.empty_cache()
    return 2 * prod(GPU_SHAPE) * torch.bfloat16.itemsize / time


@cache
def _pool() -> Pool:
    room = torch.cuda.mem_get_info()[0] // BYTES_FOR_A_WORKER
    workers, context = max(1, min(len(os.sched_getaffinity(0)) - 2, room)), get_context("spawn")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    return context.Pool(workers, _start_worker, (context.RLock(), context.Barrier(workers)))


def _start_worker(turn: AbstractContextManager[Any], all_started: Any) -> None:
    global _turn
    _turn = turn
    torch.cuda.synchronize()
    all_started.wait()


def _timed(family: str, options: Options, number: int) -> Figures:
    case, notes = cases(family, options)[number], Notes()
    plan = qp.select(case.desc, device=options.device)
    peers = {"eager": case.formula, **case.peers} if case.eager else {**case.peers}
    if options.torch_compile and case.compiled and (made := notes.attempt("compile", partial(_compiled, case, plan))):
        peers["compile"] = made
    with _turn:
        figures = _figures(case, plan, peers, notes)
        torch.cuda.empty_cache()
    return figures


def _figures(case: Case, plan: qp.Plan, peers: dict[str, Callable[..., Any]], notes: Notes) -> Figures:
    sets, clock = input_sets(case, plan), cpu_time if plan.device == "cpu" else gpu_time
    clocks = {} if plan.device == "cpu" else dict.fromkeys(case.uncaptured, default_stream_time)
    calls, right = our_calls(case, plan, sets)
    notes.faults += [] if right else ["a wrong result"]
    bring_clocks_up(plan.device, 0.02)
    time = clock(calls)
    times = {
        name: notes.attempt(name, partial(clocks.get(name, clock), [partial(peer, **inputs) for inputs in sets]))
        for name, peer in peers.items()
    }
    return Figures(time, times, plan.cost.bytes_moved, notes)


def _compiled(case: Case, plan: qp.Plan) -> Callable[..., Tensors]:
    def inductor_in_turn(graph: Any, examples: Any) -> Callable[..., Any]:
        run = torch._dynamo.lookup_backend("inductor")(graph, examples)

        def in_turn(*arguments: Any) -> Any:
            with _turn:  # the first call tunes block sizes
                return run(*arguments)

        return in_turn

    torch.compiler.reset()
    compiled = torch.compile(case.formula, backend=inductor_in_turn, dynamic=False, fullgraph=True)
    with _turn:
        inputs = case.inputs(plan)
    compiled(**inputs)
    return compiled
