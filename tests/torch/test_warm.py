"""After `warm`, no token count compiles or loads anything."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import quantplan as qp
import quantplan.torch as qt
from quantplan.core import plan, selection
from quantplan.runtime import processes
from quantplan.torch.nn import warming
from tests.support.harness import python

SCRIPT = """
import sys, torch, quantplan.torch as qt
from quantplan.runtime import cache

device = sys.argv[1]
dtype = torch.bfloat16 if device == "cuda" else torch.float32
model = torch.nn.Sequential(qt.Nf4Linear(256, 512), torch.nn.Sequential(qt.Nf4Linear(512, 256, False)))
qt.warm(model.to(device, dtype), 300)
loaded = set(cache._loaded)
for tokens in range(301) if device == "cuda" else [*range(36), 129, 300]:
    model(torch.ones(1, tokens, 256, dtype=dtype, device=device, requires_grad=True)).sum().backward()
print(len(loaded) > 1, set(cache._loaded) == loaded, "numba" in sys.modules)
"""


def test_other_processes_compile_all_that_a_step_can_need(device, tmp_path):
    """The script has no guard against being run again, and never imports the compiler."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"QUANTPLAN_CACHE_DIR": str(tmp_path / "cache"), "QUANTPLAN_NUM_THREADS": "4"}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # idle ones spin, and starve other tests
    assert python(script, device, env=environment).split() == ["True", "True", "False"]


def test_the_types_are_the_layers_the_models_and_autocasts(monkeypatch):
    def elements(model):
        monkeypatch.setattr(warming, "load_kernels", lambda problems, preference: found.extend(problems))
        found = []
        qt.warm(model, 8)
        return {desc.element for desc, _ in found}

    layer = qt.GgufLinear(64, 8, False, format="Q8_0")
    assert elements(nn.Sequential(layer, nn.Linear(8, 8, dtype=torch.float16))) == {"f32", "f16"}
    with torch.autocast("cpu", torch.bfloat16):
        assert elements(layer) == {"f32", "bf16"}
    assert elements(layer.half()) == {"f16"}


def test_the_bar_counts_kernels_and_nonsense_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("QUANTPLAN_NUM_THREADS", "1")
    qt.warm(qt.Nf4Linear(64, 8), 4)
    assert "Compiling: 100%" in capsys.readouterr().err
    for tokens in (0, 2.5, True):
        with pytest.raises(qp.InvalidProblemError, match="max_tokens: expected a positive integer"):
            qt.warm(nn.Identity(), tokens)
    with pytest.raises(qp.InvalidProblemError, match=r"0: device: .* got 'meta'"):
        qt.warm(nn.Sequential(qt.Nf4Linear(64, 8, device="meta")), 4)


def test_a_job_that_fails_or_ends_its_process_stops_no_other(monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTPLAN_NUM_THREADS", "2")
    done = []
    jobs = [partial(int, "no number"), partial(Path.touch, tmp_path / "made"), *[sys.exit] * 4]
    processes.compile_all(jobs, lambda: done.append(None))
    assert (len(done), (tmp_path / "made").exists()) == (6, True)


def test_a_compiled_model_selects_no_plan_whatever_its_token_counts(device, monkeypatch):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    embedding = qt.PackedEmbedding(qt.GgufLinear(64, 10, False, format="Q8_0"))
    requantized = qt.quantize_activations(qt.Nf4Linear(64, 64), min_tokens=3)
    model = nn.Sequential(embedding, requantized, qt.ScaledLinear(64, 64), qt.Nf4Linear(64, 8)).to(device, dtype)
    qt.warm(model, 45, backward=False)
    compiled, selected = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True), []
    monkeypatch.setattr(plan, "choose", lambda *given: selected.append(given) or selection.choose(*given))
    with torch.no_grad():
        for tokens in range(2, 46):
            compiled(torch.zeros(1, tokens, dtype=torch.int64, device=device))
        assert not selected
        compiled(torch.zeros(1, 47, dtype=torch.int64, device=device))
    assert selected
