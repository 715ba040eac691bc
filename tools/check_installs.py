"""Install quantplan in fresh environments, as users do, and see that it works. Run it before a release.

    python tools/check_installs.py              every check: about 7 GB of disk at a time, and an hour or so
    python tools/check_installs.py wheel git    only the checks named

It takes no GPU. It uses pip, since what matters is how pip settles the NVIDIA wheels that both torch and we ask for.
The check `git` installs the last commit, and the others the working tree.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
TORCH_FOR = {"cu13": "torch==2.11.*", "cu12": "torch==2.6.*"}  # each pins NVIDIA wheels that are older than the latest
PINNED_BY_TORCH = "cuda-bindings", "cuda-toolkit", "nvidia-"

COMPILE = """
import torch
import quantplan as qp
from quantplan.runtime import cache
from quantplan_kernels.compile.toolchain import toolchain

qp.select(qp.Nf4GemmDescriptor(element="bf16", m=8, n=4096, k=4096), device="sm_90")._compile_for_the_cache()
entries = [entry.read_bytes() for entry in cache.directory().iterdir()]
assert entries and all(b"\\x7fELF" in entry for entry in entries)
assert qp.functional.quantize(torch.ones(2), 0.5).tolist() == [2, 2]
print("torch", torch.__version__, toolchain(), sep="\\n")
"""

LOAD = """
import sys, torch
from quantplan.transformers import load

assert load(sys.argv[1], device="cpu")(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
"""

PLUG_IN = """
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.plugins import load_general_plugins

assert "quantplan" not in QUANTIZATION_METHODS
load_general_plugins()
assert get_quantization_config("quantplan").__module__ == "quantplan.vllm.config"
import quantplan.vllm.experts, quantplan.vllm.linear, quantplan.vllm.loader  # which it imports only to serve
"""

INSTALLED_ALONE = """
import sys
from importlib.util import find_spec

assert all(find_spec(name).origin.startswith(sys.prefix) for name in ("quantplan", "quantplan_kernels"))
assert not find_spec("torch")
"""


class Environment:
    """A new virtual environment with an empty kernel cache."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, clear=True, with_pip=True, symlinks=True)
        self.folder = folder
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {
            "QUANTPLAN_CACHE_DIR": str(folder / "kernels"),
            "VLLM_CACHE_ROOT": str(folder / "vllm-cache"),
        }
        self.variables |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
        self.install("--upgrade", "pip")

    def python(self, *arguments: str, within: Path | None = None) -> None:
        command = [str(self.folder / "bin" / "python"), *arguments]
        subprocess.run(command, cwd=within or self.folder, env=self.variables, check=True)

    def install(self, *requirements: str) -> None:
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *requirements)


def beside_torch(first: str, second: str, environment: Environment) -> None:
    environment.install(first)
    environment.install(second)
    environment.python("-c", COMPILE)


def from_a_wheel(environment: Environment) -> None:
    environment.python("-m", "pip", "wheel", "--quiet", "--no-deps", str(ROOT))
    first_steps(next(environment.folder.glob("*.whl")).as_uri(), environment)


def first_steps(url: str, environment: Environment) -> None:
    """Outside the checkout: the first example with no torch, `load` with its extra, and then vLLM finds the plug-in."""
    environment.install(f"quantplan @ {url}")
    environment.python("-c", INSTALLED_ALONE)
    environment.python(str(next(ROOT.glob("examples/01_*.py"))))
    environment.install(f"quantplan[transformers] @ {url}")
    environment.python("-c", LOAD, str(ROOT / "tests" / "transformers" / "checkpoints" / "gptq"))
    # As in the Makefile, vLLM goes without the CUDA builds that it pins, and the tests' packages supply the rest.
    environment.install("--group", f"{ROOT / 'pyproject.toml'}:test")
    environment.install(
        "--no-deps", "--only-binary", ":all:", "--requirement", str(ROOT / "tests/vllm/requirements.txt")
    )
    environment.python("-c", PLUG_IN)


def lowest(environment: Environment) -> None:
    """The suite, with each of our requirements at its lower bound."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras, groups = settings["project"]["optional-dependencies"], settings["dependency-groups"]
    ours = [*settings["project"]["dependencies"], *extras["cu13"], *extras["torch"]]
    floors = [re.sub(r">=([\d.]+).*", r"==\1", one) for one in ours if not one.startswith(PINNED_BY_TORCH)]
    tools = [one for group in groups.values() for one in group if isinstance(one, str) and "torch==" not in one]
    print(*floors, flush=True)
    environment.install(f"{ROOT}[cu13]", *floors, *tools)
    environment.python("-m", "pytest", "--quiet", "-n", "auto", "-p", "no:cacheprovider", within=ROOT)


def checks() -> dict[str, Callable[[Environment], None]]:
    found: dict[str, Callable[[Environment], None]] = {}
    for extra, torch in TORCH_FOR.items():
        found[f"torch-then-{extra}"] = partial(beside_torch, torch, f"{ROOT}[{extra}]")
        found[f"{extra}-then-torch"] = partial(beside_torch, f"{ROOT}[{extra}]", torch)
    return found | {"wheel": from_a_wheel, "git": partial(first_steps, f"git+{ROOT.as_uri()}"), "lowest": lowest}


def passes(name: str) -> bool:
    print(f"== {name}", flush=True)
    with TemporaryDirectory(prefix="quantplan-install-") as folder:
        try:
            checks()[name](Environment(Path(folder)))
        except subprocess.CalledProcessError:
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(checks()))
    names = parser.parse_args().names or [*checks()]
    if unknown := set(names) - set(checks()):
        parser.error(f"there is no check called {', '.join(unknown)}")
    outcomes = {name: passes(name) for name in names}
    for name, passed in outcomes.items():
        print(f"{name}: {'ok' if passed else 'FAILED'}")
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
