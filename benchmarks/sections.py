"""The benchmark's sections, measured in a process of their own.

A fault on a GPU spoils the whole process. So when a section fails, a new process takes up the rest.
"""

import gc
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pkgutil import iter_modules
from typing import Any

from benchmarks import families, precompile
from benchmarks.rows import Options

Run = dict[str, Any]

_ON_A_GPU = [f"gemm-{part}" for part in ("bf16", "f16", "shapes", "formats", "f32", "backward", "peers")]

# The module of each has `measure(section, options)`, which yields rows, and may have `rehearsals(section, options)`.
SECTIONS = {
    "host": "host",
    **dict.fromkeys([*_ON_A_GPU, "gemm-cpu", "gemm-cpu-formats"], "gemm.sections"),
    "gemm-select": "gemm.selection",
    "gemm-block": "gemm.block",
    "gemm-mixture": "gemm.mixture",
    "gemm-scaled": "gemm.scaled",
    "gemm-experts": "gemm.experts",
    "model": "model",
    "vllm": "serving.section",
    "checkpoints": "checkpoints",
    "calibrate": "calibration",
    **dict.fromkeys(["encode", "encode-error"], "encoding.sections"),
    "encode-files": "encoding.files",
    **{module.name: "throughput" for module in iter_modules(families.__path__)},
}


def on(device: str) -> list[str]:
    if device == "cpu":
        others = *_ON_A_GPU, "gemm-block", "gemm-mixture", "gemm-scaled", "gemm-experts"
        return [name for name in SECTIONS if name not in (*others, "model", "vllm", "checkpoints", "calibrate")]
    return [name for name in SECTIONS if not name.startswith(("gemm-cpu", "encode-"))]


def measure(names: list[str], options: Options) -> Iterator[Run]:
    """The run so far, each time that it has grown."""
    run: Run = {"date": str(date.today()), "cases": options.cases, "sections": {}}
    context = get_context("spawn")
    while left := [name for name in names if name not in run["sections"]]:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(left, options, sender))
        process.start()
        sender.close()
        with suppress(EOFError):
            while True:
                _record(run, *receiver.recv())
                if not receiver.poll():
                    yield run
        process.join()
        for name in [name for name in left if name in run["sections"]][-1:] or left:
            section = run["sections"].setdefault(name, {"rows": []})
            if "seconds" not in section:
                section.setdefault("failure", f"its process ended with status {process.exitcode}")
        yield run


def _record(run: Run, name: str | None, news: dict[str, Any]) -> None:
    """A section has `seconds` once it is complete."""
    if name is None:
        run |= news
        return
    section = run["sections"].setdefault(name, {"rows": []})
    section |= news | {"rows": section["rows"] + news.get("rows", [])}


def _serve(names: list[str], options: Options, sender: Connection) -> None:
    sender.send((None, _machine(options.device)))
    modules = {name: import_module(f"benchmarks.{SECTIONS[name]}") for name in names}
    if options.device != "cpu":
        start = time.perf_counter()
        precompile.in_parallel(
            one.rehearsals(name, options) for name, one in modules.items() if hasattr(one, "rehearsals")
        )
        print(f"compiling: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    for name, module in modules.items():
        start = time.perf_counter()
        sender.send((name, {}))
        try:
            for row in module.measure(name, options):
                sender.send((name, {"rows": [row]}))
        except Exception as error:
            traceback.print_exc()
            sender.send((name, {"failure": f"{type(error).__name__}: {error}"[:300]}))
            return
        _free_memory(options.device)
        sender.send((name, {"seconds": time.perf_counter() - start}))
        print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)


def _free_memory(device: str) -> None:
    """The next section may start processes that need the GPU's memory."""
    import torch

    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()


def _machine(device: str) -> dict[str, str]:
    import torch
    from llvmlite.binding import get_host_cpu_name

    from benchmarks.timing import card

    count = len(os.sched_getaffinity(0))
    cores = f"{count} {get_host_cpu_name()} core{'s' * (count > 1)}"
    hardware = cores if device == "cpu" else f"{torch.cuda.get_device_name()} with {cores}"
    return {"card": re.sub(r"\W+", "-", card(device).lower()), "machine": f"{hardware}, torch {torch.__version__}"}
