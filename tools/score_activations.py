"""What 8-bit activations cost a real model: its KL divergence from the dense one, and the loss of a short LoRA run.

The divergence is on 8 × 256 tokens of Python's manual. The adapter trains for 24 steps of 256 other tokens, and its
loss is on those first ones.
"""

from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoTokenizer

from quantplan.torch import quantize_activations
from quantplan.transformers import QuantplanConfig, compare, load
from tools.score_calibration import spread
from tools.score_models import MODEL

CONFIGS = {
    "u4": QuantplanConfig("w4a16", group_size=64),
    **{name: QuantplanConfig(name) for name in ("nf4", "Q4_0", "mxfp4")},
}
MEASURED, STEPS = 8, 24


def loss_after_training(model: Any, train: Tensor, measured: Tensor) -> float:
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], 1e-3)
    for row in train.split(1):
        adapted(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(torch.stack([adapted(row, labels=row).loss for row in measured.split(1)]).mean())


def main() -> None:
    rows = spread(AutoTokenizer.from_pretrained(MODEL), "\n".join(topics.values()), MEASURED + STEPS)
    is_measured = torch.arange(len(rows)) % (len(rows) // MEASURED) == 0
    dense, measured = load(MODEL, dtype=torch.float32), rows[is_measured]
    for name, config in CONFIGS.items():
        model = load(MODEL, dtype=torch.float32, quantization_config=config)
        for codes in None, "s8", *["fp8e4m3"] * (name == "u4"):
            divergence = compare(quantize_activations(model, codes, min_tokens=0), dense, measured).kl
            print(f"{name} with {codes or 'float'} activations: KL {divergence:.3f}", flush=True)
    for codes in None, "s8":
        model = quantize_activations(
            load(MODEL, dtype=torch.float32, quantization_config=CONFIGS["u4"]), codes, backward=True
        )
        loss = loss_after_training(model, rows[~is_measured], measured)
        print(f"u4 with {codes or 'float'} activations and gradients: loss {loss:.3f} after LoRA", flush=True)


if __name__ == "__main__":
    main()
