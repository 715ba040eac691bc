"""A decoder block's four GEMMs in a chain, each on weights of its own, as a model's layers call them."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

import quantplan.torch as qt
from benchmarks.gemm import peers, targets
from benchmarks.gemm.choices import BLOCK
from benchmarks.gemm.formats import random_layer
from benchmarks.gemm.operands import check
from benchmarks.gemm.points import Point
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, Target, at_least, speed_over, verdict
from benchmarks.timing import PAST_CACHE, bring_clocks_up, card, gpu_time

Layer = Callable[[torch.Tensor], torch.Tensor]

FOUR_BIT = "u4", "NF4", "Q4_0", "Q4_K", "mxfp4", "nvfp4"
_FEW, _MANY = (1, 8, 16, 32), (64, 128, 256, 512, 2048)
_PEERS = "Marlin", "Humming"
_COPIES = 3  # of the block, which together are past the cache


class Case(NamedTuple):
    format: str
    m: int
    activations: str | None = None
    constant_weight: bool = True
    hidden: int = 4096

    @property
    def name(self) -> str:
        notes = {f"{self.activations} activations": self.activations, "default settings": not self.constant_weight}
        notes[f"hidden size {self.hidden}"] = self.hidden != 4096
        return ", ".join([self.format, f"{self.m} tokens", *filter(notes.get, notes)])

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Those of Llama-8B, with another hidden size in place of its own."""
        return tuple((n, self.hidden) if n != 4096 else (self.hidden, k) for n, k in BLOCK)


CASES = [
    *(Case(format, m) for format in (*FOUR_BIT, "Q6_K", "Q8_0") for m in _FEW),
    *(Case("u4", m, constant_weight=False) for m in (*_FEW, *_MANY)),
    *(
        Case(format, m, hidden=hidden)
        for format, hidden in (("u4", 2560), ("mxfp4", 2880), ("u4", 5376))
        for m in (1, 16)
    ),
    *(Case(format, m, "s8") for format in FOUR_BIT for m in _MANY),
    *(Case("u4", m, "s8") for m in _FEW),
    *(Case("u4", m, "fp8e4m3") for m in _MANY),
    *(Case(format, 2048, "s8") for format in ("Q6_K", "Q8_0", "Q3_K", "IQ4_XS", "IQ2_XS")),
]


def _cases(options: Options) -> list[Case]:
    return [case for case in CASES if options.wants(case.name)]


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    for case in _cases(options):
        for n, k in case.shapes:
            point = Point(case.format, "bf16", case.m, n, k, case.activations, case.constant_weight)
            yield point.rehearsal(options.device, "sm_{}{}".format(*torch.cuda.get_device_capability()))
            if _has_peers(case):
                yield Rehearsal(("Humming", point), partial(peers.rehearse, "Humming", point, options.device))


def _has_peers(case: Case) -> bool:
    return case.format == "u4" and case.hidden == 4096 and (case.constant_weight or case.m in _MANY)


class _Blocks:
    """Some copies of a block in one format."""

    def __init__(self, format: str, shapes: tuple[tuple[int, int], ...], device: str) -> None:
        self.layers = [[random_layer(format, *shape, device) for shape in shapes] for _ in range(_COPIES)]
        self.peers = cache(lambda peer, activations: self._each(partial(self._in_peer, peer, activations)))

    def _each(self, make: Callable[[qt.PackedLinear], Layer]) -> list[list[Layer]]:
        return [[*map(make, block)] for block in self.layers]

    @staticmethod
    def _in_peer(peer: str, activations: str | None, layer: qt.PackedLinear) -> Any:
        return peers.ON_U4[peer](**layer.packed.planes, **{"activations": activations} if activations else {})

    @cached_property
    def values(self) -> list[torch.Tensor]:
        return [layer.dequantize(torch.bfloat16) for layer in self.layers[0]]

    def dense(self) -> list[list[Layer]]:
        return [[partial(torch.nn.functional.linear, weight=weight) for weight in self.values]]

    def ours(self, case: Case) -> list[list[Layer]]:
        def ready(layer: qt.PackedLinear) -> Layer:
            return partial(
                qt.quantize_activations(layer, case.activations, min_tokens=0), constant_weight=case.constant_weight
            )

        return self._each(ready)

    @torch.no_grad()
    def time(self, blocks: list[list[Layer]], case: Case) -> float:
        inputs = [one.new_empty(case.m, one.shape[1]).normal_() for one in self.values]
        for layer, x, weight in zip(blocks[0], inputs, self.values, strict=True):
            check(layer(x), (x @ weight.T).float(), {"s8": 3e-2, "fp8e4m3": 6e-2}.get(str(case.activations), 2e-2))
        calls = [partial(layer, x) for block in blocks for layer, x in zip(block, inputs, strict=True)]
        return len(inputs) * gpu_time(calls, 96 if case.m <= 128 else 12, replays=7)


def measure(section: str, options: Options) -> Iterator[Row]:
    """Few tokens come first: a GEMM of thousands draws enough power to slow whatever is timed next."""
    source, copy = torch.empty(2, PAST_CACHE, dtype=torch.uint8, device=options.device)
    bring_clocks_up(options.device)
    bandwidth, made = 2 * PAST_CACHE / gpu_time([partial(copy.copy_, source)]), cache(_Blocks)
    for case in sorted(_cases(options), key=lambda case: case.m):
        blocks, notes = made(case.format, case.shapes, options.device), Notes()
        dense = blocks.time(blocks.dense(), case)
        time = notes.attempt("ours", partial(blocks.time, blocks.ours(case), case), ours=True)
        reading = sum(layer.packed.nbytes for layer in blocks.layers[0]) / bandwidth
        row = {"case": case.name, "µs": time, "dense µs": dense, "speed over dense": speed_over(dense, time)}
        row["of copy"] = speed_over(reading, time) if case.m in _FEW else None
        for peer in _PEERS[bool(case.activations) :] if _has_peers(case) else ():
            theirs = notes.attempt(
                peer,
                lambda peer=peer, blocks=blocks, case=case: blocks.time(blocks.peers(peer, case.activations), case),
            )
            row[f"over {peer}"] = speed_over(theirs, time)
        yield row | verdict([*_targets(case, row, card(options.device))], notes)


def _targets(case: Case, row: Row, card: str) -> Iterator[Target]:
    if least := targets.block(
        card, case.format, case.m, case.activations, case.constant_weight, case.format in FOUR_BIT
    ):
        yield at_least(row["speed over dense"], least, "dense")
    for peer in (peer for peer in _PEERS if f"over {peer}" in row):
        yield at_least(row[f"over {peer}"], 1.1 if case.m <= 16 and not case.activations else 1, peer)
