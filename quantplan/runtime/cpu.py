"""Load CPU kernels from object files, and call them."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import binding

from quantplan.runtime import cache
from quantplan.runtime.float_mode import in_default_mode
from quantplan.runtime.launch import Call, Execute, Rebound, Step, Words, packing
from quantplan.runtime.threads import share_out
from quantplan_kernels.compile.recipe import ArgumentNames, Recipe
from quantplan_kernels.dsl.cpu.machine import ENTRY, host_cpu, target_machine

TOOLS = ("numba", "llvmlite")
_TASK_EFFORT = 2**20  # bytes and operations that are worth waking a thread for: some tens of microseconds
_SIGNATURE = ctypes.CFUNCTYPE(None)  # of bytes and two `_int64`. Given their types, ctypes converts them at each call
_int64 = ctypes.c_int64.from_param


class _Kernel(NamedTuple):
    function: Callable[..., None]
    engine: Any  # owns the function's code


def prepare(launches: Sequence[Step], word_names: tuple[str, ...], effort: int) -> Execute:
    """A function that runs the launches in order. `effort` is the bytes that they move plus their operations."""
    steps = [_step(launch, word_names, effort // len(launches)) for launch in launches]

    def execute(words: Words, stream: int, owners: object) -> None:
        for step in steps:
            step(words, stream, owners)

    return steps[0] if len(steps) == 1 else execute


def _step(launch: Step, word_names: tuple[str, ...], effort: int) -> Execute:
    if isinstance(launch, Call):
        return in_default_mode(launch.prepare(word_names, 0))
    if isinstance(launch, Rebound):
        return launch.around(partial(prepare, effort=effort), word_names)
    signature, constants = packing(launch, word_names)
    layout, struct, pick = signature.layout, signature.struct, signature.pick
    function = cache.once(("cpu", launch.recipe, layout), lambda: _load(launch.recipe, layout)).function
    work = launch.work
    most_tasks, first, end = min(work, effort // _TASK_EFFORT), _int64(0), _int64(work)

    def step(words: Words, stream: int, owners: object) -> None:
        arguments = struct.pack(*pick(words), constants)
        if most_tasks < 2:
            function(arguments, first, end)
        else:
            share_out(partial(task, arguments, owners), work, most_tasks)

    def task(arguments: bytes, owners: object, start: int, stop: int) -> None:
        """It holds the operands, so that they outlive it whatever befalls the caller."""
        function(arguments, _int64(start), _int64(stop))

    if not launch.only_with:
        return step
    needed = word_names.index(launch.only_with)
    return lambda words, stream, owners: step(words, stream, owners) if words[needed] else None


def object_file(recipe: Recipe, layout: ArgumentNames) -> bytes:
    """From the disk cache if it is there."""

    def compile_() -> bytes:
        from quantplan_kernels.compile.cpu import compile_object

        return compile_object(recipe, layout)

    return cache.binary((recipe, layout, host_cpu()), TOOLS, compile_)


def _load(recipe: Recipe, layout: ArgumentNames) -> _Kernel:
    content = object_file(recipe, layout)
    # llvmlite's memory manager keeps the sections together. LLVM's may put them over 2 GiB apart, and then aborts.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(), use_lmm=True)
    engine.add_object_file(binding.ObjectFileRef.from_data(content))
    engine.finalize_object()
    return _Kernel(_SIGNATURE(engine.get_function_address(ENTRY)), engine)
