"""One row of a memory-bound family: a problem, its data, and the same job as others do it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import quantplan as qp
from quantplan.interop.allocation import torch_type

Tensors = dict[str, torch.Tensor]

GPU_SHAPE = 16384, 8192
CPU_SHAPE = 4096, 4096
FULL, AWKWARD = 0.9, 0.8  # target shares of the copy's bandwidth


def allocate(operand: qp.Operand, device: str) -> torch.Tensor:
    return torch.empty(operand.shape, dtype=torch_type(operand.element), device=device)


def random_inputs(plan: qp.Plan, *, optional: tuple[str, ...] = ()) -> Tensors:
    """Normal values, scales that clamp a few of them, and any codes."""

    def draw(name: str, operand: qp.Operand) -> torch.Tensor:
        tensor = allocate(operand, plan.device)
        if name == "scale":
            return tensor.uniform_(0.02, 0.04)
        if name in ("zero_point", "seed"):
            return tensor.random_(0, 4)
        if tensor.element_size() > 1:
            return tensor.normal_()
        tensor.view(torch.uint8).random_(0, 127 if tensor.is_floating_point() else 256)
        return tensor

    wanted = {
        name: o for name, o in plan.operands.items() if o.role == "input" and (not o.optional or name in optional)
    }
    return {name: draw(name, operand) for name, operand in wanted.items()}


def equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.element_size() == 1:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    return torch.equal(actual, expected.view(actual.shape))


@dataclass(frozen=True)
class Case:
    name: str
    desc: Any
    formula: Callable[..., Tensors]
    """The outputs from the inputs in plain torch: the check, the eager peer, and what torch.compile gets."""
    target: float | None = FULL
    """On the GPU, the least share of the copy's bandwidth; on the CPU, the most time as a multiple of the copy's."""
    peer_margins: Mapping[str, float] = field(default_factory=dict)
    """The most time as a multiple of a peer's, by its name or for "any"."""
    inputs: Callable[[qp.Plan], Tensors] = random_inputs
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Ready-made kernels for the same job. One named "eager" is timed in place of the formula."""
    agrees: Callable[[torch.Tensor, torch.Tensor], bool] = equal
    eager: bool = True
    """Whether the formula is a peer too, or only the check."""
    compiled: bool = True
    """Whether torch.compile is a peer."""
    uncaptured: tuple[str, ...] = ()
    """The peers that no CUDA graph can capture."""

    def args(self, **operands: torch.Tensor) -> Any:
        return getattr(qp, type(self.desc).__name__.replace("Descriptor", "Args"))(**operands)
