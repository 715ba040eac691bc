"""From a checkpoint to a model of vLLM's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.utils.torch_utils import set_default_torch_dtype

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.stored import blaming
from quantplan.checkpoints.walking import StoredModule, stored_modules
from quantplan.runtime.errors import InvalidProblemError
from quantplan.vllm import experts
from quantplan.vllm.layers import Pending, PendingExperts
from quantplan.vllm.tracing import Origin, Source

# By `model_type`, the ends of the names of transformers' `Conv1D` layers, whose dense weights vLLM expects transposed.
_TRANSPOSED = {"gpt2": (".c_attn", ".c_fc", ".c_proj")}


def read_into(model: Any, checkpoint: Checkpoint, layers: Sequence[Pending], dtype: torch.dtype) -> None:
    """Have the model load the checkpoint as it would a dense one. Packed experts go straight to their layers."""
    model_type = str(checkpoint.config.get("model_type"))
    to_model, to_files = _renamers(model_type)
    mixtures = {_numbers(one.layer.layer_name): one for one in layers if isinstance(one, PendingExperts)}
    is_gguf, parameters = (
        checkpoint.method == "gguf",
        {name: (one.shape, one.dtype) for name, one in model.named_parameters()},
    )

    def weights() -> Iterator[tuple[str, Tensor]]:
        quantized = [one for one in layers if one.is_quantized]
        for module in stored_modules(checkpoint, to_model):
            if module.is_experts and (module.is_packed or "down.weight" in module.keys):  # or floats as GGUF has them
                if mixture := mixtures.get(_numbers(module.name)):  # or else another stage's, or a draft model's
                    _read_experts(module, mixture)
            else:
                for name, tensor in _tensors(module, dtype, module.name.endswith(_TRANSPOSED.get(model_type, ()))):
                    if is_gguf:
                        name = to_files(name)
                        tensor = _fitted(tensor, *parameters[name]) if name in parameters else tensor
                    yield name, tensor
            for layer in quantized:  # at once, so that the floats of only a few layers are ever held
                if not layer.is_finished and layer.is_loaded:
                    layer.finish()

    needed = _other_parameters(model) & parameters.keys()  # a shared one has only its first name
    loaded = model.load_weights(weights())
    if loaded is not None and (missing := needed - {*loaded}):  # which vLLM checks only in a dense model
        raise InvalidProblemError(f"{min(missing)}: expected this tensor in the checkpoint, got none")


def _tensors(module: StoredModule, dtype: torch.dtype, transposed: bool) -> Iterator[tuple[str, Tensor]]:
    if not module.is_packed:
        for end, key in module.keys.items():
            yield f"{module.name}.{end}".removeprefix("."), module.checkpoint.tensor(key)
        return
    with set_default_torch_dtype(torch.float32):
        layer = module.layer()
    origin = Origin(module.name, layer.packed.shape, layer.bias is not None and bool(layer.bias.any()))
    weight = Source.whole(origin, replace(layer.packed, dtype=dtype))
    yield f"{module.name}.weight", weight.T if transposed else weight
    if layer.bias is not None:
        yield f"{module.name}.bias", layer.bias.detach()


def _fitted(tensor: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """GGUF has every vector in f32, and drops a leading axis of extent 1."""
    return (tensor[None] if shape == (1, *tensor.shape) else tensor).to(dtype)


def _read_experts(module: StoredModule, mixture: PendingExperts) -> None:
    with blaming(module.name), set_default_torch_dtype(torch.float32):
        if mixture.is_loaded or mixture.is_finished:
            raise InvalidProblemError(f"expected one set of experts for {mixture.name}, got this one too")
        if module.is_packed:
            mixture.hold(experts.from_stacks(mixture.layer, *module.stacks(mixture.layer.moe_config.num_experts)))
        else:
            experts.load_floats(mixture.layer, {end: module.checkpoint.tensor(key) for end, key in module.keys.items()})


def _numbers(name: str) -> tuple[str, ...]:
    """A block's number tells which experts are meant, however a model has renamed them. A draft's have `mtp` too."""
    return tuple(part for part in name.split(".") if part.isdecimal() or part == "mtp")


def _renamers(model_type: str) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """vLLM knows tensors by their names in files. Return the way to those in a model of transformers, and back."""
    there = [one for one in get_checkpoint_conversion_mapping(model_type) or () if isinstance(one, WeightRenaming)]

    def renamer(renamings: Sequence[Any]) -> Callable[[str], str]:
        def rename(name: str) -> str:
            for renaming in renamings:
                name, _ = renaming.rename_source_key(name)
            return name

        return rename

    return renamer(there), renamer([one.reverse_transform() for one in reversed(there)])


def _other_parameters(model: Any) -> set[str]:
    """Return the names of those that no method of quantization has made. A method's are counted by the row."""
    return {
        f"{path}.{end}".removeprefix(".")
        for path, module in model.named_modules()
        for end, _ in module.named_parameters(recurse=False)
        if end == "bias" or not hasattr(module, "quant_method")
    }
