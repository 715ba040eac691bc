"""The operands of a GEMM of one shape, made once for every number of tokens."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

import quantplan as qp
import quantplan.torch as qt
from benchmarks.case import Tensors, torch_type
from benchmarks.gemm.formats import decoded, function_of, layer_of, random_planes
from benchmarks.gemm.points import Point, gemm_of
from benchmarks.timing import PAST_CACHE, Calls, capture_stream

_MOST_COPIES = 32


def copies(tensors: Tensors) -> list[Tensors]:
    """Enough of them in turn that none is found in the cache."""
    count = min(max(2, PAST_CACHE // sum(one.nbytes for one in tensors.values())), _MOST_COPIES)
    return [tensors, *({name: one.clone() for name, one in tensors.items()} for _ in range(count - 1))]


class Dense:
    """The activations and gradients of up to `m` tokens, and a dense weight."""

    def __init__(self, element: str, m: int, n: int, k: int, device: str) -> None:
        self.element, self.n, self.k, self.device = element, n, k, device
        normal = partial(torch.randn, dtype=torch_type(qp.ElementKind(element)), device=device)
        self.x, self.dy = normal(m, k), normal(m, n)
        self.y, self.dx = torch.empty_like(self.dy), torch.empty_like(self.x)
        self.weights = [each["weight"] for each in copies({"weight": normal(n, k)})]

    def forward(self, m: int) -> Calls:
        return [self._product(self.x[:m], weight.T, self.y[:m]) for weight in self.weights]

    def backward(self, m: int) -> Calls:
        return [self._product(self.dy[:m], weight, self.dx[:m]) for weight in self.weights]

    def _product(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
        if self.device == "cpu" and a.dtype == torch.float32:
            return partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy())
        return partial(torch.mm, a, b, out=out)


class Packed:
    """A weight in one format. Each kind of call is checked before it is handed out."""

    def __init__(self, format: str, dense: Dense) -> None:
        self.format, self.dense = format, dense
        self.copies = copies(random_planes(format, dense.n, dense.k, dense.x.dtype, dense.device))

    def forward(self, point: Point, plan: qp.Plan) -> Calls:
        x, y = self.dense.x[: point.m], self.dense.y[: point.m].fill_(torch.nan)
        args = partial(getattr(qp, f"{gemm_of(self.format, point.element)[0]}GemmArgs"), activation=x, output=y)
        workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=x.device)
        calls = [partial(plan.run, args(**planes), workspace=workspace) for planes in self.copies]
        calls[0]()
        self.check(y)
        return calls

    def with_s8(self, m: int) -> Calls:
        """As a layer has it, which quantizes its input."""
        layers = (layer_of(self.format, self.dense.n, self.dense.k, planes) for planes in self.copies)
        calls = [partial(qt.quantize_activations(layer, min_tokens=0), self.dense.x[:m]) for layer in layers]
        self.check(calls[0](), 3e-2)
        return calls

    def backward(self, m: int) -> Calls:
        """Through autograd, as a user has it."""
        x, dy = self.dense.x[:m].detach().requires_grad_(), self.dense.dy[:m]
        with capture_stream(self.dense.device):
            outputs = [
                function_of(self.format, self.dense.element)(x, **planes, n=self.dense.n) for planes in self.copies
            ]
            calls = [partial(torch.autograd.grad, y, x, dy, retain_graph=True) for y in outputs]
            (dx,) = calls[0]()
        check(dx, self._expected_dx[:m])
        return calls

    def check(self, y: torch.Tensor, tolerance: float | None = None) -> None:
        check(y, self._expected_y[: len(y)], tolerance)

    @cached_property
    def _expected_y(self) -> torch.Tensor:
        return self.dense.x.float() @ self._decoded().T

    @cached_property
    def _expected_dx(self) -> torch.Tensor:
        return self.dense.dy.float() @ self._decoded()

    def _decoded(self) -> torch.Tensor:
        return decoded(self.format, **self.copies[0]).view(self.dense.n, self.dense.k)


def check(actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None = None) -> None:
    error = float((actual.float() - expected).norm() / expected.norm())
    if not error <= (tolerance or (1e-5 if actual.dtype == torch.float32 else 1e-2)):
        raise ArithmeticError(f"a wrong result, with a relative error of {error:.2g}")


def rehearse_backward(point: Point, device: str) -> None:
    """Only autograd knows which kernels a backward pass takes. Their operands' values don't matter here."""
    operands = point.plan(device).operands
    shapes = {name: one for name, one in operands.items() if one.role == "input" and not one.optional}
    inputs = {name: torch.zeros(o.shape, dtype=torch_type(o.element), device=device) for name, o in shapes.items()}
    inputs["activation"].requires_grad_()
    y = function_of(point.format, point.element)(**inputs, n=point.n)
    y.backward(torch.empty_like(y))
