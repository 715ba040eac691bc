"""The whole of `PackedExperts`, beside the copy's bandwidth, two dense GEMMs of as many rows, and peers."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

import quantplan.torch as qt
from benchmarks.gemm import peers, targets
from benchmarks.gemm.experts import by_expert, draw_ids
from benchmarks.gemm.formats import random_layer
from benchmarks.gemm.operands import check
from benchmarks.gemm.sweep import graph_time
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, at_least, speed_over, verdict
from benchmarks.timing import PAST_CACHE, Calls, bring_clocks_up, card, gpu_time

Inputs = tuple[Tensor, Tensor, Tensor]  # the tokens, their experts' ids, and their routing weights

_DRAWS = 8  # of the routing, in turn, so that few tokens do not find their experts in the cache
_CALLS = [(m, None) for m in (1, 16, 64, 4096)] + [(4096, "s8")]


class Mixture(NamedTuple):
    format: str
    experts: int
    inner: int
    hidden: int
    top_k: int

    def name(self, m: int, activations: str | None, routing: str) -> str:
        sizes = f"{self.experts} of {self.inner} × {self.hidden} in {self.format}, top {self.top_k}"
        return f"{sizes}, {m} tokens, {routing}" + f", {activations} activations" * bool(activations)

    def layer(self, device: str) -> qt.PackedExperts:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        gate_up, down = (random_layer(self.format, *shape, device, self.experts) for shape in shapes)
        return qt.PackedExperts(gate_up, down)

    def inputs(self, m: int, routing: str, device: str) -> Inputs:
        x = torch.randn(m, self.hidden, dtype=torch.bfloat16, device=device)
        return x, draw_ids(m, self.experts, self.top_k, routing, device), torch.rand(m, self.top_k, device=device)


MIXTURES = Mixture("u4", 128, 768, 2048, 8), Mixture("mxfp4", 32, 2880, 2880, 4), Mixture("u4", 8, 14336, 4096, 2)


def _cases(mixture: Mixture, options: Options) -> list[tuple[int, str | None, str]]:
    cases = ((*call, routing) for call, routing in product(_CALLS, ("even", "skewed")))
    return [case for case in cases if options.wants(mixture.name(*case))]


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    for mixture in MIXTURES:
        for call in {case[:2] for case in _cases(mixture, options)}:
            yield Rehearsal((mixture, call), partial(_rehearse, mixture, *call, options.device))
        if mixture.format == "u4" and _cases(mixture, options):
            yield Rehearsal((mixture, "Humming"), partial(_rehearse_humming, mixture, options.device))


@torch.no_grad()
def _rehearse(mixture: Mixture, m: int, activations: str | None, device: str) -> None:
    qt.quantize_activations(mixture.layer(device), activations, min_tokens=0)(*mixture.inputs(m, "even", device))


def _rehearse_humming(mixture: Mixture, device: str) -> None:
    _humming(_stacks(mixture.layer(device)))([mixture.inputs(1, "even", device)])


def _stacks(layer: qt.PackedExperts) -> list[qt.PackedWeight]:
    return [stack.packed for stack in (layer.gate_up, layer.down) if stack]


def _marlin(stacks: list[qt.PackedWeight]) -> Callable[[list[Inputs]], Calls]:
    layer = peers.marlin_experts(*(stack.planes for stack in stacks))

    def calls(draws: list[Inputs]) -> Calls:
        check(layer(*draws[0])[0], _first_token(stacks, *draws[0]), 2e-2)
        return [partial(layer, *one) for one in draws]

    return calls


def _humming(stacks: list[qt.PackedWeight]) -> Callable[[list[Inputs]], Calls]:
    """Only its two GEMMs are timed: not sorting and gathering the rows, the activation, or the sum."""
    gate_up, down = (partial(peers.on_sorted_rows, peers.humming(**stack.planes)) for stack in stacks)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], object]:
        order, bounds = by_expert(ids, stacks[0].shape[0])
        gate, up = gate_up(rows := x[order // ids.shape[1]], bounds).chunk(2, 1)
        outputs = down(inner := silu(gate) * up, bounds)[order.argsort()[: ids.shape[1]]]
        check(weights[0] @ outputs.float(), _first_token(stacks, x, ids, weights), 2e-2)
        return lambda: (gate_up(rows, bounds), down(inner, bounds))

    return lambda draws: [call(*one) for one in draws]


def measure(section: str, options: Options) -> Iterator[Row]:
    source, copy = torch.empty(2, PAST_CACHE, dtype=torch.uint8, device=options.device)
    bring_clocks_up(options.device)
    bandwidth = 2 * PAST_CACHE / gpu_time([partial(copy.copy_, source)])
    for mixture in filter(lambda one: _cases(one, options), MIXTURES):
        layer = mixture.layer(options.device)
        rivals = {"Marlin": _marlin, "Humming's GEMMs": _humming} if mixture.format == "u4" else {}
        made = {name: cache(partial(make, _stacks(layer))) for name, make in rivals.items()}
        bring_clocks_up(options.device)
        yield from (_row(mixture, layer, made, *case, bandwidth) for case in _cases(mixture, options))


@torch.no_grad()
def _row(
    mixture: Mixture,
    layer: qt.PackedExperts,
    rivals: dict[str, Any],
    m: int,
    activations: str | None,
    routing: str,
    bandwidth: float,
) -> Row:
    stacks, notes = _stacks(layer), Notes()
    draws = [mixture.inputs(m, routing, str(stacks[0].device)) for _ in range(_DRAWS if m <= 64 else 2)]

    def ours() -> float:
        qt.quantize_activations(layer, activations, min_tokens=0)
        check(layer(*draws[0])[0], _first_token(stacks, *draws[0]), 8e-2 if activations else 2e-2)
        return graph_time([partial(layer, *one) for one in draws], m)

    time = notes.attempt("ours", ours, ours=True)
    if m <= 64:
        touched = sum(len(ids.unique()) for _, ids, _ in draws) / len(draws) / mixture.experts
        heading, of, reference = (
            "of copy",
            "the copy's bandwidth",
            touched * sum(one.nbytes for one in stacks) / bandwidth,
        )
    else:
        weights = [stack.expert(0).dequantize(torch.bfloat16) for stack in stacks]
        calls = [partial(linear, one.new_empty(m * mixture.top_k, one.shape[1]).normal_(), one) for one in weights]
        heading, of, reference = "over two dense GEMMs", "dense", 2 * graph_time(calls, m)
    row = {"case": mixture.name(m, activations, routing), "µs": time, heading: speed_over(reference, time)}
    for name, rival in rivals.items():
        row[f"over {name}"] = speed_over(notes.attempt(name, lambda rival=rival: graph_time(rival()(draws), m)), time)
    least = targets.mixture(card(stacks[0].device.type), m, activations, routing)
    return row | verdict([at_least(row[heading], least, of)] if least else [], notes)


def _first_token(stacks: list[qt.PackedWeight], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def of_expert(number: int) -> Tensor:
        gate_up, down = (stack.expert(number).dequantize(torch.float32) for stack in stacks)
        gate, up = (gate_up @ x[0].float()).chunk(2)
        return down @ (silu(gate) * up)

    return weights[0] @ torch.stack([*map(of_expert, ids[0].tolist())])
