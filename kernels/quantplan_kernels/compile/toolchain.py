"""NVIDIA's compilers: NVVM, which writes PTX, and the `ptxas` that assembles it. Finding them takes no numba."""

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
def fingerprint() -> tuple[tuple[int, str], ...]:
    """Tells one build of the compilers from another, wherever they lie. A toolkit's have no package to ask."""
    return tuple(_fingerprint(path) for path in toolchain() if path)


def _fingerprint(path: Path) -> tuple[int, str]:
    with path.open("rb") as file:
        return path.stat().st_size, sha256(file.read(_HEADER_BYTES)).hexdigest()


def _nvvm() -> Path | None:
    """The library that numba-cuda loads, by the search that it uses."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvvm").abs_path
    except (ImportError, RuntimeError):
        return None
    return Path(path).resolve() if path else None
