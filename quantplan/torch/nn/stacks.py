"""A stack of experts that are not all packed alike."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.base import making_state
from quantplan.torch.nn.grouped import grouped_linear
from quantplan.torch.nn.linear import PackedLinear


class MixedStack(nn.Module):
    """It is called as a packed stack is. Its children are packed stacks, and it holds the other experts dense.

    `members` has the numbers of each child's experts, and last those of the dense ones. Each part is called with the
    others' experts out of range, where it gives zeros.
    """

    places: Tensor  # for each part, each expert's number within it, or else -1

    def __init__(
        self,
        parts: Sequence[PackedLinear],
        *,
        members: Sequence[Sequence[int]],
        in_features: int,
        out_features: int,
        bias: bool,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.members, self.in_features, self.out_features = [[*one] for one in members], in_features, out_features
        self.experts = len(numbers := sorted(number for one in members for number in one))
        self._shape = self.experts, out_features, in_features
        expected = [((len(one), out_features, in_features), bias) for one in members[:-1]]
        if numbers != [*range(self.experts)] or [(one._shape, one.bias is not None) for one in parts] != expected:
            raise InvalidProblemError("expected each expert once, all of one shape, and all with a bias or none")
        for number, part in enumerate(parts):
            self.register_module(str(number), part)
        places = [[one.index(at) if at in one else -1 for at in range(self.experts + 1)] for one in self.members]
        with making_state():
            self.register_buffer("places", torch.tensor(places, dtype=torch.int32, device=device))
            dense = torch.zeros(len(members[-1]), out_features, in_features, device=device, dtype=dtype)
            self.dense_weight = nn.Parameter(dense)
            self.dense_bias = nn.Parameter(dense.new_zeros(dense.shape[:2])) if bias else None

    def settings(self) -> dict[str, Any]:
        """Return its keywords, in plain values."""
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        return {"members": self.members, **sizes, "bias": self.dense_bias is not None}

    def forward(self, input: Tensor, expert_ids: Tensor) -> Any:
        *own_ids, dense_ids = self.places[:, expert_ids.clamp(-1, self.experts)]
        products = [part(input, ids) for part, ids in zip(self.children(), own_ids, strict=True)]
        if self.members[-1]:
            products.append(grouped_linear(input, dense_ids, self.dense_weight))
            if self.dense_bias is not None:
                products.append(self.dense_bias[dense_ids].to(products[0].dtype) * (dense_ids >= 0).unsqueeze(-1))
        return sum(products[1:], products[0])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return every expert's values."""
        dense = self.dense_weight.to(dtype or self.dense_weight.dtype)
        return self._in_order([*(part.dequantize(dense.dtype) for part in self._parts()), dense])

    @property
    def bias(self) -> Tensor | None:
        """A copy of every expert's."""
        return (
            None if self.dense_bias is None else self._in_order([*(one.bias for one in self._parts()), self.dense_bias])
        )

    @property
    def packed(self) -> NoReturn:
        raise UnsupportedError("expected a layer's experts to be packed alike, got some dense or in another format")

    def _parts(self) -> list[Any]:
        return [*self.children()]

    def _in_order(self, parts: list[Any]) -> Tensor:
        return torch.cat(parts)[torch.tensor([number for one in self.members for number in one]).argsort()]


def stack_of(layers: Sequence[nn.Linear]) -> Any:
    """Return a packed stack of copies of the layers if they are packed alike, and otherwise a `MixedStack`."""
    groups: dict[str, list[int]] = {}
    for number, layer in enumerate(layers):
        kind = json.dumps([type(layer).__name__, layer.settings()]) if isinstance(layer, PackedLinear) else "dense"
        groups.setdefault(kind, []).append(number)
    dense, first = groups.pop("dense", []), layers[0]
    parts = [PackedLinear.stack([layers[number] for number in group]) for group in groups.values()]  # type: ignore[misc]
    if len(parts) == 1 and not dense:
        return parts[0]
    for number, layer in enumerate(layers):
        if (layer.weight.shape, layer.bias is None) != (first.weight.shape, first.bias is None):
            raise InvalidProblemError(
                f"expected each expert to have the sizes of {first}, got {layer} as number {number}"
            )
    sizes: Any = {"in_features": first.in_features, "out_features": first.out_features, "bias": first.bias is not None}
    like = layers[dense[0] if dense else 0].weight
    stack = MixedStack(parts, members=[*groups.values(), dense], **sizes, device=like.device, dtype=like.dtype)
    with torch.no_grad():
        for place, number in enumerate(dense):
            stack.dense_weight[place] = layers[number].weight
            if stack.dense_bias is not None:
                stack.dense_bias[place] = layers[number].bias
    return stack
