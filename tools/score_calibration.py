"""The table of docs/calibration.md: a real model's size and KL divergence in each format, with and without calibration.

The calibration is on 32 × 256 tokens of the given text, and the measurement on 16 × 256 of Python's manual. Peers get
the same tokens: llm-compressor, if it is asked for, and llama.cpp, whose programs `--gguf` needs on the path. What they
write is kept in the working folder, and used again.
"""

import argparse
import subprocess
from contextlib import chdir, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoTokenizer

from quantplan import cli
from quantplan.transformers import QuantplanConfig, compare, load
from quantplan.transformers.calibrating import matrices_of, rounded
from quantplan.transformers.solving import solve_by_block
from tools.score_models import MODEL

LENGTH, SAMPLES, MEASURED = 256, 32, 16
CONFIGS = {
    "w4a16": QuantplanConfig("w4a16", group_size=64),
    **{name: QuantplanConfig(name) for name in ("nf4", "nvfp4", "mxfp4", "w8a16", "w8a8", "fp8", "mxfp8")},
}


def spread(tokenizer: Any, text: str, count: int) -> Tensor:
    """Return so many rows of token ids, from all over a text."""
    rows = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].unfold(0, LENGTH, LENGTH)
    return rows[torch.arange(count) * len(rows) // count]


def by_llm_compressor(dense: Path, ids: Tensor, folder: Path) -> None:
    """Its GPTQ with its default settings, to u4 in groups of 64."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM

    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    oneshot(
        model=(model := AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)),
        processor=AutoTokenizer.from_pretrained(dense),
        dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
        recipe=GPTQModifier(config_groups={"g": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]),
        num_calibration_samples=len(ids),
        max_seq_length=LENGTH,
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(folder, save_compressed=True)


def gguf_files(source: Path, format: str, text: Path) -> list[Path]:
    """Return ours without and with calibration, and llama.cpp's with an importance matrix."""

    def run(*command: object) -> None:
        subprocess.run([*map(str, command)], check=True, capture_output=True)

    plain, ours, theirs = (Path(f"{format}-{maker}.gguf") for maker in ("plain", "calibrated", "llama.cpp"))
    for file, options in (plain, ()), (ours, ("--calibration", text, "--samples", SAMPLES, "--length", LENGTH)):
        with redirect_stdout(StringIO()):
            if status := cli.main([*map(str, ("quantize", source, file, "--format", format, *options))]):
                raise SystemExit(status)
    if not (importance := Path("imatrix.gguf")).exists():
        threads = torch.get_num_threads()
        run(
            "llama-imatrix",
            "-m",
            source,
            "-f",
            text,
            "-c",
            LENGTH,
            "--chunks",
            SAMPLES,
            "-t",
            threads,
            "--no-ppl",
            "-o",
            importance,
        )
    if not theirs.exists():
        run("llama-quantize", "--imatrix", importance, source, theirs, format, torch.get_num_threads())
    return [plain, ours, theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on, in UTF-8")
    parser.add_argument("folder", type=Path, help="to work in")
    parser.add_argument("--formats", nargs="*", default=[*CONFIGS], choices=CONFIGS)
    parser.add_argument("--llm-compressor", action="store_true")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="the same model, in F16")
    parser.add_argument("--mixtures", nargs="+", default=["Q4_K_M", "IQ4_XS"])
    options = parser.parse_args()
    files = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    tokenizer, text = AutoTokenizer.from_pretrained(files), options.text.read_text("utf-8")
    ids, measured = spread(tokenizer, text, SAMPLES), spread(tokenizer, "\n".join(topics.values()), MEASURED)
    dense, reference = (load(files, dtype=torch.float32) for _ in range(2))
    remembered = cache(lambda row, forward=reference.forward: forward(torch.tensor([row]), use_cache=False))
    reference.forward = lambda row, **_: remembered(tuple(row[0].tolist()))

    def report(name: str, size: int, *models: Any) -> None:
        divergences = (f"{compare(one, reference, measured).kl:.4f}" for one in models)
        print("|", " | ".join([name, f"{size / 2**20:.0f}", *divergences]), "|", flush=True)

    print("| Format | MiB | Rounded to nearest | Calibrated | Peer |", flush=True)
    source = options.gguf and options.gguf.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    with chdir(options.folder):
        models = {name: rounded(dense, CONFIGS[name]) for name in options.formats}
        if matrices := [one for name, model in models.items() for one in matrices_of(dense, model, CONFIGS[name])]:
            solve_by_block(dense, matrices, [*ids], torch.device("cpu"))  # as `calibrate`, but in one pass for all
        for name, model in models.items():
            if (has_peer := options.llm_compressor and name == "w4a16") and not Path("llm-compressor").exists():
                by_llm_compressor(files, ids, Path("llm-compressor"))
            peers = [load("llm-compressor", dtype=torch.float32)] if has_peer else []
            size = sum(one.nbytes for one in load(files, quantization_config=CONFIGS[name]).buffers())  # in bf16
            report(
                name,
                size + 2 * sum(one.numel() for one in model.parameters()),
                rounded(dense, CONFIGS[name]),
                model,
                *peers,
            )
        (same := Path("calibration.txt")).write_text(tokenizer.decode(ids.flatten()) + text, "utf-8")
        for format in options.mixtures if source else ():
            written = gguf_files(source, format, same)
            report(format, written[1].stat().st_size, *map(load, written))


if __name__ == "__main__":
    main()
