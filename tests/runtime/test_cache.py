"""The disk cache, seen from fresh processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantplan.runtime import cache
from tests.support.harness import python

SCRIPT = """
import sys, numpy as np, quantplan as qp
from tests.support.harness import run
desc = qp.QuantizeDescriptor(kind="per_tensor", element="f16", shape=(int(sys.argv[2]),))
assert (run(desc, sys.argv[1], input=np.full(desc.shape, 3, np.float16), scale=0.5)["output"] == 6).all()
print("compiled" if "numba" in sys.modules else "loaded", end="")
"""


def start(folder, device="cpu", size=40, **env):
    return python(SCRIPT, device, str(size), env=os.environ | {"QUANTPLAN_CACHE_DIR": str(folder)} | env)


def test_a_second_process_loads_without_numba_even_for_a_new_shape(device, tmp_path):
    assert [start(tmp_path, device), start(tmp_path, device, size=999)] == ["compiled", "loaded"]


def test_concurrent_writers_leave_one_sound_entry(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert "compiled" in list(pool.map(start, [tmp_path / "new"] * 3))
    assert len(list((tmp_path / "new").iterdir())) == 1
    assert start(tmp_path / "new") == "loaded"


def test_another_cpu_has_its_own_entry_and_needs_no_f16c(tmp_path):
    if os.uname().machine != "x86_64":
        pytest.skip("names an x86 CPU")
    assert [start(tmp_path), start(tmp_path, NUMBA_CPU_NAME="x86-64-v2")] == ["compiled", "compiled"]


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Whether asking for an entry needs a compile."""
    monkeypatch.setenv("QUANTPLAN_CACHE_DIR", str(tmp_path))

    def ask(key="key", tools=("numpy",)):
        calls = []
        assert cache.binary(key, tools, lambda: calls.append(key) or key.encode() * 20) == key.encode() * 20
        return bool(calls)

    return ask


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"?" + b[41:]])
def test_a_damaged_entry_is_compiled_again_and_mended(compiles, tmp_path, damage):
    assert compiles()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_unwritable_folder_costs_a_compile(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUANTPLAN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [compiles(), compiles()] == [True, True]


def test_the_key_holds_the_tools_and_the_sources(compiles, monkeypatch, tmp_path):
    assert [compiles(), compiles(), compiles("other"), compiles(tools=("numba",))] == [True, False, True, True]
    monkeypatch.setattr(cache, "sources_digest", cache.sources_digest.__wrapped__)
    monkeypatch.setattr(cache.quantplan_kernels, "__file__", str(tmp_path / "kernels" / "__init__.py"))
    source = tmp_path / "kernels" / "deep" / "formula.py"
    source.parent.mkdir(parents=True)
    for text in ("a = 1", "a = 2"):
        source.write_text(text)
        assert [compiles(), compiles()] == [True, False]


def test_a_setting_that_changes_numbas_code_has_entries_of_its_own(compiles, monkeypatch):
    assert compiles()
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert not compiles()
    monkeypatch.setenv("NUMBA_OPT", "0")
    assert compiles()
