"""The linear layers of one decoding step of a model the size of Llama 8B, under a CUDA graph: dense against NF4."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import quantplan.torch as qt
from benchmarks.timing import gpu_time

WIDTH, KEY_WIDTH, HIDDEN, LAYERS = 4096, 1024, 14336, 32


class Layer(nn.Module):
    """Attention itself and the norms have no weights to speak of, and are left out."""

    def __init__(self) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, dtype=torch.bfloat16, device="cuda")
        self.qkv, self.out = linear(WIDTH, WIDTH + 2 * KEY_WIDTH), linear(WIDTH, WIDTH)
        self.up_and_gate, self.down = linear(WIDTH, 2 * HIDDEN), linear(HIDDEN, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.out(self.qkv(x)[:, :WIDTH])
        return x + self.down(qt.gated_activation(self.up_and_gate(x), kind="swiglu"))


@torch.no_grad()
def measure() -> Iterator[dict[str, Any]]:
    """Four layers outgrow the cache, so they stand for all of them."""
    dense = nn.Sequential(*(Layer() for _ in range(4)))
    packed = qt.swap_linears(copy.deepcopy(dense))
    for tokens in (1, 16):
        x = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device="cuda")
        if not (packed(x) - dense(x)).norm() < 0.2 * dense(x).norm():
            raise AssertionError("the NF4 layers are wrong")
        times = [gpu_time([partial(model, x)]) * LAYERS / len(model) for model in (dense, packed)]
        yield {"tokens": tokens, "dense": times[0], "time": times[1]}
