"""The `quantplan` command."""

import errno
import json
import os
import re
from collections import Counter

import numpy as np
import pytest

import quantplan as qp
from quantplan.cli import commands, main
from quantplan.core.catalogue import entries
from quantplan.reference import evaluate
from quantplan.runtime import cache, cuda
from quantplan.verification import findings
from tests.support.harness import DEVICES, HAS_GPU, python

DESC = qp.DynamicQuantizeDescriptor(kind="per_tensor", element="bf16", shape=(4096, 4096), quantized="fp8e4m3")


@pytest.fixture
def saved(tmp_path):
    (file := tmp_path / "desc.json").write_text(DESC.model_dump_json())
    return file


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in arguments else printed.out

    return run


def test_info(command):
    assert qp.__version__ in python("import runpy; runpy.run_module('quantplan', run_name='__main__')", "info")
    found = command("info", "--json")
    assert found["cache"]["directory"] == os.environ["QUANTPLAN_CACHE_DIR"]
    assert ("cuda:0" in found["devices"]) == HAS_GPU == (found["cuda"] == "usable")


def test_skus(command):
    filters = "--device", "sm_90", "--op", "dynamic_quantize", "--element", "BF16"
    listed = [qp.KernelSku(**one) for one in command("skus", *filters, "--json")]
    assert listed == qp.list_skus("sm_90", op="dynamic_quantize", element="bf16")
    sku = qp.select(DESC, device="sm_90").sku
    assert sku in listed
    assert command("skus", *filters, "--match", sku.id).splitlines()[2].split()[:4] == [sku.id, "cuda", "f32", "exact,"]


def test_explain(command, saved):
    plan, found = qp.select(DESC, device="sm_90"), command("explain", saved, "--device", "sm_90", "--json")
    assert (found["sku"]["id"], found["workspace_size"]) == (plan.sku.id, plan.workspace_size)
    assert found["operands"]["output"] == {
        "shape": [4096, 4096],
        "element": "fp8e4m3",
        "role": "output",
        "optional": False,
    }
    assert [one["variant"] for one in found["candidates"] if one["outcome"] == "chosen"] == ["two_pass"]
    text = command("explain", saved, "--device", "sm_90", "--max-workspace-bytes", 0)
    assert "it needs a workspace of" in text
    assert "Workspace  0 bytes" in text


def test_bad_input_gets_one_line(command, saved, tmp_path):
    assert "No such file" in command("explain", tmp_path / "none.json", status=2)
    assert "can only be inspected" in command("verify", "--device", "sm_90", status=2)
    assert "no SKU passes" in command("verify", "--op", "neg", "--element", "f16", "--match", "nothing", status=2)
    saved.write_text(saved.read_text().replace("per_tensor", "per_tenser"))
    assert command("warm", saved, status=2).startswith(f"quantplan: {saved}: kind: ")


@pytest.mark.parametrize("target", DEVICES)
def test_after_warm_a_server_compiles_nothing(saved, tmp_path, target):
    env = os.environ | {"QUANTPLAN_CACHE_DIR": str(tmp_path / "cache")}
    for_device = f"sm_{qp.runtime.driver.gpu(0).sm}" if target == "cuda" else target
    python("from quantplan.cli import main; raise SystemExit(main())", "warm", saved, "--device", for_device, env=env)
    script = "import sys, quantplan as qp; qp.select(qp.read_descriptor(sys.argv[1]), device=sys.argv[2])"
    assert "numba" not in python(f"{script}; print(*sys.modules)", saved.read_text(), target, env=env).split()


def test_warm_refuses_a_cache_that_it_cannot_write(command, saved, monkeypatch):
    monkeypatch.setenv("QUANTPLAN_CACHE_DIR", str(saved / "below a file"))
    assert "below a file" in command("warm", saved, status=2)


SORTS = ["dequantize", "compute_scale", "gated_quantize", "mx_quantize", "nf4_quantize", "gguf_dequantize"]
SORTS += ["relu", "gelu_backward", "swiglu", "nf4_gemm"]


@pytest.mark.parametrize("op", SORTS)
def test_verify_passes_a_sound_kernel_and_catches_a_planted_breach(command, monkeypatch, device, op):
    arguments = "verify", "--device", device, "--op", op, "--element", "f32", "--sample", 1, "--json"
    assert [row["kept"] for row in command(*arguments)] == [True]

    def one_element_out(*given, sound=findings.outputs_of):
        outputs = sound(*given)
        bits = (last := [*outputs.values()][-1].reshape(-1)).view(f"u{last.itemsize}")
        with np.errstate(all="ignore"):
            bits[np.nanargmin(np.abs(np.abs(last.astype(float)) - 3))] ^= 1 << 5 * last.itemsize
        return outputs

    monkeypatch.setattr(findings, "outputs_of", one_element_out)
    assert [row["kept"] for row in command(*arguments, status=1)] == [False]


def test_verify_has_no_product_that_underflows():
    """No kernel could keep its bound on one."""
    for format in qp.GgufBlockFormat:
        desc = qp.GgufGemmDescriptor(format=format, element="f16", m=200, n=64, k=256)
        plan, rng = qp.select(desc, qp.PlanPreference(variant="cublas"), device="sm_90"), np.random.default_rng(0)
        assert findings.trial(plan, rng, lambda inputs, desc=desc: evaluate(desc, **inputs)).share < 0.5


def test_verify_in_several_processes(command, device):
    text = command("verify", "--device", device, "--op", "tanh", "--match", "f16", "--jobs", 2)
    assert text.count("% of the bound") == 2
    assert "2 of 2 SKUs kept their guarantee" in text


def test_skus_with_no_filter_is_a_summary(command, monkeypatch):
    every = entries("cpu", element="f32")
    monkeypatch.setattr(commands, "entries", lambda *filters: every)
    lines = command("skus", "--device", "cpu").splitlines()
    assert len(lines) < 200
    counts = {row[0]: int(row[2].replace(",", "")) for row in map(str.split, lines[2:-2])}
    assert counts == Counter(entry.sku.op for entry in every)
    assert len(command("skus", "--device", "cpu", "--element", "f32").splitlines()) == len(every) + 2
    assert len(command("skus", "--device", "cpu", "--json")) == len(every)


def test_warm_refuses_a_disk_that_fills_up(command, tmp_path, monkeypatch):
    def no_room(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "neg.json").write_text('{"type": "unary", "kind": "neg", "element": "f32", "shape": [8]}')
    monkeypatch.setenv("QUANTPLAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_write_atomically", no_room)
    assert "cannot be written: [Errno 28] No space" in command("warm", file, "--device", "sm_80", status=2)


def test_info_finds_an_assembler_that_is_too_old_whatever_the_cache_holds(command, monkeypatch):
    assert command("info", "--json")["compilers"] == {"cpu": "usable", "cuda": "usable"}
    monkeypatch.setattr(cuda.compiler(), "compile_ptx", lambda *given, **more: ".version 99.0\n.target sm_80\n")
    found = command("info", "--json")
    assert re.search(r"(?s)^unusable: .*install quantplan again.*Unsupported .version 99.0", found["compilers"]["cuda"])
    assert found["cuda"].startswith("unusable")


def test_numba_with_its_compiler_off_gets_one_line(saved, tmp_path):
    env = os.environ | {"QUANTPLAN_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DISABLE_JIT": "1"}
    script = "import sys; from quantplan.cli import main; sys.stderr = sys.stdout; print(main())"
    printed = python(script, "warm", saved, "--device", "cpu", env=env)
    assert printed.endswith("quantplan: numba compiles no kernel while NUMBA_DISABLE_JIT is set: unset it\n2\n")
