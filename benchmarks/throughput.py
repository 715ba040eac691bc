"""Time each case beside the copy and its peers, after checking its result."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pkgutil import iter_modules
from typing import Any

import torch

import quantplan as qp
from benchmarks import families
from benchmarks.case import CPU_SHAPE, GPU_SHAPE, Case, Tensors, allocate
from benchmarks.timing import cpu_time, gpu_time

FAMILIES = [module.name for module in iter_modules(families.__path__)]
PAST_CACHE = 256 * 2**20  # bytes to rotate over
MOST_SETS = 64  # which leaves the smallest problems in the cache, as they would be in a model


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


def our_calls(case: Case, plan: qp.Plan) -> tuple[list[Callable[[], None]], list[Tensors]]:
    """Calls on enough sets of operands to outgrow the cache, the first of them checked; and their inputs."""
    sets = [case.inputs(plan) for _ in range(min(max(2, PAST_CACHE // plan.cost.bytes_moved), MOST_SETS))]
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=plan.device)
    written = {name: operand for name, operand in plan.operands.items() if operand.role == "output"}
    outputs = [{name: allocate(operand, plan.device) for name, operand in written.items()} for _ in sets]
    calls = [partial(plan.run, case.args(**i, **o), workspace=workspace) for i, o in zip(sets, outputs, strict=True)]
    calls[0]()
    for name, expected in case.formula(**sets[0]).items():
        if not case.agrees(outputs[0][name], expected):
            raise AssertionError(f"{case.name}: {name} is wrong")
    return calls, sets


def measure(device: str, pattern: str, *, compile_: bool) -> Iterator[dict[str, Any]]:
    clock = cpu_time if device == "cpu" else gpu_time
    if compile_:
        _compile_ahead(device, pattern)
    copy = copy_time(device)
    for family, case in cases(device, pattern):
        if device == "cpu":  # whose memory is shared with whatever else runs, so the copy's speed drifts
            copy = copy_time(device)
        plan = qp.select(case.desc, device=device)
        calls, sets = our_calls(case, plan)
        row = {"family": family, "name": case.name, "variant": plan.sku.variant, "time": clock(calls), "copy": copy}
        peers = {"eager": case.formula, **case.peers} if case.eager else {**case.peers}
        if compile_ and case.compiled:
            peers["compile"] = _compiled(case)
        times = {name: clock([partial(peer, **inputs) for inputs in sets]) for name, peer in peers.items()}
        yield row | {
            "bytes": plan.cost.bytes_moved,
            "peers": times,
            "target": case.target,
            "margins": case.peer_margins,
        }


def _compiled(case: Case) -> Callable[..., Tensors]:
    torch.compiler.reset()
    # Block sizes are tuned afresh, since the workers that compiled ahead were sharing the GPU.
    return torch.compile(case.formula, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def _compile_ahead(device: str, pattern: str) -> None:
    """Fill torch.compile's cache from several processes, since compiling takes far longer than timing."""
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 2))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        list(pool.map(partial(_compile_one, device, pattern), range(len(cases(device, pattern)))))


def _compile_one(device: str, pattern: str, index: int) -> None:
    _, case = cases(device, pattern)[index]
    plan = qp.select(case.desc, device=device)
    if case.compiled:
        _compiled(case)(**case.inputs(plan))
    torch.cuda.empty_cache()
