"""Swap a language model's linear layers for NF4 and for GGUF Q8_0, and compare its text, perplexity and memory."""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantplan.torch as qt

WINDOW = 256  # tokens
HEAD = "lm_head"  # it shares the embedding's weights, so packing it would only add to them
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{one}" for one in range(torch.cuda.device_count()))]


def with_bitsandbytes(linear: torch.nn.Linear) -> torch.nn.Linear:
    """A dense layer with the values that bitsandbytes' NF4 gives."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    linear.weight.data = dequantize_4bit(*quantize_4bit(linear.weight.data, blocksize=64, quant_type="nf4"))
    return linear


def versions(dense: torch.nn.Module, compare: bool) -> Iterator[tuple[str, torch.nn.Module]]:
    yield "dense", dense
    converters = {"NF4": qt.Nf4Linear.from_linear, "Q8_0": qt.GgufLinear.from_linear}
    for name, convert in (converters | ({"bitsandbytes' NF4 values": with_bitsandbytes} if compare else {})).items():
        yield name, qt.swap_linears(copy.deepcopy(dense), convert, skip=HEAD)


def perplexity(model: torch.nn.Module, windows: torch.Tensor, name: str) -> float:
    losses = [model(one, labels=one).loss for one in track(windows[:, None], name, console=Console(stderr=True))]
    return float(torch.stack(losses).mean().exp())


def mebibytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name"
    )
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--text", type=Path, help="UTF-8 text for the perplexity; by default, some of Python's manual")
    parser.add_argument("--windows", type=int, default=8, help=f"how many stretches of {WINDOW} tokens to score")
    parser.add_argument("--element", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cuda" if "cuda" in DEVICES else "cpu", choices=DEVICES)
    parser.add_argument("--bitsandbytes", action="store_true", help="compare with its NF4")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else topics["execmodel"] + topics["objects"]
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        dense, report = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.element, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(" ".join(str(error).split()))
    if missing := report["missing_keys"]:
        parser.error(f"{options.model} lacks {len(missing)} of its tensors, such as {min(missing)}")
    dense.to(options.device)
    tokens, prompt = (tokenizer(one, return_tensors="pt").to(options.device) for one in (text, options.prompt))
    if options.windows < 1 or tokens.input_ids.numel() < WINDOW:
        parser.error(f"the perplexity needs at least one window of {WINDOW} tokens")
    windows = tokens.input_ids[0].unfold(0, WINDOW, WINDOW)[: options.windows]

    table = Table("Weights", "MiB", "Perplexity", "Continuation")
    for name, model in versions(dense, options.bitsandbytes):
        generated = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.numel() :]
        figures = f"{mebibytes(model):.1f}", f"{perplexity(model, windows, name):.3f}"
        table.add_row(name, *figures, repr(tokenizer.decode(generated)))
    Console(markup=False).print(table)


if __name__ == "__main__":
    main()
