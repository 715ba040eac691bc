"""The GEMM on s8 and FP8 codes, beside torch's on the same codes and the dense one in bf16."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

import quantplan as qp
from benchmarks.case import torch_type
from benchmarks.gemm.operands import Dense, check, copies
from benchmarks.gemm.sections import SHAPES
from benchmarks.gemm.sweep import graph_time
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, at_least, speed_over, verdict
from benchmarks.timing import bring_clocks_up, card

_TOKENS = 1, 8, 16, 32, 48, 128, 256, 512, 2048
_FEWEST_FOR_INT_MM = 17


def _name(desc: qp.ScaledGemmDescriptor) -> str:
    return f"{desc.quantized}, {desc.m} × {desc.n} × {desc.k}"


def _descriptors(options: Options, n: int, k: int) -> Iterator[qp.ScaledGemmDescriptor]:
    for m, quantized in product(_TOKENS, ("s8", "fp8e4m3")):
        if options.wants(_name(desc := qp.ScaledGemmDescriptor(element="bf16", quantized=quantized, m=m, n=n, k=k))):
            yield desc


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    for desc in (one for shape in SHAPES for one in _descriptors(options, *shape)):
        yield Rehearsal(qp.select(desc, device="sm_90").sku.id, partial(qp.select, desc, device=options.device))


def measure(section: str, options: Options) -> Iterator[Row]:
    for shape in SHAPES:
        dense = Dense("bf16", max(_TOKENS), *shape, options.device)
        bring_clocks_up(options.device)
        yield from (_row(qp.select(desc, device=options.device), dense) for desc in _descriptors(options, *shape))


def _row(plan: qp.Plan, dense: Dense) -> Row:
    desc, notes = plan.descriptor, Notes()
    m, is_s8 = desc.m, desc.quantized == "s8"
    padded = max(m, _FEWEST_FOR_INT_MM) if is_s8 else m
    x, weight = (
        (16 * one).clamp(-127, 127).to(torch_type(desc.quantized)) for one in (dense.x[:padded], dense.weights[0])
    )
    of_x, of_weight = (torch.rand(extent, 1, device=x.device) / 16 for extent in (m, desc.n))
    weights, y = [one["weight"] for one in copies({"weight": weight})], dense.y[:m].fill_(torch.nan)
    args = partial(
        qp.ScaledGemmArgs, activation=x[:m], activation_scale=of_x[:, 0], weight_scale=of_weight[:, 0], output=y
    )
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=x.device)

    def ours() -> float:
        calls = [partial(plan.run, args(weight=one), workspace=workspace) for one in weights]
        calls[0]()
        check(y, (x[:m].float() * of_x) @ (weight.float() * of_weight).T)
        return graph_time(calls, m)

    scaled_mm = partial(torch._scaled_mm, scale_a=of_x, scale_b=of_weight.T, out_dtype=y.dtype)
    theirs = [partial(torch._int_mm if is_s8 else scaled_mm, x, one.T) for one in weights]
    time, dense_time = notes.attempt("ours", ours, ours=True), graph_time(dense.forward(m), m)
    over_torch = speed_over(notes.attempt("torch", partial(graph_time, theirs, m)), time)
    over_dense = speed_over(dense_time, time)
    targets = [
        at_least(over_torch, 1 if m <= 16 else 0.95, "torch"),
        *[at_least(over_dense, 1.5, "dense")] * (m >= 512),
    ]
    row = {"case": _name(desc), "µs": time, "speed over dense": over_dense, "speed over torch": over_torch}
    return row | {"kernel": plan.sku.id} | verdict(targets if card(plan.device) == "H100" else [], notes)
