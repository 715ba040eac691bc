"""The real vLLM against `load`. The cases run in a few processes, all at once, and each test reads one's result."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from tests.support.harness import ROOT, needs_gpu
from tests.vllm import cases
from tests.vllm.running import HAS_VLLM, environment, start

pytestmark = [
    pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM: `make test` installs it"),
    pytest.mark.xdist_group("vllm"),
]

ON_ONE_RANK = cases.SCHEMES | cases.VARIANTS | cases.REFUSALS
ON_A_GPU = cases.SCHEMES | cases.ON_ITS_OWN_KERNELS
PATIENCE = 900  # seconds


def finished(processes):
    """A rank whose peer has failed would wait for ever."""
    try:
        for process in processes:
            process.wait(PATIENCE)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    """The folders of the one rank, of the pipelines, which vLLM starts itself, and of each of two ranks."""
    alone, staged, *ranks = (tmp_path_factory.mktemp("vllm") for _ in range(4))
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    pair = [
        start(folder, "cpu", cases.ON_TWO_RANKS, **group, RANK=str(rank), LOCAL_RANK=str(rank))
        for rank, folder in enumerate(ranks)
    ]
    finished([start(alone, "cpu", ON_ONE_RANK | cases.DUMMIES), start(staged, "cpu", cases.IN_TWO_STAGES), *pair])
    return alone, staged, *ranks


@pytest.fixture(scope="module")
def on_a_gpu(request, tmp_path_factory):
    """For each case that was selected, its folder. Each takes long to compile, so each core has a process."""
    names = [one.callspec.params["name"] for one in request.session.items if "on_a_gpu" in one.fixturenames]
    cores = len(os.sched_getaffinity(0))
    count = min(len(names), cores)
    folders = [tmp_path_factory.mktemp("vllm") for _ in range(count)]
    threads = str(1 + 2 * cores // count)  # or else each would compile in a process for every core
    shares = (names[number::count] for number in range(count))
    finished([start(folder, "cuda", next(shares), QUANTPLAN_NUM_THREADS=threads) for folder in folders])
    return {name: folders[number % count] for number, name in enumerate(names)}


def result(folder, name):
    assert (folder / f"{name}.pt").exists(), (folder / "log").read_text()[-4000:]
    return torch.load(folder / f"{name}.pt")


def errors(seen):
    """For each position, the distance of vLLM's logits from those of `load`, relative to their size."""
    assert "error" not in seen, seen["traceback"]
    got, expected = torch.stack(seen["got"]), torch.stack(seen["expected"])
    assert got.shape == expected.shape
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


def check_in_f32(case, seen):
    if case.refusal:
        assert re.match(f"(InvalidProblem|Unsupported)Error: .*{case.refusal}", seen.get("error", "")), seen
        return
    assert errors(seen).max() < (1e-2 if case.rounds_inputs else 1e-4)
    assert (seen["packed"], seen["late_kernels"]) == (case.packed, 0)


@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_on_one_rank(name, on_the_cpu):
    check_in_f32(ON_ONE_RANK[name], result(on_the_cpu[0], name))


@pytest.mark.parametrize("name", cases.ON_TWO_RANKS)
def test_on_two_ranks(name, on_the_cpu):
    check_in_f32(cases.ON_TWO_RANKS[name], result(on_the_cpu[2], name))


@pytest.mark.parametrize("name", cases.IN_TWO_STAGES)
def test_in_two_stages(name, on_the_cpu):
    check_in_f32(cases.IN_TWO_STAGES[name], result(on_the_cpu[1], name))


def test_the_activation_joins_a_gemm_of_one_part_that_has_no_adapter(on_the_cpu):
    gates = {name: result(on_the_cpu[0], name)["gates"] for name in ("w4a16", "w4a8", "nvfp4", "adapter")}
    assert gates == {"w4a16": 2, "w4a8": 2, "nvfp4": 0, "adapter": 0}


def test_dummy_weights_have_the_format_of_the_config_or_the_options(on_the_cpu):
    for name, case in cases.DUMMIES.items():
        seen = result(on_the_cpu[0], name)
        assert seen.get("packed") == case.packed, seen
        assert torch.stack(seen["got"]).isfinite().all()


@needs_gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_under_graphs_in_bf16(name, on_a_gpu):
    """A rounding may send a token to another expert, so an MoE is allowed two such positions."""
    case, seen = ON_A_GPU[name], result(on_a_gpu[name], name)
    worst = errors(seen).sort().values[-3 if "experts" in name else -1]
    print(f"{name}: error {worst:.1e} in {seen['seconds']:.0f} s")
    assert worst < (0.1 if case.rounds_inputs else 0.03)
    assert (seen["packed"], seen["late_kernels"]) == (case.packed, 0)


def test_unasked_or_unsupported(tmp_path):
    model = cases.dense()(tmp_path)
    command = [sys.executable, "-m", "tests.vllm.unasked", model]
    done = subprocess.run(command, env=environment(tmp_path, "cpu"), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
