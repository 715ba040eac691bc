"""The packed layers as a model of transformers holds them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import quantplan.torch as qt
from quantplan.core.moved import former_name
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.linear import PackedLinear, linear_with
from quantplan.torch.nn.unpacking import linear_of as linear_of
from quantplan.torch.nn.unpacking import outermost_packed, remember_conv1d
from quantplan.transformers.architectures import PLAIN_LINEARS
from quantplan.transformers.embeddings import ScaledEmbedding

__getattr__ = partial(former_name, __name__)
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Under the names of the dense modules that they stand for. A tied head comes as well as its embedding."""
    for name, module in model.named_children():
        if isinstance(module, PackedLinear | qt.PackedEmbedding):
            yield name, module
        else:
            yield from ((f"{name}.{inner}", one) for inner, one in packed_modules(module))


def dense_ties(model: Any, all_submodels: bool = False) -> dict[str, str]:
    """Return the weights that transformers is to tie. Those of a packed layer are tied already, or no longer."""
    packed = {name for name, _ in outermost_packed(model)}
    ties = type(model).get_expanded_tied_weights_keys(model, all_submodels).items()
    return dict(tie for tie in ties if not packed & {key.rpartition(".")[0] for key in tie})


def is_matrix(module: nn.Module) -> bool:
    """Whether a packed layer can stand for it. A subclass may do more, as one that normalises embeddings does."""
    is_plain = type(module) in (nn.Linear, Conv1D, nn.Embedding) or type(module).__name__ in PLAIN_LINEARS
    return is_plain or ScaledEmbedding.stands_for(module)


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


def standing_for(dense: Any, layer: PackedLinear) -> nn.Module:
    """Return the module that takes the place of `dense`, whose sizes `layer` must have."""
    refuse_other(dense)
    refuse_misfit(layer, dense)
    vars(layer)["_is_hf_initialized"] = True
    remember_conv1d(layer, Conv1D if isinstance(dense, Conv1D) else None)
    if ScaledEmbedding.stands_for(dense):
        return ScaledEmbedding(layer, dense)
    return qt.PackedEmbedding(layer, dense.padding_idx) if isinstance(dense, nn.Embedding) else layer


def emptied(layer: PackedLinear) -> PackedLinear:
    """Return its twin on the meta device, for transformers to fill."""
    return layer.from_packed(layer.packed.to("meta"))


def as_linear(dense: nn.Module, weight: Tensor) -> nn.Linear:
    """With no bias. `weight` is laid out as that of `dense`."""
    return linear_with(weight.T if isinstance(dense, Conv1D) else weight)
