"""A mixture's GEMM on 4-bit experts, beside the copy's bandwidth, one dense GEMM, and other libraries' for experts."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch

import quantplan as qp
from benchmarks.case import Tensors
from benchmarks.gemm import peers
from benchmarks.gemm.formats import decoded, random_planes
from benchmarks.gemm.operands import check
from benchmarks.gemm.points import gemm_of
from benchmarks.gemm.sweep import graph_time
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, at_least, speed_over, verdict
from benchmarks.timing import PAST_CACHE, Calls, bring_clocks_up, card, gpu_time

_TOKENS = 1, 8, 32, 64, 256, 1024, 4096
_DRAWS = 8  # of the routing, in turn, so that few tokens do not find their experts in the cache
_CHECKED = 32  # slots


class Mixture(NamedTuple):
    format: str
    experts: int
    n: int
    k: int
    top_k: int

    def name(self, m: int, routing: str) -> str:
        return f"{self.experts} of {self.n} × {self.k} in {self.format}, top {self.top_k}, {m} tokens, {routing}"

    def descriptor(self, m: int) -> Any:
        stem, fields = gemm_of(self.format, "bf16")
        sizes = {"m": m, "n": self.n, "k": self.k, "experts": self.experts, "top_k": self.top_k}
        return getattr(qp, f"{stem}GemmDescriptor")(element="bf16", **sizes, **fields)


MIXTURES = (
    *(Mixture(format, 128, 1536, 2048, 8) for format in ("u4", "Q4_K")),
    Mixture("mxfp4", 32, 5760, 2880, 4),
    *(Mixture(format, 8, 14336, 4096, 2) for format in ("u4", "Q4_K")),
)


def draw_ids(m: int, experts: int, top_k: int, routing: str, device: Any) -> torch.Tensor:
    """Skewed routing follows Zipf's law, in an order of experts that differs from draw to draw."""
    odds = 1 / (1 + (routing == "skewed") * torch.randperm(experts, device=device))
    return torch.multinomial(odds.expand(m, -1), top_k).int()


def by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the slots in the order of their experts, and the bounds of each expert's."""
    ends = ids.view(-1).bincount(minlength=experts).cumsum(0).int()
    return ids.view(-1).argsort(), torch.nn.functional.pad(ends, (1, 0))


def _cases(mixture: Mixture, options: Options) -> list[tuple[int, str]]:
    return [case for case in product(_TOKENS, ("even", "skewed")) if options.wants(mixture.name(*case))]


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    for mixture in (one for one in MIXTURES if one.format == "u4" and _cases(one, options)):
        yield Rehearsal(mixture, partial(_rehearse_humming, mixture, options.device))
    for desc in {mixture.descriptor(m) for mixture in MIXTURES for m, _ in _cases(mixture, options)}:
        yield Rehearsal(qp.select(desc, device="sm_90").sku.id, partial(qp.select, desc, device=options.device))


def _rehearse_humming(mixture: Mixture, device: str) -> None:
    operands = _Operands(mixture, device)
    operands.humming([operands.draw(1, "even")])


def measure(section: str, options: Options) -> Iterator[Row]:
    source, copy = torch.empty(2, PAST_CACHE, dtype=torch.uint8, device=options.device)
    bring_clocks_up(options.device)
    bandwidth = 2 * PAST_CACHE / gpu_time([partial(copy.copy_, source)])
    for mixture in filter(lambda one: _cases(one, options), MIXTURES):
        operands = _Operands(mixture, options.device)
        bring_clocks_up(options.device)
        yield from (_row(operands, *case, bandwidth) for case in _cases(mixture, options))


class _Operands:
    def __init__(self, mixture: Mixture, device: str) -> None:
        format, experts, n, k, _ = self.mixture = mixture
        planes = random_planes(format, experts * n, k, torch.bfloat16, device)
        self.dense = decoded(format, **planes).bfloat16().view(experts, n, k)
        planes = {name: one.view(experts, n, -1) for name, one in planes.items()}
        self.stacks = [planes, {name: one.clone() for name, one in planes.items()}]
        self.x = torch.randn(max(_TOKENS), k, dtype=torch.bfloat16, device=device)

    @cached_property
    def _in_humming(self) -> list[Any]:
        return [peers.humming(**planes) for planes in self.stacks]

    def humming(self, draws: list[torch.Tensor]) -> Calls:
        """Sorting and gathering the rows is not counted."""
        order, y = by_expert(draws[0], self.mixture.experts)[0], self.x.new_empty(draws[0].numel(), self.mixture.n)
        rows, bounds = self.x[order // self.mixture.top_k], (by_expert(ids, self.mixture.experts)[1] for ids in draws)
        calls = [
            partial(peers.on_sorted_rows, self._in_humming[turn % 2], rows, one) for turn, one in enumerate(bounds)
        ]
        self.check(y.index_copy(0, order, calls[0]()), draws[0])
        return calls

    def draw(self, m: int, routing: str) -> torch.Tensor:
        return draw_ids(m, self.mixture.experts, self.mixture.top_k, routing, self.x.device)

    def ours(self, plan: qp.Plan, draws: list[torch.Tensor]) -> Calls:
        x, y = self.x[: len(draws[0])], self.x.new_full(plan.operands["output"].shape, torch.nan)
        args = partial(getattr(qp, type(plan).__name__.replace("Plan", "Args")), activation=x, output=y)
        run = partial(plan.run, workspace=x.new_empty(plan.workspace_size, dtype=torch.uint8))
        calls = [partial(run, args(**self.stacks[turn % 2], expert_ids=ids)) for turn, ids in enumerate(draws)]
        calls[0]()
        self.check(y, draws[0])
        return calls

    def check(self, y: torch.Tensor, ids: torch.Tensor) -> None:
        slots = range(0, ids.numel(), ids.numel() // _CHECKED | 1)
        rows = [self.dense[ids.view(-1)[one]].float() @ self.x[one // ids.shape[1]].float() for one in slots]
        check(y.view(ids.numel(), -1)[:: slots.step], torch.stack(rows))

    def grouped_mm(self, draws: list[torch.Tensor]) -> Calls:
        """On dense experts. Sorting and gathering the rows is not counted."""
        rows = self.x[: len(draws[0])].repeat(self.mixture.top_k, 1)
        return [
            partial(torch._grouped_mm, rows, self.dense.mT, by_expert(ids, len(self.dense))[1][1:].clone())
            for ids in draws
        ]

    def one_dense(self, m: int) -> Calls:
        rows = self.x[:m].repeat(self.mixture.top_k, 1)
        return [partial(torch.mm, rows, weight.T) for weight in self.dense[:_DRAWS]]


def _row(operands: _Operands, m: int, routing: str, bandwidth: float) -> Row:
    mixture, notes, draws = operands.mixture, Notes(), [operands.draw(m, routing) for _ in range(_DRAWS)]
    plan = qp.select(mixture.descriptor(m), device=operands.x.device)
    time = notes.attempt("ours", lambda: graph_time(operands.ours(plan, draws), m), ours=True)
    grouped = notes.attempt("torch", lambda: graph_time(operands.grouped_mm(draws), m))
    touched = sum(len(ids.unique()) for ids in draws) / _DRAWS * _expert_bytes(operands.stacks[0])
    of_copy, over_torch = speed_over(touched / bandwidth, time), speed_over(grouped, time)
    over_dense = speed_over(graph_time(operands.one_dense(m), m), time) if m > 256 else None
    targets = [at_least(of_copy, 0.6 if m == 1 else 0.75, "the copy's bandwidth")] * (m <= 64)
    targets += [at_least(over_torch, 1, "grouped_mm")] * (m <= 256) + [at_least(over_dense, 0.7, "dense")] * (m == 4096)
    row = {"case": mixture.name(m, routing), "µs": time, "of copy": of_copy, "over grouped_mm": over_torch}
    if mixture.format == "u4":
        row["over Humming"] = speed_over(notes.attempt("Humming", lambda: graph_time(operands.humming(draws), m)), time)
    row |= {"over one dense GEMM": over_dense, "kernel": plan.sku.id}
    return row | verdict(targets if card(plan.device) == "H100" else [], notes)


def _expert_bytes(planes: Tensors) -> int:
    return sum(one[0].nbytes for one in planes.values())
