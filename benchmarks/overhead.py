"""The host's time in `plan.run`, in one-call functions and in `select`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

import quantplan as qp
import quantplan.torch as qt
from benchmarks.timing import host_times

FIRST_SELECT = """
import sys, time, quantplan as qp
device = sys.argv[1]
if device == "cuda":
    qp.runtime.driver.gpu(0)
if sys.argv[2] == "compile":
    __import__(f"quantplan_kernels.compile.{device}")
desc = qp.QuantizeDescriptor(kind="per_token", element="bf16", shape=(64, 4096))
start = time.perf_counter()
qp.select(desc, device=device)
print(time.perf_counter() - start)
"""


def measure(device: str) -> Iterator[dict[str, Any]]:
    if device != "cpu":
        yield from _run_times(device)
    yield from _select_times(device)


def _run_times(device: str) -> Iterator[dict[str, Any]]:
    x = torch.randn(8, 4096, dtype=torch.bfloat16, device=device)
    y, codes = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
    scale, zero_point = torch.ones(8, device=device), torch.zeros(8, dtype=torch.int32, device=device)

    def run(op: str, kind: str, **operands: Any) -> Any:
        desc = getattr(qp, f"{op}Descriptor")(kind=kind, element=x.dtype, shape=x.shape)
        return partial(qp.select(desc, device=device).run, getattr(qp, f"{op}Args")(input=x, **operands))

    scales = {"scale": scale, "zero_point": zero_point}
    calls = {
        "torch.neg(out=)": partial(torch.neg, x, out=y),
        "run, 2 tensors and a number": run("Quantize", "per_tensor", scale=0.5, output=codes),
        "run, 3 tensors": run("Quantize", "per_token", scale=scale, output=codes),
        "run, 4 tensors": run("Quantize", "per_token", **scales, output=codes),
        "run, 5 tensors": run("FakeQuantizeBackward", "per_token", **scales, d_output=y, d_input=y.clone()),
    }
    calls |= {
        "torch's fake quantize": partial(torch.fake_quantize_per_tensor_affine, x, 0.5, 1, -128, 127),
        "functional.fake_quantize": partial(qp.functional.fake_quantize, x, 0.5, 1),
        "functional.dynamic_quantize": partial(qp.functional.dynamic_quantize, x, kind="per_token"),
        "functional.nf4_gemm": partial(qp.functional.nf4_gemm, x, *qp.functional.nf4_quantize(x)),
        "quantplan.torch.fake_quantize": partial(qt.fake_quantize, x, 0.5, 1),
    }
    times = host_times(calls, device)
    limits = {"run": 1.25 * times["torch.neg(out=)"], "functional": times["torch's fake quantize"]}
    for name, taken in times.items():
        yield {"name": name, "time": taken, "limit": limits.get(re.split(r"\W", name)[0])}


def _select_times(device: str) -> Iterator[dict[str, Any]]:
    descs = [qp.QuantizeDescriptor(kind="per_token", element="bf16", shape=(rows, 4096)) for rows in range(2, 502)]
    for name in ("select, a new shape", "select, a shape seen before"):
        times = []
        for desc in descs:
            start = time.perf_counter()
            qp.select(desc, device=device)
            times.append(time.perf_counter() - start)
        yield {"name": name, "time": median(times) * 1e6, "limit": 50}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"QUANTPLAN_CACHE_DIR": folder}
        for name, mode, limit in (
            ("select, first compile", "compile", 2e6),
            ("select, from the disk cache", "load", 5e4),
        ):
            seconds = subprocess.check_output([sys.executable, "-c", FIRST_SELECT, device, mode], env=env)
            yield {"name": name, "time": float(seconds) * 1e6, "limit": limit}
