"""`export`: writing a model as compressed-tensors."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming

import quantplan.torch as qt
from quantplan.checkpoints.compressed_tensors.writer import Writer, renames_weight
from quantplan.checkpoints.experts import STACKS
from quantplan.checkpoints.native import activations_of
from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.unpacking import conv1d_of, outermost_packed, to_dense
from quantplan.transformers import experts, saving
from quantplan.transformers.architectures import SPLIT_FOR_COMPRESSED_TENSORS
from quantplan.transformers.naming import ends_of, some

_UNLESS = "unless you pass only_vllm=True"


def export(model: Any, folder: str | os.PathLike[str], *, only_vllm: bool = False) -> None:
    """Write a model of affine, scaled and MX layers as compressed-tensors, which vLLM and transformers open.

    If either could not, nothing is written. transformers takes fewer kinds of experts, and with `only_vllm` it is left
    out of account. The tokenizer is the caller's to save.
    """
    packed = dict(outermost_packed(model))
    stand_in, state, writer = saving.stand_in_for(model), _without(model.state_dict(), packed), Writer()
    _refuse_unfit(model, packed)
    stand_in._weight_conversions = conversions = saving.usual_conversions(model)
    if stand_in.config.quantization_config.tied_head:
        del packed[ends_of(model).head]
    decoded = {name for name, one in packed.items() if isinstance(one, qt.PackedEmbedding)}
    renamed = [name for name, one in packed.items() if isinstance(one, qt.PackedLinear) and renames_weight(one)]
    if not only_vllm and (needed := _needing_their_weights(model, renamed)):
        warnings.warn(f"export writes {some(needed)} dense, as transformers needs, {_UNLESS}", stacklevel=2)
        decoded |= needed

    names, head = _namer(conversions), model.get_output_embeddings()
    for name, module in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[0] in packed:
            continue
        with blaming(name):
            if name in decoded:
                module = to_dense(module, model.dtype)
                state |= module.state_dict(prefix=f"{name}.")
            if name in packed and isinstance(module, qt.PackedLinear):
                if any(saving.converts(one, [name]) for one in conversions):
                    raise UnsupportedError("its usual checkpoints join or rearrange this weight: skip the layer")
                state |= writer.linear(names(name), module, is_head=module is head)
            elif isinstance(module, qt.PackedExperts):
                parts = _part_names(model, conversions, only_vllm)
                first = [f"{name}.0.{part}" for part in parts.values()]
                is_renamed = any(names(one)[-1].rpartition(".")[2] not in parts.values() for one in first)
                if is_renamed or any(saving.converts(one, first) for one in conversions):
                    raise UnsupportedError("its usual checkpoints have no layers for each expert: use save_pretrained")
                state |= writer.experts(name, module, parts)
            elif experts.is_mixture(module):
                if _is_split(model) and not only_vllm:
                    raise UnsupportedError(f"transformers would expect these experts to be packed too, {_UNLESS}")
                writer.dense_experts(name)
            elif _is_projection(module):
                writer.dense(names(name))
    if not only_vllm and not _is_split(model):
        writer.fit_experts_to_transformers(_UNLESS)
    stand_in.config.quantization_config = writer.config()
    saving.write(stand_in, folder, state_dict=state)


def _refuse_unfit(model: Any, packed: Mapping[str, Any]) -> None:
    if all(isinstance(one, qt.PackedEmbedding) for one in packed.values()):
        raise InvalidProblemError("model: expected packed layers, got no packed layer: use save_pretrained")
    if conv1ds := [name for name, one in packed.items() if conv1d_of(one)]:
        raise UnsupportedError(f"{some(conv1ds)}: compressed-tensors has no form for a Conv1D")
    if absent := [name for name, one in model.state_dict().items() if one.is_meta]:
        raise UnsupportedError(f"{some(absent)}: expected its values, got none: load the model with no offloading")
    if quantizing := [name for name, one in model.named_modules() if activations_of(one)]:
        raise UnsupportedError(
            f"{some(quantizing)}: an export would not quantize its activations: "
            "call quantize_activations(model, None) first, or use save_pretrained"
        )
    if unused := getattr(getattr(model.config, "quantization_config", None), "unused", None):
        raise UnsupportedError(
            f"its checkpoint had {', '.join(unused)}, which quantplan does not use, and an export would lack: "
            "serve that checkpoint itself"
        )


def _without(state: Mapping[str, Tensor], modules: Collection[str]) -> dict[str, Tensor]:
    starts = tuple(f"{name}." for name in modules)
    return {key: one for key, one in state.items() if not key.startswith(starts)}


def _is_projection(module: Any) -> bool:
    """A router of any class counts, as vLLM has a linear layer for it."""
    is_embedding = isinstance(module, nn.Embedding | qt.PackedEmbedding)
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2 and not is_embedding


def _is_split(model: Any) -> bool:
    return model.config.get_text_config().model_type in SPLIT_FOR_COMPRESSED_TENSORS


def _namer(conversions: Sequence[Any]) -> Callable[[str], list[str]]:
    """It gives a layer's name in the model, by which transformers knows it, and in the files, by which vLLM does."""
    renamings = [one.reverse_transform() for one in reversed(conversions) if isinstance(one, WeightRenaming)]

    def names(name: str) -> list[str]:
        key = f"{name}.weight"
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        return [*dict.fromkeys([name, key.removesuffix(".weight")])]

    return names


def _part_names(model: Any, conversions: Sequence[Any], only_vllm: bool) -> dict[str, str]:
    """Return what the architecture's checkpoints call one expert's gate, up and down layers."""
    sources = " ".join(source for one in conversions for source in one.source_patterns)
    if found := {STACKS[part]: part for part in re.findall(r"experts\W+(\w+)\W+weight", sources) if part in STACKS}:
        return found
    if not only_vllm and not _is_split(model):
        raise UnsupportedError(f"transformers reads no quantized experts of a {type(model).__name__}, {_UNLESS}")
    return {part: f"{part}_proj" for part in ("gate", "up", "down")}


def _needing_their_weights(model: Any, names: Iterable[str]) -> set[str]:
    """Return the layers with no `weight` in which transformers would fail, as it initialises even what it has read."""
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    needed = set()
    for name in names:
        path = [skeleton.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count(".") + 2)]
        weight = path[-1].weight
        del path[-1].weight
        try:
            for module in path:
                if isinstance(module, PreTrainedModel):
                    owner = module
                owner._init_weights(module)
        except AttributeError:
            needed.add(name)
        path[-1].weight = weight
    return needed
