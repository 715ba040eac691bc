"""Train one network through int4 weights and int8 activations twice: with our fake quantize, and with torch's."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

import quantplan.torch as qt

Rounding = Callable[[Tensor], Tensor]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{one}" for one in range(torch.cuda.device_count()))]


def by_torch(limit: int) -> Rounding:
    """A symmetric scale for each row."""

    def fake_quantize(x: Tensor) -> Tensor:
        scale = x.detach().abs().amax(1) / x.new_tensor(limit)
        zero_point = torch.zeros_like(scale, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, -limit - 1, limit)

    return fake_quantize


def by_quantplan(quantized: str) -> Rounding:
    return qt.FakeQuantize(kind="per_token", quantized=quantized, division="reciprocal")  # which is torch's rule


def train(round_weight: Rounding, round_activation: Rounding, steps: int, device: str) -> list[float]:
    """The loss at each step, on the way to telling which of ten random directions a point is nearest to."""
    torch.manual_seed(0)
    directions = torch.randn(64, 10, device=device)
    layers = nn.ModuleList([nn.Linear(64, 256), nn.Linear(256, 10)]).to(device)
    optimizer, losses = torch.optim.AdamW(layers.parameters(), 3e-3), []
    for _ in range(steps):
        x = torch.randn(256, 64, device=device)
        labels = (x @ directions).argmax(1)
        for layer in layers:
            logits = linear(round_activation(x), round_weight(layer.weight), layer.bias)
            x = logits.relu()
        loss = cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if "cuda" in DEVICES else "cpu", choices=DEVICES)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    ours = train(by_quantplan("s4"), by_quantplan("s8"), options.steps, options.device)
    theirs = train(by_torch(7), by_torch(127), options.steps, options.device)
    print("step  quantplan      torch")
    for step in range(0, options.steps, -(-options.steps // 10)):
        print(f"{step:4} {ours[step]:10.6f} {theirs[step]:10.6f}")
    print(f"The largest difference in any step's loss: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True))}")


if __name__ == "__main__":
    main()
