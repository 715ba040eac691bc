"""From a recipe to an object file that loads without numba."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numba
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

import quantplan_kernels.formats.cpu  # noqa: F401  (registers the overloads)
from quantplan_kernels.compile.arguments import arguments_type
from quantplan_kernels.compile.recipe import ArgumentNames, Recipe
from quantplan_kernels.dsl.cpu.machine import ENTRY, target_machine
from quantplan_kernels.dsl.cpu.primitives import swap_float_mode
from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64
from quantplan_kernels.dsl.memory import load
from quantplan_kernels.dsl.target import Target, compiling_for
from quantplan_kernels.dsl.tracing import traced

# LLVM calls libm for what a CPU has no instruction for, such as FMA. Through a PLT, that aborts llvmlite's loader.
_NO_PLT = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'


def compile_object(recipe: Recipe, names: ArgumentNames) -> bytes:
    """An object file whose `ENTRY(arguments, start, stop)` does that range of the kernel's work."""
    with global_compiler_lock, compiling_for(Target("cpu")):
        function = numba.cfunc("void(int64, int64, int64)", error_model="numpy")(_entry(recipe.build("cpu"), names))
        module = binding.parse_assembly(function.inspect_llvm())
        module.get_function(function.native_name).name = ENTRY
        _drop_error_handling(module)
        module.link_in(binding.parse_assembly(_NO_PLT))
        return bytes(target_machine().emit_object(module))


def _entry(kernel: Callable[..., None], names: ArgumentNames) -> Callable[..., None]:
    record = arguments_type(names)

    @traced
    def read_arguments(address: Lanes) -> Arguments:
        offsets = count(0, 8)

        def read(field: Any) -> Any:
            is_word = field == numba.int64
            return load(address + next(offsets), i64) if is_word else field.instance_class(*map(read, field))

        return read(record)

    run, swap_mode = numba.njit(inline="always")(kernel), traced(swap_float_mode)

    def entry(arguments: int, start: int, stop: int) -> None:
        mode = swap_mode()
        run(read_arguments(arguments), start, stop)
        swap_mode(mode)

    return entry


def _drop_error_handling(module: Any) -> None:
    """Kernels never raise. Once LLVM may assume that nothing else calls them, it removes the calls into numba."""
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(target_machine(), binding.create_pipeline_tuning_options()))
