"""Which GEMMs each section times, beside what, and against which targets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import geometric_mean

import torch

import quantplan as qp
from benchmarks.gemm import ggml, peers, targets
from benchmarks.gemm.operands import Packed, rehearse_backward
from benchmarks.gemm.points import MICROSCALED, Point
from benchmarks.gemm.sweep import DENSE, OURS, Contender, Timed, sweep
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Options, Row, Target, at_least, speed_over, verdict
from benchmarks.timing import card

FOUR_BIT = "NF4", "Q4_0", "Q4_K", "u4", *MICROSCALED
ON_A_CPU = "Q4_0", "Q8_0", "Q4_K", "Q6_K"
UP, DOWN = (14336, 4096), (4096, 14336)  # n and k
SHAPES = UP, DOWN, (28672, 8192), (17408, 5120)
SQUARE = 4096, 4096  # too small for the targets: a launch takes half as long as its weights take to fetch
MORE_UNEVEN = (18944, 3584), (5120, 13824)  # 148 and 40 tiles of 128 rows, where an H100 has 132 SMs
TOKENS = 1, 4, 8, 13, 16, 24, 32, 48, 64, 96, 128, 160, 256, 384, 512, 1000, 2048
_LEVEL_WITH = "Marlin", "Humming", "GemLite"


def _grid(formats: Iterable[str], element: str, tokens: Iterable[int], *shapes: tuple[int, int]) -> list[Point]:
    return [Point(format, element, m, *shape) for shape in shapes for m in tokens for format in formats]


def _all_but(formats: tuple[str, ...]) -> list[str]:
    return [format for format in ("NF4", *map(str, qp.GgufBlockFormat)) if format not in formats]


POINTS = {
    "gemm-bf16": _grid(FOUR_BIT, "bf16", TOKENS, *SHAPES),
    "gemm-f16": _grid(FOUR_BIT, "f16", (1, 16, 64, 128, 256, 2048), *SHAPES),
    "gemm-shapes": _grid(FOUR_BIT, "bf16", (1, 4, 16, 48, 128, 256, 1000, 2048), SQUARE, *MORE_UNEVEN),
    "gemm-formats": _grid(_all_but(FOUR_BIT), "bf16", (1, 16, 64, 256), UP),
    "gemm-f32": _grid(FOUR_BIT, "f32", (1, 4, 16, 32, 64, 2048), UP, DOWN),
    "gemm-backward": _grid(FOUR_BIT, "bf16", (16, 128, 512, 2048), UP, DOWN),
    "gemm-peers": _grid(["u4"], "bf16", (1, 8, 16, 32, 64, 128, 256, 512, 2048), *SHAPES),
    "gemm-cpu": _grid(ON_A_CPU, "f32", (1, 8, 128), UP),
    "gemm-cpu-formats": _grid(_all_but(ON_A_CPU), "f32", (1, 8, 128), SQUARE),
}
_OVER_DENSE: dict[str, Callable[[str, int], float | None]] = {
    **dict.fromkeys(("gemm-bf16", "gemm-f16", "gemm-shapes"), targets.four_bit_shape),
    "gemm-formats": targets.other_formats,
    "gemm-f32": targets.f32_activations,
    "gemm-cpu": lambda card, m: 0.85 if m == 128 else None,
}


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    device, architecture = options.device, "sm_{}{}".format(*torch.cuda.get_device_capability())
    for point in _points(section, options):
        if section == "gemm-backward":
            yield Rehearsal(("backward", point.format, point.m), partial(rehearse_backward, point, device))
        for peer in ("Humming", "GemLite") * (section == "gemm-peers"):
            yield Rehearsal((peer, point.m, point.n), partial(peers.rehearse, peer, point, device))
        yield point.rehearsal(device, architecture)


def measure(section: str, options: Options) -> Iterator[Row]:
    device, backward, every = options.device, section == "gemm-backward", []
    for timed in sweep(_points(section, options), partial(_contenders, section, options), device, backward=backward):
        about = {} if backward or not timed.times[OURS] else {"kernel": timed.point.plan(device).sku.id}
        yield timed.cells() | about | verdict([*_targets(section, timed, card(device))], timed.notes)
        every.append(timed)
    if section in ("gemm-bf16", "gemm-f16"):
        yield from _means(every, card(device))
    if section == "gemm-peers":
        yield from _beside_peers(every, card(device))


def _points(section: str, options: Options) -> list[Point]:
    return [point for point in POINTS[section] if options.wants(point.name)]


def _contenders(section: str, options: Options, point: Point, packed: Packed) -> dict[str, Contender]:
    def ours() -> Contender:
        return Contender(lambda: packed.forward(point, point.plan(options.device)), ours=True)

    if section == "gemm-backward":
        return {OURS: Contender(partial(packed.backward, point.m), ours=True), "forward": ours()}
    found = {OURS: ours()}
    if section == "gemm-cpu":
        found["s8"] = Contender(partial(packed.with_s8, point.m), ours=True)
        found["ggml"] = Contender(partial(ggml.calls, options.ggml, packed, point.m))
    if section in ("gemm-bf16", "gemm-shapes") and point.format == "NF4":
        found["bitsandbytes"] = Contender(partial(peers.bitsandbytes, packed, point.m))
    if section == "gemm-peers":
        found |= {peer: Contender(partial(peers.on_u4, peer, packed, point.m)) for peer in peers.ON_U4}
    return found


def _targets(section: str, timed: Timed, card: str) -> Iterator[Target]:
    format, _, m, n, k, *_ = timed.point
    if section in _OVER_DENSE and (n, k) != SQUARE and (least := _OVER_DENSE[section](card, m)):
        yield at_least(timed.over(DENSE), least, DENSE)
    if card == "CPU" and format in FOUR_BIT and m == 1:
        yield at_least(timed.over(DENSE), 1, DENSE)
    if "ggml" in timed.times and m <= 8:
        yield at_least(timed.over("ggml"), 0.8, "ggml")
    if "bitsandbytes" in timed.times and m <= 16:
        yield at_least(timed.over("bitsandbytes"), 1, "bitsandbytes")
    if "s8" in timed.times:
        yield at_least(speed_over(timed.times["ggml"], timed.times["s8"]), 1, "ggml with s8")


def _means(every: list[Timed], card: str) -> Iterator[Row]:
    """Over the four shapes, for each format and m that has them all."""
    groups = defaultdict(list)
    for timed in sorted(every, key=lambda timed: FOUR_BIT.index(timed.point.format)):
        if timed.times[OURS]:
            groups[timed.point[:3]].append(timed)
    for (format, element, m), group in groups.items():
        if len(group) < len(SHAPES):
            continue
        mean, worst = _mean_speed(group, OURS), min(group, key=lambda timed: timed.over(DENSE))
        row = {"table": "means", "case": f"{format} in {element}", "m": m, "mean": mean, "worst": worst.over(DENSE)}
        row["worst shape"] = f"{worst.point.n} × {worst.point.k}"
        row |= {peer: _mean_speed(group, peer) for peer in worst.times if peer not in (OURS, DENSE)}
        least, floor = targets.four_bit_mean(card, m), targets.four_bit_shape(card, m)
        wanted = [at_least(mean, least, DENSE), at_least(worst.over(DENSE), floor, "at worst")] if least else []
        yield row | verdict(wanted)


def _beside_peers(every: list[Timed], card: str) -> Iterator[Row]:
    """Our speed over each one's, as the mean over the shapes where it ran."""
    for m in sorted({timed.point.m for timed in every}):
        group = [timed for timed in every if timed.point.m == m]
        ratios = {name: [*filter(None, (timed.over(name) for timed in group))] for name in (DENSE, *peers.ON_U4)}
        over = {name: geometric_mean(each) if each else None for name, each in ratios.items()}
        row = {"table": "means", "case": "u4 in bf16", "m": m} | {f"over {name}": one for name, one in over.items()}
        yield row | verdict([at_least(over[peer], 1, peer) for peer in _LEVEL_WITH if card == "H100"])


def _mean_speed(group: list[Timed], name: str) -> float | None:
    if not all(timed.times[name] for timed in group):
        return None
    return geometric_mean(timed.times[DENSE] / timed.times[name] for timed in group)
