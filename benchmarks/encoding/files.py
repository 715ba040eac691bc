"""Whole models by `quantplan quantize` and by `llama-quantize`: size, time, and divergence from the model of floats.

llama.cpp's programs must be on the path. The text is Python's manual, of which importance and scores get a half each.
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from benchmarks.rows import Notes, Options, Row, Target, verdict
from quantplan.cli.quantize.mixtures import MIXTURES
from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.threads import thread_count

_WINDOW, _OBSERVED, _SCORED = 256, 32, 16  # tokens, and two counts of windows


def measure(section: str, options: Options) -> Iterator[Row]:
    if not options.models:
        yield {"case": "every mixture"} | verdict([]) | {"notes": "not measured: it needs --model"}
    for model in options.models:
        with TemporaryDirectory() as folder:
            yield from _of_model(model, Path(folder), options)


def _run(*command: object) -> str:
    return subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=True).stdout


def _seconds(*command: object) -> float:
    start = time.perf_counter()
    _run(*command)
    return time.perf_counter() - start


def _of_model(model: Path, folder: Path, options: Options) -> Iterator[Row]:
    names = "observed.txt", "scored.txt", "imatrix.gguf", "logits", "ours.gguf", "theirs.gguf"
    observed, scored, imatrix, logits, ours, theirs = (folder / name for name in names)
    for half, file in enumerate((observed, scored)):
        file.write_text("\n".join(topics[name][:1200] for name in sorted(topics)[half::2]), "utf-8")
    running = "--ctx-size", _WINDOW, "--threads", thread_count()
    _run("llama-imatrix", "-m", model, "-f", observed, "-o", imatrix, "--chunks", _OBSERVED, "--no-ppl", *running)
    scoring = "llama-perplexity", *running, "--chunks", _SCORED, "--kl-divergence-base", logits
    _run(*scoring, "-m", model, "-f", scored)

    def divergence(file: Path) -> tuple[float, float]:
        found = re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", _run(*scoring, "-m", file, "--kl-divergence"))
        return float(found[1]), float(found[2])

    for mixture, weighted in product(MIXTURES, (False, True)):
        case, notes = f"{model.stem}, {mixture}" + ", with importance" * weighted, Notes()
        if not options.wants(case) or (mixture == "IQ2_M" and not weighted):  # which llama-quantize refuses
            continue
        command = sys.executable, "-m", "quantplan", "quantize", model, ours, "--device", options.device
        seconds = _seconds(*command, "--format", mixture, *("--importance", imatrix) * weighted)
        their_seconds = _seconds("llama-quantize", *("--imatrix", imatrix) * weighted, model, theirs, mixture)
        kinds = [{name: one.kind for name, one in GgufModel(str(file)).tensors.items()} for file in (ours, theirs)]
        notes.faults += ["other formats than llama-quantize's"] * (kinds[0] != kinds[1])
        (kl, spread), (their_kl, their_spread) = divergence(ours), divergence(theirs)
        row = {
            "case": case,
            "MiB": f"{ours.stat().st_size / 2**20:.1f}",
            "s": seconds,
            "KL": f"{kl:.4f} ± {spread:.4f}",
        }
        row |= {"their MiB": f"{theirs.stat().st_size / 2**20:.1f}", "their s": their_seconds}
        row |= {"their KL": f"{their_kl:.4f} ± {their_spread:.4f}", "of their KL": kl / their_kl}
        yield row | verdict([Target("llama-quantize's KL", kl <= their_kl)], notes)
