"""Starting processes that have vLLM. It is either importable, or where `make test` puts it."""

import os
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]  # vLLM imports this module for `platform`, so it imports nothing of ours
PACKAGES = Path(sys.prefix, "vllm")
HAS_VLLM = bool(find_spec("vllm")) or PACKAGES.is_dir()
_SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def platform():
    return "tests.vllm.cpu_platform.TorchOnlyPlatform"


def environment(folder, device):
    """Our entry points come from `pyproject.toml`, so that the checkout need not be installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    settings = {**_SETTINGS, "VLLM_CACHE_ROOT": str(folder / "cache")}
    if device == "cpu":
        groups["vllm.platform_plugins"] = {"torch_only": f"{__name__}:platform"}
        settings["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        settings["VLLM_MLA_DISABLE"] = "1"  # its kernels for latent attention take only a real model's head size
        settings |= {"CUDA_VISIBLE_DEVICES": "", "QUANTPLAN_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
    (metadata := folder / "site" / "quantplan-0.dist-info").mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Name: quantplan\nVersion: 0\n")
    lines = (f"[{group}]\n{name} = {value}\n" for group, points in groups.items() for name, value in points.items())
    (metadata / "entry_points.txt").write_text("".join(lines))
    paths = metadata.parent, ROOT, ROOT / "kernels", os.environ.get("PYTHONPATH"), not find_spec("vllm") and PACKAGES
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def start(folder, device, names, **settings):
    """Start a worker on some cases. It writes a file for each into `folder`, beside its log."""
    command = [sys.executable, "-m", "tests.vllm.worker", device, folder, *names]
    variables = environment(folder, device) | settings
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, env=variables, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
