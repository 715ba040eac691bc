"""What learnt scales gain over rounding a trained network's weights, and the packed network that comes of them."""

import argparse
import copy
from functools import partial
from statistics import mean, stdev

import torch
from tabulate import tabulate
from torch import Tensor, nn

import quantplan.torch as qt

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def batch(directions: Tensor, size: int = 256) -> tuple[Tensor, Tensor]:
    """Points, and which of ten directions each is nearest to."""
    x = torch.randn(size, len(directions), device=directions.device)
    return x, (x @ directions).argmax(1)


def train(model: nn.Module, directions: Tensor, steps: int) -> nn.Module:
    model(batch(directions)[0])  # learnt scales start from this
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x, labels = batch(directions)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def quantized(model: nn.Module, bits: int, learnable: bool) -> nn.Module:
    weight = {"quantized": "s4", "q_min": -(2 ** (bits - 1)), "q_max": 2 ** (bits - 1) - 1, "learnable": learnable}
    return qt.swap_linears(copy.deepcopy(model), partial(qt.FakeQuantizedLinear.from_linear, weight=weight))


@torch.no_grad()
def packing_error(model: nn.Sequential, x: Tensor) -> float:
    """The worst of any layer's, as a share of the sum of its terms' sizes. An f32 GEMM promises 1e-4."""
    worst = 0.0
    for layer in model:
        if isinstance(layer, qt.FakeQuantizedLinear):
            packed = layer.to_packed()
            sizes = x.abs() @ packed.dequantize().abs().T + packed.bias.abs()
            worst = max(worst, float(((packed(x) - layer(x)).abs() / sizes).max()))
        x = layer(x)
    return worst


def experiment(seed: int, bits: int, steps: int, device: str) -> tuple[dict[str, float], float]:
    torch.manual_seed(seed)
    directions = torch.randn(64, 10, device=device)
    start = train(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).to(device), directions, steps)
    dense = train(copy.deepcopy(start), directions, steps)  # so that each has had as many steps
    models = {"dense": dense, "rounded after training": quantized(dense, bits, False)}
    models["trained with computed scales"] = train(quantized(start, bits, False), directions, steps)
    models["trained with learnt scales"] = learnt = train(quantized(start, bits, True), directions, steps)
    x, labels = batch(directions, 8192)
    accuracies = {name: float((model(x).argmax(1) == labels).float().mean()) for name, model in models.items()}
    return accuracies, packing_error(learnt, x[:8])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=3, choices=[2, 3, 4])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device", default=DEVICES[-1], choices=DEVICES)
    options = parser.parse_args()
    if options.steps < 1 or options.seeds < 2:
        parser.error("--steps must be at least 1, and --seeds at least 2")
    runs = [experiment(seed, options.bits, options.steps, options.device) for seed in range(options.seeds)]
    each = {name: [100 * accuracies[name] for accuracies, _ in runs] for name in runs[0][0]}
    rows = [(name, mean(values), stdev(values)) for name, values in each.items()]
    print(tabulate(rows, [f"Weights of {options.bits} bits", "% right", "± over seeds"], floatfmt=".1f"))
    print(f"The packed layers differ from the trained ones by at most {max(error for _, error in runs):.1e}")


if __name__ == "__main__":
    main()
