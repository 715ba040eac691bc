"""NVIDIA's compilers: NVVM, which writes PTX, and the `ptxas` that assembles it. Finding them takes no numba."""

import os
import shutil
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

_HEADER_BYTES = 2**16  # of a program: they hold the sizes of its sections, and its build ID


class Toolchain(NamedTuple):
    nvvm: Path | None
    ptxas: Path | None


@cache
def toolchain() -> Toolchain:
    """An older `ptxas` rejects a newer NVVM's PTX, so one from the same wheels or toolkit goes before the PATH's."""
    nvvm = _nvvm()
    roots = nvvm.parents[1:3] if nvvm else ()  # CUDA 13's wheels have NVVM in lib/, and the rest in nvvm/lib64/
    found = (shutil.which("ptxas", path=folder) for folder in (*(root / "bin" for root in roots), None))
    return Toolchain(nvvm, next((Path(path).absolute() for path in found if path), None))


@cache
def toolkit_fingerprint() -> tuple[int, str] | None:
    """Tells one toolkit from another, wherever it lies, by its `ptxas`. To find NVVM would be to load it, slowly."""
    home = os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME")
    if not (ptxas := (home and shutil.which("ptxas", path=Path(home, "bin"))) or shutil.which("ptxas")):
        return None
    with open(ptxas, "rb") as file:
        return os.path.getsize(ptxas), sha256(file.read(_HEADER_BYTES)).hexdigest()


def _nvvm() -> Path | None:
    """The library that numba-cuda loads, by the search that it uses."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvvm").abs_path
    except (ImportError, RuntimeError):
        return None
    return Path(path).resolve() if path else None
