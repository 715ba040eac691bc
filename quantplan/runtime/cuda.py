"""Load GPU kernels from cubins, and launch them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from struct import Struct, pack
from typing import Any, NamedTuple

from quantplan.runtime import driver, tensor_maps
from quantplan.runtime.cache import binary, once, versions
from quantplan.runtime.errors import UnsupportedError
from quantplan.runtime.launch import Call, Execute, Launch, Rebound, Signature, Step, Words, packing
from quantplan_kernels.compile.recipe import ArgumentNames, Recipe
from quantplan_kernels.compile.toolchain import toolkit_fingerprint
from quantplan_kernels.dsl.cuda.tma import MAP_BYTES, MOST_MAPS

_ASSEMBLERS = "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"
TOOLS = ("numba", "llvmlite", "numba-cuda", "nvidia-nvvm", *_ASSEMBLERS)
_MAPS_BYTES, _MOST_ARGUMENT_BYTES = MOST_MAPS * MAP_BYTES, 1024
_GEOMETRY = Struct("7I4x")  # of a `CUlaunchConfig`: the grid, the CTA and the shared bytes
_CONFIG = Struct(f"{_GEOMETRY.size}sQ16s")  # all of it: then come the stream, and where the attributes are
_ATTRIBUTE = Struct("I4x3I52x")  # a `CUlaunchAttribute`
_CLUSTER, _PDL = 4, 6


class _Room(threading.local):
    """Each thread's memory for the driver to read a launch from: its config, its tensor maps, then its arguments."""

    def __init__(self) -> None:
        launch, context = (ctypes.c_char * (_CONFIG.size + _MAPS_BYTES + _MOST_ARGUMENT_BYTES))(), ctypes.c_void_p()
        maps = ctypes.addressof(launch) + _CONFIG.size
        table = (ctypes.c_void_p * 2)(maps + _MAPS_BYTES, maps)
        self.parts = launch, ctypes.byref(launch), ctypes.byref(table), context, ctypes.byref(context)


_room = _Room()
_attribute_lists: dict[tuple[int, bool], tuple[bytes, object]] = {}  # one for each, whichever threads race to make it


def prepare(steps: Sequence[Step], word_names: tuple[str, ...], index: int, instructions: int) -> Execute:
    """A function that puts the steps on a stream of GPU `index`."""
    plain = [step for step in steps if isinstance(step, Launch) and not step.only_with]
    if len(plain) == len(steps):
        return _launcher(plain, word_names, index, instructions)

    def part(step: Step) -> tuple[int | None, Execute]:
        if isinstance(step, Call):
            return None, step.prepare(word_names, index)
        if isinstance(step, Rebound):
            return None, step.around(partial(prepare, index=index, instructions=instructions), word_names)
        needed = word_names.index(step.only_with) if step.only_with else None
        return needed, _launcher([step], word_names, index, instructions)

    parts = [*map(part, steps)]
    context, read_context, _ = _entry_points(index)

    def execute(words: Words, stream: int, owners: object) -> None:
        *_, current, to_current = _room.parts
        if (read_context(to_current) or current.value != context) and not driver.has_green_context(index):
            with driver.on_gpu(index):
                return execute(words, stream, owners)
        for needed, run in parts:
            if needed is None or words[needed]:
                run(words, stream, owners)
        return None

    return execute


def _launcher(launches: Sequence[Launch], word_names: tuple[str, ...], index: int, instructions: int) -> Execute:
    """Its own time is most of a small op's cost."""
    steps = []
    for launch in launches:
        signature, constants = packing(launch, word_names)
        function, threads, pack_into = _kernel(launch.recipe, signature, index, instructions, launch.shared_bytes > 0)
        geometry = _GEOMETRY.pack(launch.work, 1, 1, launch.threads or threads, 1, 1, launch.shared_bytes)
        attributes = _attributes(launch.cluster, launch.pdl)[0]
        maps = tensor_maps.getter(launch, word_names)
        steps.append((function, pack_into, geometry, attributes, signature.pick, constants, maps))
    context, read_context, launch_kernel = _entry_points(index)

    def execute(words: Words, stream: int, owners: object) -> None:
        room, config, table, current, to_current = _room.parts
        if (read_context(to_current) or current.value != context) and not driver.has_green_context(index):
            with driver.on_gpu(index):
                return execute(words, stream, owners)
        for function, pack_into, geometry, attributes, pick, constants, maps in steps:
            pack_into(room, 0, geometry, stream, attributes, maps(words) if maps else b"", *pick(words), constants)
            if status := launch_kernel(config, function, table, None):
                raise driver.failure("cuLaunchKernelEx", status)
        return None

    return execute


@cache
def _attributes(cluster: int, pdl: bool) -> tuple[bytes, object]:
    """The end of a launch's config, and the memory that it points to. Older drivers cannot capture an early start."""
    wanted = [_ATTRIBUTE.pack(_CLUSTER, cluster, 1, 1)] * (cluster > 1)
    if pdl and driver.version() >= 12030:
        wanted.append(_ATTRIBUTE.pack(_PDL, 1, 0, 0))
    memory = ctypes.create_string_buffer(b"".join(wanted))
    return _attribute_lists.setdefault((cluster, pdl), (pack("QQ", ctypes.addressof(memory), len(wanted)), memory))


@cache
def _entry_points(index: int) -> tuple[int, Callable[..., int], Callable[..., int]]:
    return (
        int(driver.gpu(index).context),
        driver.native("cuCtxGetCurrent", may_wait=False),
        driver.native("cuLaunchKernelEx", may_wait=True),
    )


def entry_name(recipe: Recipe) -> str:
    """What profilers call the kernel."""
    options = [str(value) for _, value in recipe.job_options if value]
    return "_".join(["quantplan", recipe.schedule.replace(".", "_"), *options])


class _Kernel(NamedTuple):
    function: Any
    threads: int
    pack_into: Callable[..., None]


@cache
def _kernel(recipe: Recipe, signature: Signature, index: int, instructions: int, asks_for_shared: bool) -> _Kernel:
    layout = signature.layout
    key = index, instructions, recipe, layout, asks_for_shared  # the attributes below must not reach other launches
    function = once(key, lambda: _load(recipe, layout, index, instructions))
    if asks_for_shared:
        with driver.on_gpu(index):
            names = driver.api().CUfunction_attribute
            limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if recipe.registers:  # an SM must fall idle to change its split between L1 and shared memory
                driver.call(
                    "cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
                )
            static = driver.call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            driver.call("cuFuncSetAttribute", function, limit, driver.gpu(index).shared_bytes - static)
    struct = Struct(f"{_CONFIG.format}{_MAPS_BYTES}s{signature.struct.format}")
    return _Kernel(ctypes.c_void_p.from_param(function), recipe.threads, struct.pack_into)


def _load(recipe: Recipe, layout: ArgumentNames, index: int, instructions: int) -> int:
    image = cubin(recipe, layout, instructions, driver.gpu(index).sm)
    with driver.on_gpu(index):
        function = driver.call(
            "cuModuleGetFunction", driver.call("cuModuleLoadData", image), entry_name(recipe).encode()
        )
    return int(function)


def compiler() -> Any:
    """It imports numba, so a kernel that is in the cache does without."""
    try:
        return import_module("quantplan_kernels.compile.cuda")
    except ImportError as error:
        raise UnsupportedError(f"the CUDA compiler is not installed ({error}): {driver.INSTALL}") from error


def cubin(recipe: Recipe, layout: ArgumentNames, instructions: int, sm: int) -> bytes:
    """Machine code for the architecture `sm`, from the disk cache if it is there. It takes no GPU."""

    def compile_() -> bytes:
        return bytes(compiler().link(compiler().compile_ptx(recipe, layout, instructions, entry_name(recipe)), sm))

    toolkit = None if versions(TOOLS).keys() & _ASSEMBLERS else toolkit_fingerprint()
    return binary((recipe, layout, instructions, sm, toolkit), TOOLS, compile_)
