"""Matrix products on weights that stay packed as their checkpoint has them."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_validator

from quantplan.models import MAX_ELEMENTS, Extent, FloatElement, Model
from quantplan.operands import Operand
from quantplan.ops import fused, panels
from quantplan.ops.gguf import Format, blocks_operand, check_whole_blocks
from quantplan.ops.nf4 import BlockSize, nf4_operands
from quantplan.ops.products import Product
from quantplan.ops.weights import NF4, Packed
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Setting

__all__ = ["GgufGemmArgs", "GgufGemmDescriptor", "GgufGemmPlan", "Nf4GemmArgs", "Nf4GemmDescriptor", "Nf4GemmPlan"]

CANDIDATES = (*fused.CANDIDATES, *panels.CANDIDATES)


class _Gemm(Model):
    element: FloatElement
    """Of the activation, the bias and the output: f16, bf16 or f32."""
    m: Extent
    n: Extent
    k: Extent

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if max(self.m * self.n, self.m * self.k, self.n * self.k) > MAX_ELEMENTS:
            raise ValueError(f"m {self.m}, n {self.n} and k {self.k} make a matrix past the limit of 2^40 elements")
        return self


class Nf4GemmDescriptor(_Gemm, Descriptor["Nf4GemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for an NF4 weight."""

    block_size: BlockSize = 64
    """The weights that share an `absmax`. Blocks may run on from one row into the next."""


class GgufGemmDescriptor(_Gemm, Descriptor["GgufGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for a GGUF weight."""

    format: Format

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        check_whole_blocks(self.format, self.k)
        return self


@dataclass(kw_only=True, slots=True)
class Nf4GemmArgs:
    """`weight` holds the codes, as `u8` of any shape."""

    activation: Any
    weight: Any
    absmax: Any
    bias: Any = None
    output: Any


@dataclass(kw_only=True, slots=True)
class GgufGemmArgs:
    """`weight` holds the blocks, as `u8` of any shape."""

    activation: Any
    weight: Any
    bias: Any = None
    output: Any


def _pose(desc: _Gemm, packed: Packed, setting: Setting, **weight: Operand) -> tuple[dict[str, Operand], Product]:
    operands = {
        "activation": Operand((desc.m, desc.k), desc.element, "input"),
        **weight,
        "bias": Operand((desc.n,), desc.element, "input", optional=True),
        "output": Operand((desc.m, desc.n), desc.element, "output"),
    }
    return operands, Product(packed, desc.element, desc.m, desc.n, desc.k, setting)


class Nf4GemmPlan(Plan[Nf4GemmDescriptor, Nf4GemmArgs]):
    """A linear layer on NF4 weights."""

    _candidates = CANDIDATES

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], Product]:
        desc = self.descriptor
        codes, absmax = nf4_operands(desc.n * desc.k, desc.block_size, "input")
        return _pose(desc, Packed(NF4, desc.block_size), setting, weight=codes, absmax=absmax)


class GgufGemmPlan(Plan[GgufGemmDescriptor, GgufGemmArgs]):
    """A linear layer on GGUF weights."""

    _candidates = CANDIDATES

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], Product]:
        desc = self.descriptor
        packed = Packed(desc.format.value, desc.format.block_size)
        return _pose(desc, packed, setting, weight=blocks_operand(desc.format, (desc.n, desc.k)))
