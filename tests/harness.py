"""Run a plan on either back end from NumPy inputs, with sentinels around what it writes."""

import itertools
import random
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import quantplan as qp
from quantplan.elements import TRAITS
from quantplan.reference import evaluate
from quantplan.runtime import driver

ROOT = Path(__file__).parent.parent
FLOATS = ["f16", "bf16", "f32", "f64"]
SENTINEL, MARGIN = 0xA5, 64


def _has_gpu():
    try:
        driver.api()
    except qp.UnsupportedError:
        return False
    return True


HAS_GPU = _has_gpu()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def dtype_of(element):
    return TRAITS[qp.ElementKind(element)].dtype


def args_for(desc, **operands):
    return getattr(qp, type(desc).__name__.replace("Descriptor", "Args"))(**operands)


@contextmanager
def copy_on(device, content):
    """Yields the address of a copy of some bytes, and brings them back up to date on the way out."""
    if device == "cpu":
        yield content.ctypes.data
        return
    with driver.on_gpu(0):
        address = driver.call("cuMemAlloc", max(content.size, 1))  # no larger, so that compute-sanitizer sees overruns
        try:
            driver.call("cuMemcpyHtoD", address, content.ctypes.data, content.size)
            yield int(address)
            driver.call("cuMemcpyDtoH", content.ctypes.data, address, content.size)
        finally:
            driver.call("cuMemFree", address)


def run(desc, device, preference=None, offsets=None, **inputs):
    """A plan's outputs by name. `offsets` moves operands that many elements off their alignment."""
    plan = qp.select(desc, preference, device=device)
    arguments, outputs = dict(inputs), {}
    with ExitStack() as stack:

        def place(name, shape, element, values=None):
            dtype = dtype_of(element)
            size, margin = int(np.prod(shape)) * dtype.itemsize, MARGIN if values is None else 0
            start = margin + (offsets or {}).get(name, 0) * dtype.itemsize
            content = np.full(start + size + margin, SENTINEL, np.uint8)
            body = content[start : start + size].view(dtype).reshape(shape)
            if values is None:
                outputs[name] = body, content[:start], content[start + size :]
            else:
                assert values.dtype == dtype
                body[...] = values
            return qp.TensorRef(
                stack.enter_context(copy_on(device, content)) + start, size, shape, None, element, device
            )

        for name, operand in plan.operands.items():
            if operand.role == "output":
                arguments[name] = place(name, operand.shape, operand.element)
            elif isinstance(inputs.get(name), np.ndarray):
                arguments[name] = place(name, inputs[name].shape, operand.element, inputs[name])
        workspace = place("workspace", (plan.workspace_size,), "u8") if plan.workspace_size else None
        plan.run(args_for(desc, **arguments), workspace=workspace)
    for name, (_, before, after) in outputs.items():
        assert (before == SENTINEL).all(), f"a write before {name}"
        assert (after == SENTINEL).all(), f"a write after {name}"
    return {name: body for name, (body, _, _) in outputs.items() if name != "workspace"}


def assert_same_bits(actual, expected, label=""):
    """Any NaN equals any NaN, and the zeros differ."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    unsigned = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (
        f"{label}: {wrong.sum()} of {wrong.size} differ, from {np.argwhere(wrong)[:3].tolist()}: "
        f"got {actual[wrong][:5]}, expected {expected[wrong][:5]}"
    )


def assert_follows_reference(desc, device, preference=None, offsets=None, **inputs):
    actual, expected = run(desc, device, preference, offsets, **inputs), evaluate(desc, **inputs)
    assert actual.keys() == expected.keys()
    for name in sorted(expected, reverse=True):
        assert_same_bits(actual[name], expected[name], f"{name} of {desc!r} with {preference}, {offsets}")


def variants(desc, device):
    """A preference for each candidate that can serve `desc`."""
    lines = qp.select(desc, device=device).explain().splitlines()[1:]
    return [qp.PlanPreference(variant=line.split()[0]) for line in lines if ": chosen" in line or "would serve" in line]


def pairwise(**factors):
    """A few combinations, in which any two values of different factors meet."""
    rng = random.Random(0)

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    every = [dict(zip(factors, values, strict=True)) for values in itertools.product(*factors.values())]
    rng.shuffle(every)
    covers = [pairs(case) for case in every]
    missing, chosen = set().union(*covers), []
    while missing:
        best = max(range(len(every)), key=lambda i: len(covers[i] & missing))
        missing -= covers[best]
        chosen.append(pytest.param(every[best], id="-".join(map(str, every[best].values()))))
    return chosen


def python(script, *arguments, env=None):
    """What a script prints in a fresh interpreter."""
    command = [sys.executable, *([script] if isinstance(script, Path) else ["-c", script]), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout
