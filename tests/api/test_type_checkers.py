"""The docs' code as mypy and pyright see it in a user's project, and mistakes that both must catch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT
from tests.test_examples import PAGES

SOURCES = [str(ROOT), str(ROOT / "kernels")]
PRELUDE = """\
from typing import assert_type
import numpy as np
import torch
import quantplan as qp
import quantplan.torch as qt
x, t = np.ones((2, 64), np.float32), torch.ones(2, 64)
desc = qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=[2, 64])
plan = qp.select(desc, device="cpu")
"""
RIGHT = """\
assert_type(plan, qp.QuantizePlan)
assert_type(plan.descriptor, qp.QuantizeDescriptor)
assert_type(desc.kind, qp.QuantizeKind)
assert_type(desc.element, qp.ElementKind)
assert_type(desc.shape, tuple[int, ...])
assert_type(qp.GgufBlockFormat.Q4_K.block_size, int)
assert_type(qp.functional.dynamic_quantize(x, group_size=32), qp.functional.Quantized)
qp.UnaryDescriptor(kind=qp.UnaryKind.ELU, element=t.dtype, shape=t.shape, params=[0.5])
qp.GgufGemmDescriptor(element=np.float16, m=1, n=8, k=256, format="Q4_K")
qp.PlanPreference(prefer_backend="cublas")
qp.ElementKind(torch.float16)
qp.list_skus(element="bf16", category="gemm")
qt.GgufLinear(64, 8, format="Q8_0")
"""
WRONG = """\
qp.QuantiseDescriptor
qp.QuantizeDescriptor(kind="per_group", element="f32", shape=(2, 64), groupsize=32)
qp.QuantizeDescriptor(kind="per_row", element="f32", shape=(2, 64))
qp.QuantizeDescriptor(kind="per_tensor", element="s8", shape=(2, 64))
qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=64)
qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(2, 64), quantized="s7")
qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(2, 64), division="fast")
qp.QuantizeDescriptor(kind="per_tensor", element="f32")
qp.ComputeScaleDescriptor(kind="per_tensor", element="f32", shape=(2, 64), mode="affine")
qp.UnaryDescriptor(kind="gelo", element="f32", shape=(2, 64))
qp.GatedActivationDescriptor(kind="silu", element="f32", shape=(2, 64))
qp.MxQuantizeDescriptor(format="mxfp6", element="f32", shape=(2, 64))
qp.GgufDequantizeDescriptor(format="Q4_K_M", element="f32", shape=(256,))
qp.Nf4GemmDescriptor(element="f32", m="1", n=8, k=64)
qp.PlanPreference(prefer_backend="triton")
qp.QuantizeArgs(input=x, scales=x, output=x)
qp.QuantizeArgs(input=x, scale=x)
qp.list_skus(category="conv")
desc.group
plan.run(qp.UnaryArgs(x=x, y=x))
qp.functional.dynamic_quantize(x, groupsize=32)
qp.functional.unary(x, kind="gelo")
qp.functional.mx_quantize(x)
qt.fake_quantize(t, 0.5, quantized="s7")
qt.FakeQuantize(kind="per_row")
qt.GgufLinear(64, 8, format="Q4_K_M")
"""


def check(folder, *command, **env):
    result = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return result.stdout


def mypy(folder):
    options = "--config-file=", "--check-untyped-defs", "--follow-imports=silent", "--output=json"
    printed = check(folder, "mypy", *options, ".", MYPYPATH=os.pathsep.join(SOURCES), PYTHONPATH="")
    return [(one["file"], one["line"], one["message"]) for one in map(json.loads, printed.splitlines())]


def pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": SOURCES, "reportUnusedExpression": False}))
    found = json.loads(check(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))["generalDiagnostics"]
    return [(Path(one["file"]).name, one["range"]["start"]["line"] + 1, one["message"]) for one in found]


@pytest.mark.parametrize("complaints", [mypy, pyright])
def test_sound_code_passes_and_each_mistake_fails(complaints, tmp_path):
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("\n".join(blocks))
    (tmp_path / "right.py").write_text(PRELUDE + RIGHT)
    (tmp_path / "wrong.py").write_text(PRELUDE + WRONG)

    found = complaints(tmp_path)
    assert [one for one in found if one[0] != "wrong.py"] == []
    lines = (PRELUDE + WRONG).splitlines()
    assert {lines[line - 1] for _, line, _ in found} == set(WRONG.splitlines())
