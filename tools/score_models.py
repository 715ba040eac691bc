"""A real model's size and perplexity in each of our formats, and in other tools' checkpoints beside those tools' own.

The text is some of Python's manual. A tool is needed only if it is named.
"""

import argparse
from contextlib import chdir
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantplan.transformers import QuantplanConfig, load
from tools import makers

MODEL, WINDOW, WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 8
MAKERS = {
    "GPTQ": partial(makers.by_auto_round, format="auto_gptq", group_size=64, sym=True),
    "AWQ": partial(makers.by_auto_round, format="auto_awq", group_size=64, sym=False),
    "W8A8": partial(makers.by_llm_compressor, scheme="W8A8"),
    "NF4": partial(makers.by_bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
}


@torch.no_grad()
def perplexity(model: Any) -> str:
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"] + topics["objects"], return_tensors="pt")
    windows = tokens.input_ids[0].unfold(0, WINDOW, WINDOW)[:WINDOWS, None]
    return f"{torch.stack([model(one, labels=one).loss for one in windows]).mean().exp():.3f}"


def report(name: str, ours: Any, *theirs: Any) -> None:
    size = sum(one.nbytes for one in {*ours.parameters(), *ours.buffers()}) / 2**20
    print("|", " | ".join([name, f"{size:.0f}", *map(perplexity, (ours, *theirs))]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=[], help="of QuantplanConfig, or dense")
    parser.add_argument("--makers", nargs="+", default=[], choices=MAKERS)
    parser.add_argument("--gguf", type=Path, metavar="FILE")
    options, opened = parser.parse_args(), partial(load, dtype=torch.float32)
    dense = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    for format in options.formats:
        report(format, opened(dense, quantization_config=None if format == "dense" else QuantplanConfig(format)))
    for name in options.makers:
        with TemporaryDirectory() as scratch, chdir(scratch):  # the tools leave files behind
            theirs = MAKERS[name](dense, written := Path(scratch, "written"))
            report(name, opened(written), theirs)
    if file := options.gguf:
        theirs = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
        report(file.stem, opened(file), theirs)


if __name__ == "__main__":
    main()
