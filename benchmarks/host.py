"""The host's time at each tier that users call, and in `select`."""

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
from torch import nn

import quantplan as qp
import quantplan.torch as qt
from benchmarks.rows import Options, Row, Target, at_least, verdict
from benchmarks.timing import card, host_times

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


def measure(section: str, options: Options) -> Iterator[Row]:
    if options.device != "cpu":
        yield from _quantizing(options.device)
        yield from _multiplying(options.device)
    yield from _selecting(options.device)


def _row(name: str, time: float, most: float | None) -> Row:
    return {"case": name, "µs": time} | verdict([Target(f"{most:,.1f} µs", time <= most)] if most else [])


def _quantizing(device: str) -> Iterator[Row]:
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
        yield _row(name, taken, limits.get(re.split(r"\W", name)[0]))


def _multiplying(device: str, width: int = 1024) -> Iterator[Row]:
    """One token through a layer so small that the GPU keeps up with the host, as in `generate`."""
    linear = nn.Linear(width, width, bias=False, dtype=torch.bfloat16, device=device).requires_grad_(False)
    nf4, gguf = qt.Nf4Linear.from_linear(linear), qt.GgufLinear.from_linear(linear, format="Q4_0")
    x = torch.randn(1, 1, width, dtype=torch.bfloat16, device=device)
    plan = qp.select(qp.Nf4GemmDescriptor(element="bf16", m=1, n=width, k=width), device=device)
    args = qp.Nf4GemmArgs(
        activation=x, weight=nf4.packed.planes["weight"], absmax=nf4.absmax, output=torch.empty_like(x)
    )
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    calls = {
        "nn.Linear": partial(linear, x),
        "GEMM: plan.run": partial(plan.run, args, workspace=workspace),
        "GEMM: functional.nf4_gemm": partial(qp.functional.nf4_gemm, x, nf4.packed.planes["weight"], nf4.absmax),
        "GEMM: quantplan.torch.nf4_gemm": partial(qt.nf4_gemm, x, nf4.packed.planes["weight"], nf4.absmax),
        "Nf4Linear": partial(nf4, x),
        "GgufLinear": partial(gguf, x),
    }
    with torch.no_grad():
        times = host_times(calls, device)
    tracked = x.clone().requires_grad_()
    layers = {"nn.Linear": linear, "Nf4Linear": nf4}
    training = host_times({name: partial(layer, tracked) for name, layer in layers.items()}, device)
    for mode, taken in (("", times), (", recording a gradient", training)):
        for name, time_ in taken.items():
            speed = taken["nn.Linear"] / time_
            has_target = name in ("Nf4Linear", "GgufLinear") and not mode and card(device) == "H100"
            wanted = [at_least(speed, 0.95, "nn.Linear")] if has_target else []
            yield {"case": name + mode, "µs": time_, "speed over nn.Linear": speed} | verdict(wanted)


def _selecting(device: str) -> Iterator[Row]:
    descs = [qp.QuantizeDescriptor(kind="per_token", element="bf16", shape=(rows, 4096)) for rows in range(2, 502)]
    for name in ("select, a new shape", "select, a shape seen before"):
        times = []
        for desc in descs:
            start = time.perf_counter()
            qp.select(desc, device=device)
            times.append(time.perf_counter() - start)
        yield _row(name, median(times) * 1e6, 50)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"QUANTPLAN_CACHE_DIR": folder}
        for name, mode, limit in (
            ("select, first compile", "compile", 2e6),
            ("select, from the disk cache", "load", 5e4),
        ):
            seconds = subprocess.check_output([sys.executable, "-c", FIRST_SELECT, device, mode], env=env)
            yield _row(name, float(seconds) * 1e6, limit)
