"""Fine-tune a quantized language model with LoRA. Its weights stay packed, and only the adapter trains."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.progress import track
from transformers import AutoTokenizer

import quantplan as qp
from quantplan.transformers import QuantplanConfig, load

WINDOW, HELD_OUT = 128, 4  # tokens; and the windows that are scored and never trained on


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return float(model.eval()(input_ids=windows, labels=windows).loss.exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("--format", help="quantize a dense model while it loads, such as to nf4 or w4a16")
    parser.add_argument("--text", type=Path, help="UTF-8 text to learn; by default, some of Python's manual")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the adapter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else topics["specialnames"]
        config, dtype = options.format and QuantplanConfig(options.format), {"cpu": "float32"}.get(options.device)
        model = load(options.model, device=options.device, dtype=dtype, quantization_config=config)
        tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    except (qp.QuantPlanError, OSError, ValueError) as error:
        parser.error(" ".join(str(error).split()))
    if len(tokens) < (HELD_OUT + 1) * WINDOW:
        parser.error(f"--text needs at least {(HELD_OUT + 1) * WINDOW} tokens")
    torch.manual_seed(0)
    windows = tokens.unfold(0, WINDOW, WINDOW).to(model.device)
    windows = windows[torch.randperm(len(windows))]
    held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]

    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-3)
    before = perplexity(model, held_out)
    model.train()
    for step in track(range(options.steps), "Training", console=Console(stderr=True)):
        batch = training[step % len(training)][None]
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"Perplexity on held-out text: {before:.2f} before, {perplexity(model, held_out):.2f} after.")
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
