"""The section `vllm`, whose `--cases` are the names of engines.

As many engines as the GPU holds start side by side. Then each is timed alone, while the others sleep.
"""

import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

import quantplan.torch as qt
from benchmarks.model import SIZES
from benchmarks.rows import Notes, Options, Row, Target, at_least, speed_over, verdict
from benchmarks.serving.engines import DECODE, ENGINES, MAX_TOKENS, Engine, serve
from benchmarks.timing import card
from quantplan.torch.formats import encoder

WORKLOADS = *DECODE, "prefill"
_START = "start-up"
_PATIENCE = 600  # seconds

# For each workload in turn, u4's targets. Other formats should have a share of them.
_OVER_DENSE = {"H100": (2.15, 1.75, 1.17, 0.96), "H200": (1.7, 1.5, 1.02, 0.97)}
_OVER_PEERS = 1.12, 1.1, None, None
_WITH_S8 = {"H100": (2.15, 1.75, 1.4, 1.35), "H200": (1.7, 1.5, 1.25, 1.35)}
_OVER_PEERS_WITH_S8 = 1.12, 1.1, 1.2, 1.35
_SHARE = 0.88


def measure(section: str, options: Options) -> Iterator[Row]:
    engines = {name: engine for name, engine in ENGINES.items() if options.wants(name)}
    notes = {name: Notes() for name in engines}
    if not find_spec("vllm"):
        absent = Notes()
        absent.gaps.append("not measured: vLLM is not installed")
        yield {"case": "vLLM"} | verdict([], absent)
        return
    _compile_kernels([one for one in engines.values() if one.options is not None], options.device)
    figures: dict[str, dict[str, float]] = {}
    for wave in _waves(engines, torch.cuda.mem_get_info()[0]):
        figures |= _run(wave, notes)
    yield from rows(figures, notes, card(options.device))


def _compile_kernels(engines: list[Engine], device: str) -> None:
    """Fill the kernel cache, as the target for start-up assumes."""
    hidden, inner = SIZES["hidden_size"], SIZES["intermediate_size"]
    qkv = hidden + 2 * hidden * SIZES["num_key_value_heads"] // SIZES["num_attention_heads"]
    shapes = (hidden, qkv), (hidden, hidden), (hidden, 2 * inner), (inner, hidden)
    dense = [nn.Linear(*shape, bias=False, device=device, dtype=torch.bfloat16) for shape in shapes]
    formats = [(engine.options or {}).get("format") for engine in engines]
    encoders = [encoder(name) if name else encoder("w4a16", mode="symmetric") for name in formats]
    blocks = (nn.ModuleList(map(encode, dense)) for encode in encoders)
    codes = ((engine.options or {}).get("activations") for engine in engines)
    qt.warm(nn.ModuleList(map(qt.quantize_activations, blocks, codes)), MAX_TOKENS, backward=False)
    del dense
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
        processes.append(context.Process(target=serve, args=(engine, SIZES, theirs)))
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

    for number, workload in enumerate(WORKLOADS):
        peer = max(filter(None, (figure(name, workload) for name in ("Marlin", "Machete"))), default=None)
        for name in notes:
            speed = figure(name, workload)
            over_dense, over_peers = speed_over(speed, figure("dense", workload)), speed_over(speed, peer)
            row = {"tokens/s": speed, "over dense": over_dense, "over Marlin and Machete": over_peers}
            wanted, share = [], 1 if name.startswith("u4") else _SHARE
            over = (_WITH_S8, _OVER_PEERS_WITH_S8) if name.endswith("s8") else (_OVER_DENSE, _OVER_PEERS)
            if ENGINES[name].options is not None and gpu in _OVER_DENSE:
                wanted.append(at_least(over_dense, share * over[0][gpu][number], "dense"))
                if least := over[1][number]:
                    wanted.append(at_least(over_peers, share * least, "Marlin and Machete"))
            yield {"case": f"{workload}, {name}"} | row | verdict(wanted, notes[name])
    for name in figures:
        ratio = speed_over(figure(name, _START), figure("Machete", _START))
        wanted = [Target("1.15× Machete's time", ratio and ratio <= 1.15)] if name == "u4" else []
        row = {"table": _START, "case": name, "seconds": figure(name, _START), "over Machete's": ratio}
        yield row | verdict(wanted)
