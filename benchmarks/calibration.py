"""`calibrate` on Llama-8B's sizes with random weights, to u4 in groups of 128, from 128 × 2048 tokens.

The model lies in the host's memory, as a user's does. Only the case with all 32 blocks is held to the target. The two
short ones project its time, and show whether the card's peak memory grows with the number of blocks.
"""

import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.rows import Options, Row, Target, verdict
from benchmarks.sizes import LLAMA_8B

_SAMPLES, _LENGTH, _MOST_SECONDS = 128, 2048, 90
_WHOLE = LLAMA_8B["num_hidden_layers"]


def measure(section: str, options: Options) -> Iterator[Row]:
    ids = torch.randint(LLAMA_8B["vocab_size"], (_SAMPLES, _LENGTH), generator=torch.Generator().manual_seed(0))
    _calibrate(_llama(1, options.device), ids[:8], options.device)  # it compiles the kernels
    first = None
    for blocks in (count for count in (2, 6, _WHOLE) if options.wants(f"{count} blocks")):
        dense = _llama(blocks, options.device)
        torch.cuda.reset_peak_memory_stats()
        seconds, peak = _calibrate(dense, ids, options.device), torch.cuda.max_memory_allocated() / 2**30
        targets, projected = [Target(f"{_MOST_SECONDS} s", seconds <= _MOST_SECONDS)] * (blocks == _WHOLE), None
        if first:
            few, few_seconds, few_peak = first
            targets.append(Target(f"the peak of {few} blocks", peak <= few_peak * 1.01))
            if blocks < _WHOLE:
                projected = seconds + (seconds - few_seconds) / (blocks - few) * (_WHOLE - blocks)
        first = first or (blocks, seconds, peak)
        row = {"case": f"{blocks} blocks", "s": seconds, f"s for {_WHOLE}, projected": projected, "peak GiB": peak}
        yield row | verdict(targets)


def _llama(blocks: int, device: str) -> Any:
    """Its weights are drawn on the card, which is far quicker."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        config = LlamaConfig(**LLAMA_8B | {"num_hidden_layers": blocks})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().cpu()


def _calibrate(dense: Any, ids: torch.Tensor, device: str) -> float:
    """Return the seconds that it takes. A result that does not resemble the dense weights is an error."""
    from quantplan.transformers import QuantplanConfig, calibrate

    start = time.perf_counter()
    model = calibrate(dense, QuantplanConfig("w4a16"), ids, device=device)
    seconds = time.perf_counter() - start
    ours, true = (one.model.layers[-1].mlp.down_proj.weight.detach().float() for one in (model, dense))
    if not (error := float((ours - true).norm() / true.norm())) < 0.3:
        raise ArithmeticError(f"a wrong result: the last layer's weights are off by {error:.2f}")
    return seconds
