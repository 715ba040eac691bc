"""Linear layers, heads and embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantplan.functional.gemm import ProductFields
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear, PackedWeight, packed_linear
from quantplan.torch.nn.linear import linear_with
from quantplan.vllm.tracing import Shard

Encode = Callable[[nn.Linear], PackedLinear]


class FusedLinear(nn.Module):
    """The rows of a vLLM layer, such as q, k and v, in as few `parts` as leave every value as it was.

    A part is a `PackedLinear`, or an `nn.Linear` for rows of floats and of padding. None has a bias. A layer of one
    packed part may have a `gate`, which holds the fields of its epilogue.
    """

    def __init__(self, parts: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.gate: ProductFields = {}

    def forward(self, input: Tensor, bias: Tensor | None) -> Any:
        if len(self.parts) == 1:
            return _multiply(self.parts[0], input, bias, None, **self.gate)
        sizes = [part.out_features for part in self.parts]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        if torch.compiler.is_compiling():  # vLLM's compiler would copy the whole output for each write to a slice
            return torch.cat(
                [_multiply(part, input, own, None) for part, own in zip(self.parts, biases, strict=True)], -1
            )
        output = input.new_empty((*input.shape[:-1], sum(sizes)))
        for part, own, out in zip(self.parts, biases, output.split(sizes, -1), strict=True):
            _multiply(part, input, own, out)
        return output

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() if isinstance(part, PackedLinear) else part.weight for part in self.parts])


def _multiply(part: Any, input: Tensor, bias: Tensor | None, out: Tensor | None, **gate: Any) -> Any:
    if isinstance(part, PackedLinear):
        return packed_linear(input, part.packed, bias, out=out, constant_weight=True, **gate)
    product = nn.functional.linear(input, part.weight, bias)
    return product if out is None else out.copy_(product)


class PackedLinearMethod(LinearMethodBase):
    """The loader fills `layer.weight`, and then gives the layer a `FusedLinear` as `layer.fused`."""

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        like = torch.empty(sum(output_partition_sizes), input_size_per_partition, dtype=params_dtype, device="meta")
        layer.weight = nn.Parameter(like, requires_grad=False)
        set_weight_attrs(layer.weight, {"input_dim": 1, "output_dim": 0, **attributes})

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return layer.fused(x, bias)

    def embedding(self, layer: Any, input_: Tensor) -> Any:
        """Any part after the first is padding, which no id names."""
        table = layer.fused.parts[0].packed
        return table.format.decode_rows(table, input_.reshape(-1), table.dtype).reshape(*input_.shape, table.shape[1])


def fused_from(shard: Shard, encoded: Mapping[range, Encode]) -> FusedLinear | None:
    """Return a layer of the shard's packed rows, with the `encoded` ones quantized. If there are none, return none."""
    packed = {**shard.packed}
    for rows, encode in encoded.items():
        if rows:
            packed[rows.start] = encode(linear_with(shard.dense()[rows.start : rows.stop])).packed
    if not packed:
        return None
    parts: list[Any] = []
    for piece in _pieces(shard, packed):
        if parts and isinstance(piece, PackedWeight) and (both := _joined(parts[-1], piece)):
            parts[-1] = both
        else:
            parts.append(piece)
    return FusedLinear(
        [linear_with(one) if isinstance(one, Tensor) else PackedLinear.from_packed(one) for one in parts]
    )


def _pieces(shard: Shard, packed: Mapping[int, PackedWeight]) -> Iterator[PackedWeight | Tensor]:
    """Yield all of the rows in order, with a copy of the floats that lie between the packed ones."""
    done, total = 0, len(shard.like)
    for start in [*sorted(packed), total]:
        if start < done:
            raise InvalidProblemError(f"expected one tensor for row {start}, got two")
        if start > done:
            zeros = torch.zeros_like(shard.like[done:start], device=shard.device)
            yield zeros if shard.floats is None else zeros.copy_(shard.floats[done:start])
        if start < total:
            yield replace(packed[start], dtype=shard.like.dtype)
            done = start + packed[start].shape[0]


def _joined(first: PackedWeight | Tensor, second: PackedWeight) -> PackedWeight | None:
    try:
        return None if isinstance(first, Tensor) else PackedWeight.cat([first, second])
    except InvalidProblemError:
        return None
