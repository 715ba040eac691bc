"""Calibrating the matrices of a GGUF file of floats, as the file stores them."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.checkpoints.gguf.files import GgufFiles
from quantplan.checkpoints.repository import Repository
from quantplan.interop.allocation import torch_type
from quantplan.interop.gguf_files import FLOATS, GgufModel, StoredTensor
from quantplan.torch import GgufLinear, PackedWeight
from quantplan.torch.nn.linear import linear_with
from quantplan.transformers import experts
from quantplan.transformers.naming import ends_of, owner_of, some
from quantplan.transformers.solving import Matrix, Source, solve_by_block

_SAME_INPUT = (
    ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_qkv_gate", "attn_gate", "ssm_in", "ssm_beta_alpha"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"),
)


def calibrated_blocks(
    file: Path, dense: Any, formats: Mapping[str, str], samples: Sequence[Tensor], device: torch.device
) -> dict[tuple[str, int], Tensor]:
    """Return the blocks of each matrix that the samples reach, by its tensor's key and its number in that tensor.

    `dense` is the file's model. The file may reorder or join its rows, which does not matter: a Hessian is of columns.
    """
    stored, modules, matrices, blocks = GgufModel(str(file)).tensors, dict(dense.named_modules()), [], {}
    names = GgufFiles(Repository(str(file.absolute().parent), {}), file.name, torch.device("cpu")).names

    def write(key: str, number: int, weight: PackedWeight) -> None:
        blocks[key, number] = weight.planes["weight"].cpu()

    unlike = []
    for key in (key for key, format in formats.items() if format not in FLOATS):
        name = _name_of(key, names)
        if key == "token_embd.weight" and "output.weight" not in stored:
            name = f"{ends_of(dense).head}.weight"
        module = modules[owner := owner_of(name, modules)]
        part = ("down" if name.endswith(".down.weight") else "gate_up") if experts.is_mixture(module) else ""
        if part or (isinstance(module, nn.Linear) and _has_its_columns(module, _read(stored[key], 0))):
            for number in range(prod(stored[key].shape[:-2])):
                steps = (
                    partial(_read, stored[key], number),
                    partial(_encoded, formats[key]),
                    partial(write, key, number),
                )
                matrices.append(Matrix(f"{key}[{number}]" if part else key, Source(owner, part, number), *steps))
        elif not isinstance(module, nn.Embedding):
            unlike.append(key)
    if unlike:
        warnings.warn(
            f"rounded to nearest, as the model has no layer with the same columns: {some(unlike)}", stacklevel=2
        )
    solve_by_block(dense, matrices, samples, device)
    return blocks


def _name_of(key: str, names: Mapping[str, str]) -> str:
    """Return the model's name for a tensor or, if the reader splits or joins that, for one that has the same input."""
    block, _, module = key.removesuffix(".weight").rpartition(".")
    alike = next((group for group in _SAME_INPUT if module in group), ())
    return next((names[one] for one in (key, *(f"{block}.{other}.weight" for other in alike)) if one in names), "")


def _has_its_columns(layer: nn.Linear, stored: Tensor) -> bool:
    """The converter reorders the columns of a few matrices, though never of one that it splits or joins."""
    if stored.shape != layer.weight.shape:
        return stored.shape[1] == layer.in_features
    return torch.allclose(stored.abs().amax(0).float(), layer.weight.abs().amax(0).float(), rtol=2**-7)


def _read(stored: StoredTensor, number: int) -> Tensor:
    data = torch.from_numpy(stored.read(number, prod(stored.shape[:-2])))
    return data.view(torch_type(FLOATS[stored.kind])).view(stored.shape[-2:])


def _encoded(format: Any, weight: Tensor) -> PackedWeight:
    return GgufLinear.from_linear(linear_with(weight), format=format).packed
