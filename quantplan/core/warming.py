"""Selecting many plans at once, with their kernels compiled side by side."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from quantplan.core.binding import word_names
from quantplan.core.op import op_of
from quantplan.core.plan import Descriptor, select
from quantplan.core.selection import SelectContext, choose, sm_number
from quantplan.core.sku import PlanPreference
from quantplan.interop.devices import open_device
from quantplan.runtime import cpu, cuda
from quantplan.runtime.launch import Launch, packing
from quantplan.runtime.processes import compile_all


def load_kernels(problems: Iterable[tuple[Descriptor[Any], str]], preference: PlanPreference) -> None:
    """Each problem is a descriptor and the name of its device. Kernels stay loaded until the process ends."""
    distinct = dict.fromkeys(problems)
    contexts = {device: SelectContext(open_device(device), preference) for _, device in distinct}
    kernels = dict.fromkeys(kernel for desc, device in distinct for kernel in _kernels(desc, contexts[device]))
    with tqdm(desc="Compiling", total=len(kernels), unit="kernel", disable=not kernels) as bar:
        compile_all([partial(compile_, *arguments) for compile_, *arguments in kernels], bar.update)
        for desc, device in distinct:
            select(desc, preference, device=device)


def _kernels(desc: Descriptor[Any], context: SelectContext) -> Iterator[tuple[Any, ...]]:
    """For each kernel that `select` would load, the function that compiles it and that function's arguments."""
    op = op_of(desc)
    words, row_counts = word_names(tuple(op.operands(desc))), op.row_counts(desc)
    for one in (
        [desc] if row_counts is None else [desc.model_copy(update={"m": m, "variable_m": False}) for m in row_counts]
    ):
        program = choose(op.candidates(one), op.make_problem(one, context), context)
        for launch in (step for step in program.launches if isinstance(step, Launch)):
            kernel = launch.recipe, packing(launch, words)[0].layout
            if context.device.sm:
                yield cuda.cubin, *kernel, sm_number(program.sku.arch), context.device.sm
            else:
                yield cpu.object_file, *kernel
