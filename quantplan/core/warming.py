"""Selecting many plans at once, with their kernels compiled side by side."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from quantplan.core.op import op_of
from quantplan.core.plan import Descriptor, select
from quantplan.core.selection import SelectContext, choose, sm_number
from quantplan.core.sku import PlanPreference
from quantplan.interop.devices import open_device
from quantplan.runtime import cpu, cuda
from quantplan.runtime.launch import launches_in
from quantplan.runtime.processes import compile_all

_WARMED: dict[tuple[Any, ...], Any] = {}


def load_kernels(problems: Iterable[tuple[Descriptor[Any], str]], preference: PlanPreference) -> None:
    """Each problem is a descriptor and the name of its device. Kernels stay loaded until the process ends."""
    from tqdm.auto import tqdm  # a call of a function needs no progress bar

    distinct = dict.fromkeys(problems)
    contexts = {device: SelectContext(open_device(device), preference) for _, device in distinct}
    kernels = dict.fromkeys(kernel for desc, device in distinct for kernel in _kernels(desc, contexts[device]))
    with tqdm(desc="Compiling", total=len(kernels), unit="kernel", disable=not kernels) as bar:
        compile_all([partial(compile_, *arguments) for compile_, *arguments in kernels], bar.update)
        for desc, device in distinct:
            if (plan := select(desc, preference, device=device))._ranges:
                key = _but_for_rows(desc, preference, device)
                _WARMED[key] = max(plan, _WARMED.get(key, plan), key=lambda one: one.descriptor.m)


def warmed_or_selected(desc: Any, preference: PlanPreference, device: str) -> Any:
    """Return a plan for `desc`. If `load_kernels` has made a `variable_m` one that covers it, nothing is selected."""
    plan = _WARMED.get(_but_for_rows(desc, preference, device)) if _WARMED else None
    return plan._fixed(desc.m) if plan and desc.m <= plan.descriptor.m else select(desc, preference, device=device)


def _but_for_rows(desc: Any, preference: PlanPreference, device: str) -> tuple[Any, ...]:
    return (
        type(desc),
        *(value for name, value in vars(desc).items() if name not in ("m", "variable_m")),
        preference,
        device,
    )


def _kernels(desc: Descriptor[Any], context: SelectContext) -> Iterator[tuple[Any, ...]]:
    """For each kernel that `select` would load, the function that compiles it and that function's arguments."""
    op = op_of(desc)
    row_counts = op.row_counts(desc)
    for one in (
        [desc] if row_counts is None else [desc.model_copy(update={"m": m, "variable_m": False}) for m in row_counts]
    ):
        program = choose(op.candidates(one), op.make_problem(one, context), context)
        for launch in launches_in(program.launches):
            kernel = launch.recipe, launch.layout
            if context.device.sm:
                yield cuda.cubin, *kernel, sm_number(program.sku.arch), context.device.sm
            else:
                yield cpu.object_file, *kernel
