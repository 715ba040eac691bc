"""What the tests share: running a plan, comparing bits, and covering combinations."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantplan as qp
from quantplan.core.plan import skus_for
from quantplan.interop.devices import device_name, open_device
from quantplan.reference import evaluate
from quantplan.runtime import driver
from quantplan.verification.findings import differences
from quantplan.verification.running import outputs_of

ROOT = Path(__file__).parents[2]
FLOATS = ["f16", "bf16", "f32", "f64"]


def _has_gpu():
    try:
        driver.api()
    except qp.UnsupportedError:
        return False
    return True


HAS_GPU = _has_gpu()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def args_for(desc, **operands):
    return getattr(qp, type(desc).__name__.replace("Descriptor", "Args"))(**operands)


def run(desc, device, preference=None, offsets=None, **inputs):
    """A plan's outputs by name. `offsets` moves operands that many elements off their alignment."""
    return outputs_of(qp.select(desc, preference, device=device), inputs, offsets or {})


def assert_same_bits(actual, expected, label=""):
    """Any NaN equals any NaN, and the zeros differ."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    wrong = differences(actual, expected)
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
    skus = skus_for(desc, qp.PlanPreference(), open_device(device_name(device)))
    assert skus, f"no candidate serves {desc!r} on {device}"
    return [qp.PlanPreference(variant=sku.variant) for sku in skus]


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
