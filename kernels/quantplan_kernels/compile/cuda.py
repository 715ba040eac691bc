"""From a recipe to PTX and on to a cubin, with no GPU needed. Every workaround for numba-cuda is here."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda.extending import register_model

import quantplan_kernels.dsl.cuda.primitives
import quantplan_kernels.formats.cuda  # noqa: F401  (both register overloads)
from quantplan_kernels.compile.arguments import arguments_type
from quantplan_kernels.compile.recipe import ArgumentNames, Recipe
from quantplan_kernels.compile.toolchain import toolchain
from quantplan_kernels.dsl.cuda import tma
from quantplan_kernels.dsl.target import Target, compiling_for
from quantplan_kernels.dsl.tracing import LanesModel, LanesType

if not hasattr(np, "row_stack"):  # gone in NumPy 2.5, but numba-cuda 0.30 looks it up at its first compile
    vars(np)["row_stack"] = np.vstack

register_model(LanesType)(LanesModel)


def compile_ptx(recipe: Recipe, names: ArgumentNames, sm: int, name: str) -> str:
    """PTX for an entry point called `name`, with no instruction newer than `sm`."""
    with global_compiler_lock, compiling_for(Target("cuda", sm)):
        signature = (arguments_type(names),)
        text, _ = cuda.compile_ptx(recipe.build("cuda"), signature, cc=divmod(sm, 10), launch_bounds=recipe.threads)
    entry: Any = re.search(r"\.entry (\w+)", text)
    return _amended(str(text).replace(entry[1], name), recipe, name)


def _amended(text: str, recipe: Recipe, name: str) -> str:
    """With what numba has no way to say."""
    if recipe.registers:
        text = re.sub(r"\.maxntid .*", f".maxnreg {recipe.registers}", text)
    if "wgmma." in text:
        text = text.replace(".target sm_90", ".target sm_90a")
    return _with_one_parameter(text, name)


def _with_one_parameter(text: str, name: str) -> str:
    """Join the kernel's words, as the driver takes time over each parameter. Any tensor maps are a second one."""
    words = len(re.findall(rf"\.param \.u64 {name}_param_", text))
    parameters = [f".param .align 8 .b8 arguments[{8 * words}]"]
    if tma.TENSOR_MAPS in text:
        parameters.append(f".param .align 64 .b8 {tma.TENSOR_MAPS}[{tma.MOST_MAPS * tma.MAP_BYTES}]")
    text = re.sub(rf"\.entry {name}\([^)]*\)", f".entry {name}({', '.join(parameters)})", text)
    place = rf"\[{name}_param_(\d+)(?:\+(\d+))?\]"
    return re.sub(place, lambda found: f"[arguments+{8 * int(found[1]) + int(found[2] or 0)}]", text)


def link(text: str, sm: int) -> bytes:
    """Machine code for one architecture. The driver never sees PTX, as it may be older than the compiler."""
    nvvm, ptxas = toolchain()
    if ptxas is None:
        raise FileNotFoundError(f"there is no ptxas beside {nvvm} or on the PATH")
    specific = re.search(r"^\s*\.target\s+(sm_\d+a)\b", text, re.MULTILINE)
    with TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(text)
        command = [str(ptxas), "-arch", specific[1] if specific else f"sm_{sm}", source.name, "-o", cubin.name]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{ptxas} rejected the PTX of {nvvm}:\n{result.stdout}{result.stderr}")
        return cubin.read_bytes()
