"""The packed layers as a model of transformers holds them, and as its config describes them."""

# To mypy, the bias of an `nn.Linear` is never None.
# mypy: disable-error-code="misc"

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import quantplan.torch as qt
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.packed import PackedLinear


class SeenAsLinear(nn.Linear):
    """PEFT adapts only subclasses of `nn.Linear`. Each packed class has one such, which behaves as it does."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type that PEFT gives an adapter, in place of the weight's."""
        dtype: torch.dtype = self._float_type  # type: ignore[assignment]
        return dtype

    @property
    def W_q(self) -> Tensor:
        """On finding this, PEFT asks `dequantize()` for the values that DoRA needs."""
        return self.weight


class AffineLinear(qt.AffineLinear, SeenAsLinear): ...


class GgufLinear(qt.GgufLinear, SeenAsLinear): ...


class MxLinear(qt.MxLinear, SeenAsLinear): ...


class Nf4Linear(qt.Nf4Linear, SeenAsLinear): ...


class ScaledLinear(qt.ScaledLinear, SeenAsLinear): ...


_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_LINEARS: dict[str, Any] = {one.__name__: one for one in (AffineLinear, GgufLinear, MxLinear, Nf4Linear, ScaledLinear)}


class Entry(BaseModel):
    """The modules that are packed alike."""

    type: Literal["AffineLinear", "GgufLinear", "MxLinear", "Nf4Linear", "ScaledLinear", "PackedExperts"]
    settings: dict[str, Any]
    names: list[str]


def describe(layers: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    names: dict[str, list[str]] = {}
    for name, layer in layers:
        kind = next(kind for kind in (*_LINEARS, "PackedExperts") if isinstance(layer, getattr(qt, kind)))
        names.setdefault(json.dumps({"type": kind, "settings": layer.settings()}), []).append(name)
    return [json.loads(text) | {"names": alike} for text, alike in names.items()]


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Under the names of the dense modules that they stand for. A tied head comes as well as its embedding."""
    for name, module in model.named_children():
        if isinstance(module, PackedLinear | qt.PackedEmbedding):
            yield name, module
        else:
            yield from ((f"{name}.{inner}", one) for inner, one in packed_modules(module))


def linear_of(module: Any) -> PackedLinear:
    layer: PackedLinear = module.layer if isinstance(module, qt.PackedEmbedding) else module
    return layer


def is_matrix(module: nn.Module) -> bool:
    """Whether a packed layer can stand for it. A subclass may do more, as one that scales its embeddings does."""
    return type(module) in (nn.Linear, Conv1D, nn.Embedding)


def holds_matrices(module: nn.Module) -> bool:
    """Whether a checkpoint may have it packed."""
    return isinstance(module, nn.Linear | Conv1D | nn.Embedding)


def refuse_other(dense: nn.Module) -> None:
    if not is_matrix(dense):
        raise UnsupportedError(f"expected a plain linear layer or embedding to be packed, got a {type(dense).__name__}")


def refuse_unlike(key: str, got: Tensor, expected: Tensor, exactly: bool = False) -> None:
    """Unless `exactly`, one type of floats will do for another."""
    if got.shape != expected.shape:
        raise InvalidProblemError(f"{key}: expected the config's shape {tuple(expected.shape)}, got {tuple(got.shape)}")
    if got.dtype != expected.dtype and (exactly or (expected.dtype in _FLOATS and got.dtype not in _FLOATS)):
        raise InvalidProblemError(f"{key}: expected {expected.dtype}, got {got.dtype}")


def sizes_of(dense: Any) -> tuple[int, int]:
    """Its rows and columns, as a packed layer counts them."""
    rows, columns = dense.weight.shape
    return (columns, rows) if isinstance(dense, Conv1D) else (rows, columns)


def refuse_misfit(layer: PackedLinear, dense: Any) -> None:
    if (got := (layer.out_features, layer.in_features)) != sizes_of(dense):
        raise InvalidProblemError(f"expected weights of the config's shape {sizes_of(dense)}, got {got}")
    if (layer.bias is None) != (getattr(dense, "bias", None) is None):
        expected = "a bias, as the config has, got none" if layer.bias is None else "no bias, as in the config, got one"
        raise InvalidProblemError(f"expected {expected}")


def empty_layer(kind: Any, settings: Mapping[str, Any], dtype: torch.dtype) -> PackedLinear:
    try:
        layer: PackedLinear = kind(**settings, device="meta", dtype=dtype)
    except TypeError as error:
        raise InvalidProblemError(f"settings: {error}") from None
    return layer


def empty_twin(kind: str, settings: Mapping[str, Any], dense: Any) -> nn.Module:
    """On the meta device, to stand for `dense`."""
    is_embedding = isinstance(dense, nn.Embedding)
    refuse_other(dense)
    layer = empty_layer(getattr(qt, kind) if is_embedding else _LINEARS.get(kind), settings, dense.weight.dtype)
    refuse_misfit(layer, dense)
    module: nn.Module = qt.PackedEmbedding(layer, dense.padding_idx) if is_embedding else layer
    return module


def state_of(layer: PackedLinear, name: str, dense: nn.Module) -> dict[str, Tensor]:
    """The tensors under the keys that they have in the model, where `layer` stands for `dense`."""
    module = qt.PackedEmbedding(layer) if isinstance(dense, nn.Embedding) else layer
    return module.state_dict(prefix=f"{name}.")


def as_linear(dense: nn.Module, weight: Tensor) -> nn.Linear:
    """With no bias. `weight` is laid out as that of `dense`."""
    return of_rows(weight.T if isinstance(dense, Conv1D) else weight)


def of_rows(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    return linear


def as_conv1d(linear: Any) -> nn.Module:
    with torch.device("meta"):
        conv: nn.Module = Conv1D(linear.out_features, linear.in_features)
    conv.weight = nn.Parameter(linear.weight.detach().T.contiguous(), linear.weight.requires_grad)
    conv.bias = linear.bias
    return conv
