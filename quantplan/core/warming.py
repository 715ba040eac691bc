"""Selecting many plans at once, so that a later call with any number of rows has nothing to compile or to select."""

from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from typing import Any

from quantplan.core.op import op_of
from quantplan.core.plan import Descriptor, select
from quantplan.core.selection import SelectContext, choose, named, sm_number
from quantplan.core.sku import PlanPreference
from quantplan.interop.devices import open_device
from quantplan.runtime import cpu, cuda
from quantplan.runtime.launch import launches_in
from quantplan.runtime.processes import compile_all

_WARMED: dict[tuple[Any, ...], dict[int, Any]] = {}  # plans that differ only in their rows, by the number of those


def load_kernels(problems: Iterable[tuple[Descriptor[Any], str]], preference: PlanPreference) -> None:
    """Each problem is a descriptor and the name of its device. Kernels stay loaded until the process ends."""
    from tqdm.auto import tqdm  # a call of a function needs no progress bar

    distinct = dict.fromkeys(problems)
    contexts = {device: SelectContext(open_device(device), preference) for _, device in distinct}
    kernels = dict.fromkeys(kernel for desc, device in distinct for kernel in _kernels(desc, contexts[device]))
    with tqdm(desc="Compiling", total=len(kernels), unit="kernel", disable=not kernels) as bar:
        compile_all([partial(compile_, *arguments) for compile_, *arguments in kernels], bar.update)
        for desc, device in distinct:
            remember(select(desc, preference, device=device))


def remember(plan: Any) -> None:
    """Let a plan's choice of kernel serve the problems that differ from its own in their rows."""
    rows, key = _rows_and_the_rest(plan.descriptor, plan.preference, plan.device)
    _WARMED[key] = {**_WARMED.get(key, {}), rows: plan}


def warmed_or_selected(desc: Any, preference: PlanPreference, device: str) -> Any:
    """Return a plan for `desc`. If one that is remembered has as many rows, nothing is selected."""
    rows, key = _rows_and_the_rest(desc, preference, device) if _WARMED else (0, ())
    if rows > max(plans := _WARMED.get(key, {}), default=-1):
        return select(desc, preference, device=device)
    if (largest := plans[max(plans)])._ranges:
        return largest._fixed(rows)
    op, context = op_of(desc), largest._context
    table, problem = op.candidates(desc), op.make_problem(desc, context)
    for count in sorted(plans, key=lambda count: (count < rows, abs(count - rows))):
        if not named(table, variant := plans[count].sku.variant, context).objection(problem):
            return op.plan(desc, preference, device, variant)
    return select(desc, preference, device=device)


def _rows_and_the_rest(desc: Any, preference: PlanPreference, device: str) -> tuple[int, tuple[Any, ...]]:
    """A GEMM's rows are its `m`, and any other op's are the leading axes of its `shape`."""
    fields = vars(desc)
    rows, width = (prod(desc.shape[:-1]), desc.shape[-1:]) if "shape" in fields else (fields.get("m", 0), ())
    rest = (value for name, value in fields.items() if name not in ("m", "variable_m", "shape"))
    return rows, (type(desc), *width, *rest, preference, device)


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
