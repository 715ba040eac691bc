"""The section `vllm`, whose `--cases` are the names of engines.

As many engines as the GPU holds start side by side. Then each is timed alone, while the others sleep.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

import quantplan.torch as qt
from benchmarks.rows import Notes, Options, Row, Target, at_least, speed_over, verdict
from benchmarks.serving.engines import DECODE, ENGINES, MAX_TOKENS, Engine, serve
from benchmarks.sizes import LLAMA_8B
from benchmarks.timing import card
from quantplan.torch.formats import encoder
from quantplan.torch.nn.warming import warm_layers

WORKLOADS = *DECODE, "prefill"
_START = "start-up"
_PATIENCE = 600  # seconds

# For each workload in turn, u4's targets. Other formats should have a share of them.
_OVER_DENSE = {"H100": (2.15, 1.75, 1.17, 0.96), "H200": (1.7, 1.5, 1.02, 0.97)}
_OVER_PEERS = 1.12, 1.1, None, None
_WITH_S8 = {"H100": (2.15, 1.75, 1.4, 1.35), "H200": (1.7, 1.5, 1.25, 1.35)}
_OVER_PEERS_WITH_S8 = 1.12, 1.1, 1.2, 1.35
_SHARE = 0.88
_MOE_OVER_PEERS = 1.15, 1.15, None, 1.15  # vLLM's own experts are Marlin's, whichever kernel has the other layers


def measure(section: str, options: Options) -> Iterator[Row]:
    engines = {name: engine for name, engine in ENGINES.items() if options.wants(name)}
    notes = {name: Notes() for name in engines}
    if not find_spec("vllm"):
        absent = Notes()
        absent.gaps.append("not measured: vLLM is not installed")
        yield {"case": "vLLM"} | verdict([], absent)
        return
    _compile_kernels([one for one in engines.values() if one.options is not None and not one.is_moe], options.device)
    figures: dict[str, dict[str, float]] = {}
    for wave in _waves(engines, torch.cuda.mem_get_info()[0]):
        figures |= _run(wave, notes)
    yield from rows(figures, notes, card(options.device))


def _compile_kernels(engines: list[Engine], device: str) -> None:
    """Fill the kernel cache, as the target for start-up assumes."""
    hidden, inner = LLAMA_8B["hidden_size"], LLAMA_8B["intermediate_size"]
    qkv = hidden + 2 * hidden * LLAMA_8B["num_key_value_heads"] // LLAMA_8B["num_attention_heads"]
    shapes = (hidden, qkv), (hidden, hidden), (hidden, 2 * inner), (inner, hidden)
    dense = [nn.Linear(*shape, bias=False, device=device, dtype=torch.bfloat16) for shape in shapes]
    formats = [(engine.options or {}).get("format") for engine in engines]
    encoders = [encoder(name) if name else encoder("w4a16", mode="symmetric") for name in formats]
    blocks = (nn.ModuleList(map(encode, dense)) for encode in encoders)
    codes = ((engine.options or {}).get("activations") for engine in engines)
    model = nn.ModuleList(map(qt.quantize_activations, blocks, codes))
    gates = {2 * inner: {"gated": "swiglu", "gate": "first"}}
    warm_layers(model, MAX_TOKENS, False, lambda layer: {"constant_weight": True, **gates.get(layer.out_features, {})})
    del dense, model
    torch.cuda.empty_cache()


def _waves(engines: dict[str, Engine], memory: int) -> Iterator[dict[str, Engine]]:
    wave: dict[str, Engine] = {}
    for name, engine in engines.items():
        if wave and sum(one.memory for one in (*wave.values(), engine)) > memory:
            yield wave
            wave = {}
        wave[name] = engine
    yield wave


def _run(engines: dict[str, Engine], notes: dict[str, Notes]) -> dict[str, dict[str, float]]:
    context, children, processes = get_context("spawn"), {}, []
    for name, engine in engines.items():
        children[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(engine, theirs)))
        processes[-1].start()
        theirs.close()

    def answer(name: str) -> Any:
        return notes[name].attempt(name, partial(_receive, children[name]), ours=engines[name].options is not None)

    try:
        figures = {name: {_START: seconds} for name in engines if (seconds := answer(name))}
        for name, own in figures.items():
            children[name].send("go")
            own |= answer(name) or {}
            print(f"figures of {name}: {', '.join(f'{what} {one:.0f}' for what, one in own.items())}", file=sys.stderr)
        return figures
    finally:
        for process in processes:
            process.join(10)
            process.kill()
            process.join()


def _receive(child: Connection) -> Any:
    if not child.poll(_PATIENCE):
        raise TimeoutError(f"no answer in {_PATIENCE} s")
    if isinstance(answer := child.recv(), Exception):
        raise answer
    return answer


def rows(figures: dict[str, dict[str, float]], notes: dict[str, Notes], gpu: str) -> Iterator[Row]:
    def figure(name: str, what: str) -> float | None:
        return figures.get(name, {}).get(what)

    for (number, workload), name in product(enumerate(WORKLOADS), notes):
        engine, speed = ENGINES[name], figure(name, workload)
        peers = [other for other, one in ENGINES.items() if one.kernel and one.is_moe == engine.is_moe]
        best_peer = max(filter(None, (figure(peer, workload) for peer in peers)), default=None)
        over = {
            "dense": None if engine.is_moe else speed_over(speed, figure("dense", workload)),
            "vLLM's own": speed_over(speed, best_peer),
        }
        least = (one and one[number] for one in _targets(name, gpu))
        wanted = [at_least(over[rival], one, rival) for rival, one in zip(over, least, strict=True) if one]
        row = {"case": f"{workload}, {name}", "tokens/s": speed} | {f"over {rival}": over[rival] for rival in over}
        yield row | ({"table": "moe"} if engine.is_moe else {}) | verdict(wanted, notes[name])
    for name in (name for name in figures if not ENGINES[name].is_moe):
        ratio = speed_over(figure(name, _START), figure("Machete", _START))
        wanted = [Target("1.15× Machete's time", ratio and ratio <= 1.15)] if name == "u4" else []
        row = {"table": _START, "case": name, "seconds": figure(name, _START), "over Machete's": ratio}
        yield row | verdict(wanted)


def _targets(name: str, gpu: str) -> list[Sequence[float | None] | None]:
    """Return an engine's least speed in each workload, over dense and over vLLM's own kernels."""
    if ENGINES[name].options is None or gpu not in _OVER_DENSE:
        return [None, None]
    if ENGINES[name].is_moe:
        return [None, _MOE_OVER_PEERS]
    targets = (_WITH_S8[gpu], _OVER_PEERS_WITH_S8) if name.endswith("s8") else (_OVER_DENSE[gpu], _OVER_PEERS)
    share = 1 if name.startswith("u4") else _SHARE
    return [[one and share * one for one in each] for each in targets]
