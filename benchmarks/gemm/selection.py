"""Every candidate that could serve a GEMM, beside the one that `select` takes."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch

import quantplan as qp
from benchmarks.case import Tensors, allocate
from benchmarks.gemm import choices
from benchmarks.gemm.choices import Choice
from benchmarks.gemm.formats import random_planes
from benchmarks.gemm.operands import check, copies
from benchmarks.gemm.sweep import graph_time
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, Target, verdict
from benchmarks.timing import Calls, bring_clocks_up, cpu_time

_WITHIN, _SHARE = 1.1, 0.98
_HOPELESS = 5  # times the least estimate
_SHARED = "activation", "output", "activation_scale", "weight_scale", "row_scale"


def _variants(choice: Choice, device: str) -> list[str]:
    """Return the one that `select` takes, and then its rivals: those that are as precise as is promised."""
    plan = qp.select(choice.descriptor, choice.preference(), device=device)
    chosen = next(one for one in plan._outcomes() if one.variant == plan.sku.variant)
    rivals = (one for one in plan._outcomes() if one.serves and not one.reason and one is not chosen)
    return [*dict.fromkeys([chosen.variant, *(one.variant for one in rivals if one.time < _HOPELESS * chosen.time)])]


def _choices(options: Options) -> list[Choice]:
    return [choice for choice in choices.on(options.device) if options.wants(choice.name)]


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    for choice in _choices(options):
        for variant in _variants(choice, architecture):
            select = partial(qp.select, choice.descriptor, choice.preference(variant))
            yield Rehearsal(select(device=architecture).sku.id, partial(select, device=options.device))


def measure(section: str, options: Options) -> Iterator[Row]:
    met = []
    bring_clocks_up(options.device)
    for choice in sorted(_choices(options), key=lambda one: one.descriptor.m > 128):  # which draw much power
        yield (row := _row(choice, options.device))
        met.append(row["met"] == "yes")
    share = sum(met) / max(1, len(met))
    row = {"table": "means", "case": f"within {_WITHIN}× of the best candidate", "rows": len(met), "share": share}
    yield row | verdict([Target(f"{_SHARE:.0%} of the rows", share >= _SHARE)])


def _row(choice: Choice, device: str) -> Row:
    notes, times, first = Notes(), {}, None
    plans = [qp.select(choice.descriptor, choice.preference(one), device=device) for one in _variants(choice, device)]
    tensors = _tensors(choice, plans[0])
    for plan in plans:
        (calls := _calls(plan, tensors))[0]()
        first = tensors[0]["output"].to(torch.float32, copy=True) if first is None else first
        notes.attempt(plan.sku.variant, partial(check, tensors[0]["output"], first, 2e-2), ours=True)
        times[plan.sku.variant] = cpu_time(calls) if device == "cpu" else graph_time(calls, choice.descriptor.m)
    ratio = times[plans[0].sku.variant] / min(times.values())
    row = {"case": choice.name, **{f"{variant} µs": time for variant, time in times.items()}, "over the best": ratio}
    return row | {"kernel": plans[0].sku.id} | verdict([Target(f"{_WITHIN}× the best's time", ratio <= _WITHIN)], notes)


@lru_cache(maxsize=1)
def _weights(format: str, rows: int, k: int, dtype: torch.dtype, device: str) -> list[Tensors]:
    if format == "w8a8":
        return copies({"weight": torch.randint(-127, 128, (rows, k), dtype=torch.int8, device=device)})
    return copies(random_planes(format, rows, k, dtype, device))


def _tensors(choice: Choice, plan: qp.Plan) -> list[Tensors]:
    """Return the operands of some calls, each with a weight and a routing of its own."""
    desc, own = (
        choice.descriptor,
        {name: allocate(one, plan.device) for name, one in plan.operands.items() if name in _SHARED},
    )
    own["activation"].copy_(
        torch.randn(own["activation"].shape, device=plan.device) * (30 if "activation_scale" in own else 1)
    )
    for name in own.keys() & _SHARED[2:]:
        own[name].fill_(0.01)
    weights = _weights(choice.format, (desc.experts or 1) * desc.n, desc.k, own["output"].dtype, plan.device)
    calls = [own | {name: one.view(plan.operands[name].shape) for name, one in planes.items()} for planes in weights]
    if not desc.experts:
        return calls
    odds = torch.ones(desc.m, desc.experts, device=plan.device)
    return [one | {"expert_ids": torch.multinomial(odds, desc.top_k).int()} for one in calls * 4]


def _calls(plan: qp.Plan, tensors: list[Tensors]) -> Calls:
    args: Any = getattr(qp, type(plan).__name__.replace("Plan", "Args"))
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=plan.device)
    return [partial(plan.run, args(**one), workspace=workspace) for one in tensors]
