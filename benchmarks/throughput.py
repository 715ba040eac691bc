"""Time each case beside the copy and its peers, after checking its result.

Compiling takes far longer than timing. So for a GPU, several processes compile at once, and take turns to use it.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pkgutil import iter_modules
from typing import Any

import torch

import quantplan as qp
from benchmarks import families
from benchmarks.case import CPU_SHAPE, GPU_SHAPE, Case, Tensors, allocate
from benchmarks.timing import cpu_time, default_stream_time, gpu_time

FAMILIES = [module.name for module in iter_modules(families.__path__)]
PAST_CACHE = 256 * 2**20  # bytes to rotate over
MOST_SETS = 64  # which leaves the smallest problems in the cache, as they would be in a model
BYTES_FOR_A_WORKER = 6 * 2**30

_turn: AbstractContextManager[Any] = nullcontext()


@cache
def cases(device: str, pattern: str) -> list[tuple[str, Case]]:
    suite = "cpu_cases" if device == "cpu" else "gpu_cases"
    modules = {family: import_module(f"benchmarks.families.{family}") for family in FAMILIES}
    every = [(family, case) for family, module in modules.items() for case in getattr(module, suite)()]
    return [(family, case) for family, case in every if re.search(pattern, f"{family} {case.name}")]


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


def measure(device: str, pattern: str, *, compile_: bool) -> Iterator[dict[str, Any]]:
    row, numbers = partial(_row, device, pattern, compile_), range(len(cases(device, pattern)))
    if device == "cpu":
        yield from map(row, numbers)
        return
    room = torch.cuda.mem_get_info()[0] // BYTES_FOR_A_WORKER
    workers, context = max(1, min(len(os.sched_getaffinity(0)) - 2, room, len(numbers))), get_context("spawn")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with context.Pool(workers, _start_worker, (context.RLock(), context.Barrier(workers))) as pool:
        yield from pool.imap(row, numbers)


def _start_worker(turn: AbstractContextManager[Any], all_started: Any) -> None:
    global _turn
    _turn = turn
    torch.cuda.synchronize()
    all_started.wait()


def _row(device: str, pattern: str, compile_: bool, number: int) -> dict[str, Any]:
    family, case = cases(device, pattern)[number]
    plan = qp.select(case.desc, case.preference, device=device)
    peers = {"eager": case.formula, **case.peers} if case.eager else {**case.peers}
    if compile_ and case.compiled:
        try:
            peers["compile"] = _compiled(case, plan)
        except torch._dynamo.exc.TorchDynamoException as error:
            print(f"torch.compile fails on {case.name}: {str(error)[:300]}", file=sys.stderr)
    with _turn:
        figures = _figures(case, plan, peers)
        torch.cuda.empty_cache()
    about = {"family": family, "name": case.name, "variant": plan.sku.variant, "bytes": plan.cost.bytes_moved}
    return about | figures | {"target": case.target, "margins": case.peer_margins}


def _figures(case: Case, plan: qp.Plan, peers: dict[str, Callable[..., Any]]) -> dict[str, Any]:
    clock, copy = cpu_time if plan.device == "cpu" else gpu_time, copy_time(plan.device)
    sets = input_sets(case, plan)
    calls, right = our_calls(case, plan, sets)
    time = clock(calls)
    clocks = {} if plan.device == "cpu" else dict.fromkeys(case.uncaptured, default_stream_time)
    times = {
        name: clocks.get(name, clock)([partial(peer, **inputs) for inputs in sets]) for name, peer in peers.items()
    }
    return {"right": right, "time": time, "copy": copy, "peers": times}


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
