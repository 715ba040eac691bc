"""Run compute-sanitizer's memcheck and racecheck over every schedule of this machine's GPU: `python -m tools.sanitize`.

The sample has each schedule with each of its jobs and each value of its options, on the catalogue's problems. They
run aligned and misaligned, each operand in an allocation of its own, and are held to the reference. racecheck is
spared the variant `cublas`, as it makes some of cuBLAS's own kernels fault.
"""

import argparse
import pickle
import subprocess
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory

import quantplan as qp
from quantplan.core.catalogue import Entry, entries
from quantplan.interop.devices import open_device
from quantplan.runtime.launch import launches_in
from quantplan.verification.findings import examine
from quantplan_kernels.schedules.cuda.gemm.configs import SPAN_SUM_TOKENS

TOOLS = "racecheck", "memcheck"
AT_ONCE = 4  # more sanitizers starve each other
FIRST_PORT, PORTS = 50000, 200  # each sanitizer listens on a range of its own
_SIZES = "format", "shared_limit", "threads", "registers", "block_m", "block_n"  # options that change no path


def traits(plan: qp.Plan) -> Iterator[Hashable]:
    routed, family = getattr(plan.descriptor, "experts", None) is not None, type(plan).__name__
    yield family, plan.sku.variant, routed
    for recipe in (launch.recipe for launch in launches_in(plan._program.launches)):
        options = dict(recipe.job_options)
        yield recipe.schedule, recipe.job, options.get("manner"), "gemm" in recipe.job or options.get("format")
        yield recipe.schedule, *(bool(options.get(name)) for name in ("gate", "quantized")), options.get("routing")
        yield recipe.schedule, routed, dict(recipe.schedule_options).get("block_m") == SPAN_SUM_TOKENS
        yield from ((recipe.schedule, routed, *one) for one in recipe.schedule_options if one[0] not in _SIZES)


def unfitness(plan: qp.Plan) -> float:
    """A tiny problem reaches few paths, and racecheck takes long over a large one."""
    return abs(log(plan.cost.operations / 2**22 or 2**-30))


def sample(architecture: str) -> list[Entry]:
    every = entries(architecture, element="bf16") + entries(architecture, element="f32", category="gemm")
    every += entries(architecture, "gptq", "f32")
    plans = [entry.plan(architecture) for entry in every]
    seen, chosen = set[Hashable](), []
    for entry, plan in sorted(zip(every, plans, strict=True), key=lambda pair: unfitness(pair[1])):
        if new := set(traits(plan)) - seen:
            seen |= new
            chosen.append(entry)
    return chosen


def run_shard(file: Path) -> bool:
    kept = True
    for entry in pickle.loads(file.read_bytes()):
        finding = examine(entry, "cuda")
        kept &= finding.share <= 1
        print("ok" if finding.share <= 1 else "BREACH", entry.sku.id, flush=True)
    return kept


def sanitize(chosen: list[Entry], shards: int) -> bool:
    def one(number: int, tool: str, shard: int) -> bool:
        own = [one for one in chosen[shard::shards] if (tool, one.sku.variant) != ("racecheck", "cublas")]
        (file := Path(folder, str(number))).write_bytes(pickle.dumps(own))
        options = f"--tool {tool} --port {FIRST_PORT + PORTS * number} --kernel-name kns=quantplan --error-exitcode 1"
        command = ["compute-sanitizer", *options.split(), sys.executable, "-m", "tools.sanitize", "--shard", file]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(f"{tool}, shard {shard + 1} of {shards}\n{done.stdout}", flush=True)
        return not done.returncode

    with TemporaryDirectory() as folder, ThreadPoolExecutor(AT_ONCE) as pool:
        runs = [pool.submit(one, number, *run) for number, run in enumerate(product(TOOLS, range(shards)))]
    return all(run.result() for run in runs)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", type=Path, help=argparse.SUPPRESS)
    if file := parser.parse_args().shard:
        return run_shard(file)
    return sanitize(sample(f"sm_{open_device('cuda:0').sm}"), AT_ONCE)


if __name__ == "__main__":
    sys.exit(not main())
