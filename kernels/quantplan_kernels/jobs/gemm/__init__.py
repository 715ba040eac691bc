"""The job of every GEMM: its two operands, how its tokens find their experts, and its epilogue.

`output[m, n] = activation[m, k] @ weight[n, k].T`. A *token* is a row of the activation, and a *row* is one of the
weight. Launch arguments `m`, `n` and `k` are those extents. `gemm_n` and `gemm_k` are the product's own, which are `k`
and `n` where the weight is transposed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, f32, i32, u32
from quantplan_kernels.dsl.primitives import at_most
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat, to_s8
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.jobs.gemm.epilogue import Epilogue
from quantplan_kernels.jobs.gemm.routing import ROUTINGS, Routing
from quantplan_kernels.jobs.tensors import OptionalTensor, Tensor

GROUP = 128  # the K extent that shares a scale where scales are `blockwise`, and the rows of a weight's block


@dataclass(frozen=True)
class Gemm:
    """A token or a row past the last stands for the last, except in a store."""

    format: str | None  # of a packed weight; with none, the weight is a matrix of `quantized` codes
    quantized: str | None  # the type of the activation's codes; with none, it has the epilogue's element
    blockwise: bool  # the mainloop scales each `GROUP` of K, and the epilogue does not
    epilogue: Epilogue

    @property
    def weights(self) -> WeightFormat:
        assert self.format
        return WEIGHT_FORMATS[self.format]

    @property
    def routing(self) -> Routing:
        return self.epilogue.routing

    @property
    def activation_format(self) -> NumberFormat:
        return FORMATS[self.quantized or self.epilogue.element]

    @property
    def mma_accumulator(self) -> DType:
        return i32 if self.quantized == "s8" else f32

    @property
    def exact(self) -> bool:
        """Whether the sum over all of K is an integer."""
        return self.quantized == "s8" and not self.blockwise

    def activation_address(self, p: Arguments, token: Lanes) -> Lanes:
        row = self.routing.activation_row(p, at_most(token, p.m - 1))
        return Tensor("activation", self.activation_format).address(p, row * (p.gemm_k + p.activation_padding))

    def weight_row(self, p: Arguments, row: Lanes) -> Lanes:
        """Return the stored row that the accumulators' `row` multiplies by."""
        return self.epilogue.stored_row(p, at_most(row, p.n.to(row.dtype) - 1))

    def activation_block_scale(self, p: Arguments, token: Lanes, group: Lanes) -> Lanes:
        row = self.routing.activation_row(p, at_most(token, p.m - 1))
        return Tensor("activation_scale", FORMATS["f32"]).load(p, row * p.k_groups + group)

    def weight_block_scale(self, p: Arguments, row: Lanes, group: Lanes) -> Lanes:
        return Tensor("weight_scale", FORMATS["f32"]).load(p, (self.weight_row(p, row) >> 7) * p.k_groups + group)

    def requantizer(self, p: Arguments, stored_row: Lanes) -> Callable[[Lanes], Lanes]:
        """Return what rounds a row's decoded weights to words of the activation's type, under its `row_scale`."""
        return partial(self._requantize, self.inverse_row_scale(p, stored_row))

    def inverse_row_scale(self, p: Arguments, stored_row: Lanes) -> Lanes:
        return 1 / OptionalTensor("weight_scale", FORMATS["f32"]).load(p, stored_row)

    def _requantize(self, inverse: Lanes, values: Lanes) -> Lanes:
        scaled = values * inverse
        codes = to_s8(scaled) if self.quantized == "s8" else self.activation_format.encode(scaled)
        return codes if len(codes) % 4 else codes.view(u32)


def multiply(
    format: str | None,
    element: str,
    tables: str | None,
    quantized: str | None,
    scales: str | None,
    gate: str | None,
    routing: str | None,
) -> Gemm:
    """`scales` is `blockwise`, `rowwise` or none. `tables` only keys the cache, by the version of any code books."""
    takes_zero_point = quantized == "s8" and scales == "rowwise" and not format
    epilogue = Epilogue(element, scales == "rowwise", takes_zero_point, gate, ROUTINGS[routing])
    return Gemm(format, quantized, scales == "blockwise", epilogue)


def nothing() -> None:
    """This is the job of a schedule that only moves bits."""
