"""The reference for quantize, dequantize, fake quantize and their gradients."""

from typing import Any

import numpy as np

from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops import affine
from quantplan.planning.quantization import Quantization
from quantplan.reference import codes, noise
from quantplan.reference.blocks import block_extents, spread
from quantplan.reference.dispatch import Array, rule


class Quantizer:
    """A descriptor's rules, with a scale and a zero point for every element."""

    def __init__(self, desc: Quantization, scale: Any, zero_point: Any = None, learnable: bool = False) -> None:
        self.desc = desc
        self.real = np.float64 if desc.element == "f64" else np.float32
        stored = np.asarray(scale, TRAITS[desc.scale_element or desc.element].dtype)
        self.scale = spread(stored.astype(self.real), desc.shape, block_extents(desc))
        self.zero: Any = self.real(0)
        if learnable and desc.quantized not in FP8:
            given = np.broadcast_to(np.asarray(0 if zero_point is None else zero_point, stored.dtype), stored.shape)
            zero_point = np.clip(np.rint(np.nan_to_num(given.astype(self.real), nan=-np.inf)), desc.q_min, desc.q_max)
        if zero_point is not None:
            self.zero = spread(np.asarray(zero_point).astype(self.real), desc.shape, block_extents(desc))

    def divide(self, x: Array) -> Any:
        x = x.astype(self.real)
        return x / self.scale if self.desc.division == "exact" else x * (self.real(1) / self.scale)

    def quantize(self, x: Array, seed: Any = None) -> Any:
        t, dtype = np.asarray(self.divide(x)), TRAITS[self.desc.quantized].dtype
        if self.desc.quantized in FP8:
            return codes.nearest(t, dtype) if seed is None else noise.to_neighbour(t, dtype, seed)
        whole = np.rint(t) if seed is None else noise.to_whole(t, seed)
        return np.clip(np.where(np.isnan(t), self.zero, whole + self.zero), self.desc.q_min, self.desc.q_max)

    def dequantize(self, q: Array) -> Any:
        return (q.astype(self.real) - self.zero) * self.scale

    def mask(self, x: Array) -> Any:
        t = self.divide(x)
        if self.desc.quantized in FP8:
            return np.abs(t) <= {"fp8e4m3": 448, "fp8e5m2": 57344}[self.desc.quantized]
        r = np.rint(t) + self.zero
        return (self.desc.q_min <= r) & (r <= self.desc.q_max)

    def round(self, y: Any) -> Array:
        return np.asarray(y).astype(TRAITS[self.desc.element].dtype)


@rule.register(affine.QuantizeDescriptor)
def quantize(desc: Quantization, input: Array, seed: Any = None, **scales: Any) -> dict[str, Array]:
    return {"output": codes.store(np.asarray(Quantizer(desc, **scales).quantize(input, seed)), desc.quantized)}


@rule.register
def _(desc: affine.DequantizeDescriptor, input: Array, **scales: Any) -> dict[str, Array]:
    q = Quantizer(desc, **scales)
    return {"output": q.round(q.dequantize(codes.load(input, desc.quantized)))}


@rule.register
def _(desc: affine.FakeQuantizeDescriptor, input: Array, **scales: Any) -> dict[str, Array]:
    q = Quantizer(desc, **scales, learnable=desc.learnable)
    return {"output": q.round(np.where(np.isnan(input), np.nan, q.dequantize(q.quantize(input))))}


@rule.register
def _(desc: affine.QuantizeBackwardDescriptor, input: Array, d_output: Array, **scales: Any) -> dict[str, Array]:
    q = Quantizer(desc, **scales)
    return {"d_input": q.round(np.where(q.mask(input), q.divide(d_output), 0))}


@rule.register
def _(desc: affine.DequantizeBackwardDescriptor, scale: Any, d_output: Array) -> dict[str, Array]:
    q = Quantizer(desc, scale)
    return {"d_input": q.round(d_output.astype(q.real) * q.scale)}


@rule.register
def _(desc: affine.FakeQuantizeBackwardDescriptor, input: Array, d_output: Array, **scales: Any) -> dict[str, Array]:
    q = Quantizer(desc, **scales)
    return {"d_input": q.round(np.where(q.mask(input), d_output.astype(q.real), 0))}
