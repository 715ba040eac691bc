"""Load GPU kernels from cubins, and launch them."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from quantplan.errors import UnsupportedError
from quantplan.runtime import cache, driver
from quantplan.runtime.launch import Call, Execute, Launch, Step, Words, packing
from quantplan_kernels.recipe import Layout, Recipe

TOOLS = ("numba", "llvmlite", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")
TOOLS_CU12 = ("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
_MOST_WORDS = 128


class _Arguments(threading.local):
    """Each thread's room for one launch's arguments, with the table of pointers to them that the driver copies from."""

    def __init__(self) -> None:
        words = (ctypes.c_uint64 * _MOST_WORDS)()
        self._table = (ctypes.c_void_p * _MOST_WORDS)(*(ctypes.addressof(words) + 8 * i for i in range(_MOST_WORDS)))
        self.room = memoryview(words).cast("B"), ctypes.addressof(self._table)


_arguments = _Arguments()


def prepare(steps: Sequence[Step], word_names: tuple[str, ...], index: int, instructions: int) -> Execute:
    """A function that puts the steps on a stream of GPU `index`."""
    plain = [step for step in steps if isinstance(step, Launch) and not step.only_with]
    if len(plain) == len(steps):
        return _launcher(plain, word_names, index, instructions)

    def part(step: Step) -> tuple[int | None, Execute]:
        if isinstance(step, Call):
            return None, step.prepare(word_names, index)
        needed = word_names.index(step.only_with) if step.only_with else None
        return needed, _launcher([step], word_names, index, instructions)

    parts = [*map(part, steps)]

    def execute(words: Words, stream: int, owners: object) -> None:
        with driver.on_gpu(index):
            for needed, run in parts:
                if needed is None or words[needed]:
                    run(words, stream, owners)

    return execute


def _launcher(launches: Sequence[Launch], word_names: tuple[str, ...], index: int, instructions: int) -> Execute:
    """Its own time is most of a small op's cost."""
    steps = []
    for launch in launches:
        layout, struct, pick, constants = packing(launch, word_names)
        function = _function(launch.recipe, layout, index, instructions)
        threads = launch.threads or launch.recipe.threads
        steps.append((function, launch.work, threads, _shared_bytes(launch.recipe), struct.pack_into, pick, constants))
    context = int(driver.gpu(index).context)
    current_context, launch_kernel = driver.api().cuCtxGetCurrent, driver.api().cuLaunchKernel

    def execute(words: Words, stream: int, owners: object) -> None:
        status, current = current_context()
        if status or int(current) != context:
            with driver.on_gpu(index):
                return execute(words, stream, owners)
        room, table = _arguments.room
        for function, blocks, threads, shared, pack_into, pick, constants in steps:
            pack_into(room, 0, *pick(words), constants)
            (status,) = launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, table, 0)
            if status:
                raise driver.failure("cuLaunchKernel", status)
        return None

    return execute


def entry_name(recipe: Recipe) -> str:
    """What profilers call the kernel."""
    options = [str(value) for _, value in recipe.job_options if value]
    return "_".join(["quantplan", recipe.schedule, *options])


def _shared_bytes(recipe: Recipe) -> int:
    """The shared memory that a kernel leaves to its launch to provide."""
    return int(dict(recipe.schedule_options).get("shared_bytes") or 0)


def _function(recipe: Recipe, layout: Layout, index: int, instructions: int) -> Any:
    def load() -> Any:
        sm = driver.gpu(index).sm
        cubin = cache.binary((recipe, layout, instructions, sm), TOOLS + TOOLS_CU12, lambda: compile_(sm))
        with driver.on_gpu(index):
            module = driver.call("cuModuleLoadData", cubin)
            function = driver.call("cuModuleGetFunction", module, entry_name(recipe).encode())
            if size := _shared_bytes(recipe):
                limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", function, limit, size)
            return function

    def compile_(sm: int) -> bytes:
        try:
            from quantplan_kernels.cuda.compiler import compile_ptx, link
        except ImportError as error:
            raise UnsupportedError(f"the CUDA compiler is not installed ({error}): {driver.INSTALL}") from error
        return link(compile_ptx(recipe, layout, instructions, entry_name(recipe)), sm)

    return cache.once((index, instructions, recipe, layout), load)
