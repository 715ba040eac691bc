"""The unary and gated ops. The peer of a gradient is torch's kernel for it, or else its formula."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log, pi, sqrt
from typing import Any

import torch
from torch.nn import functional

import quantplan as qp
from benchmarks.case import AWKWARD, CPU_SHAPE, FULL, GPU_SHAPE, Case, Tensors, random_inputs

aten = torch.ops.aten

COMMON = "relu", "silu", "sigmoid", "tanh", "gelu", "gelu_tanh"
PARAMS = {"threshold": (0.25, -1.0), "powi": (5,)}
SELU = 1.6732632423543772, 1.0507009873554805

FORWARD = {  # where `torch` or `functional` has no function of the kind's name
    "step": lambda x: torch.heaviside(x, x.new_zeros(())),
    "cube": lambda x: x**3,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "powi": lambda x, n: x ** int(n),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
BACKWARD = {
    "neg": lambda dy: -dy,
    "abs": lambda dy, x: dy * x.sgn(),
    "square": lambda dy, x: dy * (2 * x),
    "cube": lambda dy, x: dy * (3 * x**2),
    "reciprocal": lambda dy, x: -dy / (x * x),
    "sqrt": lambda dy, y: dy / (2 * y),
    "rsqrt": lambda dy, y: -0.5 * dy * y**3,
    "cbrt": lambda dy, x: dy * x.abs().pow(-2 / 3) / 3,
    "powi": lambda dy, x, n: dy * (n * x ** int(n - 1)),
    "exp": torch.mul,
    "exp2": lambda dy, y: dy * y * log(2),
    "expm1": lambda dy, y: dy * (y + 1),
    "log": torch.div,
    "log2": lambda dy, x: dy / (x * log(2)),
    "log10": lambda dy, x: dy / (x * log(10)),
    "log1p": lambda dy, x: dy / (x + 1),
    "logit": aten.logit_backward,
    "sin": lambda dy, x: dy * x.cos(),
    "cos": lambda dy, x: dy * -x.sin(),
    "tan": lambda dy, x: dy * (1 + x.tan() ** 2),
    "asin": lambda dy, x: dy * (1 - x * x).rsqrt(),
    "acos": lambda dy, x: dy * -(1 - x * x).rsqrt(),
    "atan": lambda dy, x: dy / (x * x + 1),
    "sinh": lambda dy, x: dy * x.cosh(),
    "cosh": lambda dy, x: dy * x.sinh(),
    "tanh": aten.tanh_backward,
    "asinh": lambda dy, x: dy * (x * x + 1).rsqrt(),
    "acosh": lambda dy, x: dy * (x * x - 1).rsqrt(),
    "atanh": lambda dy, x: dy / (1 - x * x),
    "erf": lambda dy, x: 2 / sqrt(pi) * (-x * x).exp() * dy,
    "erfc": lambda dy, x: -2 / sqrt(pi) * (-x * x).exp() * dy,
    "relu": lambda dy, x: aten.threshold_backward(dy, x, 0),
    "relu6": lambda dy, x: aten.hardtanh_backward(dy, x, 0, 6),
    "hardtanh": aten.hardtanh_backward,
    "threshold": lambda dy, x, threshold, _: aten.threshold_backward(dy, x, threshold),
    "leaky_relu": lambda dy, x, slope: aten.leaky_relu_backward(dy, x, slope, False),
    "hardshrink": aten.hardshrink_backward,
    "softshrink": aten.softshrink_backward,
    "hardsigmoid": aten.hardsigmoid_backward,
    "hardswish": aten.hardswish_backward,
    "sigmoid": aten.sigmoid_backward,
    "silu": aten.silu_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": partial(aten.gelu_backward, approximate="tanh"),
    "mish": aten.mish_backward,
    "elu": lambda dy, x, alpha: aten.elu_backward(dy, alpha, 1, 1, False, x),
    "selu": lambda dy, x: aten.elu_backward(dy, *SELU, 1, False, x),
    "softplus": lambda dy, x: aten.softplus_backward(dy, x, 1, 20),
    "softsign": lambda dy, x: dy / (1 + x.abs()) ** 2,
    "tanhshrink": lambda dy, x: dy - aten.tanh_backward(dy, x.tanh()),
}
DOMAINS = {  # for the kinds that normal values would take out of theirs
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "log1p"), (0.01, 10)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-0.9, 0.9)),
    "acosh": (1.1, 10),
    "logit": (0.01, 0.99),
}
GATES = {"glu": "sigmoid", "reglu": "relu", "swiglu": "silu", "geglu": "gelu"}
ON_THE_CPU = {  # torch's forms that write to a given tensor, as page faults would otherwise take most of its time
    "gelu": aten.gelu.out,
    "gelu_tanh": partial(aten.gelu.out, approximate="tanh"),
    "silu": aten.silu.out,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def forward(kind: str) -> Callable[..., torch.Tensor]:
    return FORWARD.get(kind) or getattr(functional, kind, None) or getattr(torch, kind)


def close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """torch rounds after each step of a formula, and some of its formulas cancel."""
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-5)
    return torch.allclose(actual, expected, tolerance, 4 * tolerance, equal_nan=True)


def unary_inputs(plan: qp.Plan) -> Tensors:
    inputs = random_inputs(plan)
    if plan.descriptor.kind in DOMAINS:
        inputs.get("x", inputs.get("y")).uniform_(*DOMAINS[plan.descriptor.kind])
    return inputs


def unary_case(kind: str, element: str, backward: bool, shape: tuple[int, int], **options: Any) -> Case:
    descriptor = qp.UnaryBackwardDescriptor if backward else qp.UnaryDescriptor
    desc = descriptor(kind=kind, element=element, shape=shape, params=PARAMS.get(kind))
    function, output = (BACKWARD[kind], "dx") if backward else (forward(kind), "y")

    def formula(**inputs: torch.Tensor) -> Tensors:
        return {output: function(*inputs.values(), *desc.params)}

    name = f"{kind}{' backward' * backward} {element}"
    return Case(name, desc, formula, inputs=unary_inputs, agrees=close, **options)


def gated_case(
    kind: str, element: str, backward: bool, shape: tuple[int, int], label: str = "", **options: Any
) -> Case:
    descriptor = qp.GatedActivationBackwardDescriptor if backward else qp.GatedActivationDescriptor
    gate, slope = forward(GATES[kind]), BACKWARD[GATES[kind]]

    def formula(x: torch.Tensor, dy: torch.Tensor | None = None) -> Tensors:
        if kind == "glu":
            return {"y": functional.glu(x)} if dy is None else {"dx": aten.glu_backward(dy, x, -1)}
        a, b = x.chunk(2, -1)
        return {"y": a * gate(b)} if dy is None else {"dx": torch.cat([dy * gate(b), slope(dy * a, b)], -1)}

    desc = descriptor(kind=kind, element=element, shape=shape)
    return Case(f"{kind}{' backward' * backward} {element}{label}", desc, formula, agrees=close, **options)


def clamped_case(gate: str, element: str, backward: bool, shape: tuple[int, int], **options: Any) -> Case:
    descriptor = qp.GatedActivationBackwardDescriptor if backward else qp.GatedActivationDescriptor
    desc = descriptor(kind="swiglu_clamped", element=element, shape=shape, gate=gate)

    def formula(x: torch.Tensor, dy: torch.Tensor | None = None) -> Tensors:
        b, a = (x[..., ::2], x[..., 1::2]) if gate == "even" else x.chunk(2, -1)
        up, capped = a.float().clamp(-desc.limit, desc.limit) + 1, b.float().clamp(max=desc.limit)
        swish = capped * torch.sigmoid(desc.alpha * capped)
        if dy is None:
            return {"y": (up * swish).to(x.dtype)}
        halves = [
            aten.silu_backward(dy * up, desc.alpha * capped) * (b <= desc.limit),
            dy * swish * (a.abs() <= desc.limit),
        ]
        return {"dx": (torch.stack(halves, -1).flatten(-2) if gate == "even" else torch.cat(halves, -1)).to(x.dtype)}

    return Case(
        f"swiglu_clamped{' backward' * backward} {element}, gate {gate}", desc, formula, agrees=close, **options
    )


def gpu_cases() -> Iterator[Case]:
    headline = {"target": FULL, "peer_margins": {"any": 1.03}}
    other = {"target": None, "peer_margins": {"eager": 1.05}, "compiled": False}
    awkward = {"target": AWKWARD, "label": ", halves of 4099", "compiled": False}
    for element in ("bf16", "f32"):
        for backward in (False, True):
            for kind in COMMON:
                yield unary_case(kind, element, backward, GPU_SHAPE, **headline)
            for kind in GATES:
                yield gated_case(kind, element, backward, GPU_SHAPE, **headline)
            for gate in ("even", "first"):
                yield clamped_case(gate, element, backward, GPU_SHAPE, **headline)
            yield gated_case("swiglu", element, backward, (GPU_SHAPE[0], 2 * 4099), **awkward)
    for kind in qp.UnaryKind:
        for backward in (False, True) if kind in BACKWARD else (False,):
            for element in ("bf16", "f32") if kind not in COMMON else ():
                yield unary_case(kind.value, element, backward, GPU_SHAPE, **other)


def cpu_cases() -> Iterator[Case]:
    level = {"target": None, "peer_margins": {"any": 1.25}}
    for element in ("f32", "bf16"):
        for kind, function in ON_THE_CPU.items():
            peers = {"eager with out=": _into_one_tensor(function)}
            yield unary_case(kind, element, False, CPU_SHAPE, peers=peers, **level)
            yield unary_case(kind, element, True, CPU_SHAPE, **level)
        for backward in (False, True):
            yield gated_case("swiglu", element, backward, CPU_SHAPE, **level)
            yield clamped_case("even", element, backward, CPU_SHAPE, **level)
        yield gated_case("swiglu", element, False, (CPU_SHAPE[0], 2 * 2051), ", halves of 2051", **level)


def _into_one_tensor(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    outputs: list[torch.Tensor] = []

    def call(x: torch.Tensor) -> torch.Tensor:
        if not outputs:
            outputs.append(torch.empty_like(x))
        return function(x, out=outputs[0])

    return call
