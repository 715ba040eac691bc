"""`save_pretrained` of a model that has packed layers, however it came by them."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

import quantplan.torch as qt
from quantplan.checkpoints import native
from quantplan.interop.atomic import replacing_model
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.stacks import MixedStack
from quantplan.torch.nn.unpacking import conv1d_of, in_own_layout, linear_of
from quantplan.transformers.config import QuantplanConfig
from quantplan.transformers.layers import dense_ties, packed_modules
from quantplan.transformers.merged import record_merged
from quantplan.transformers.naming import ends_of

_PLAIN_SAVE: Callable[..., None] = PreTrainedModel.save_pretrained


def describe(model: Any) -> None:
    """Have its config tell its layers as they are now, since swapping packs some and merging makes some dense."""
    own = getattr(model.config, "quantization_config", None) or {"format": "custom", "layers": []}
    config = own if isinstance(own, QuantplanConfig) else QuantplanConfig.from_dict(own)
    modules, (embedding, head) = dict(packed_modules(model)), ends_of(model)
    config.tied_head = embedding in modules and linear_of(modules[embedding]) is modules.get(head)
    if (embedding in modules or head in modules) and not dense_ties(model, all_submodels=True):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = config.tied_head
    if config.tied_head:
        del modules[head]
    mixtures = [(name, one) for name, one in model.named_modules() if isinstance(one, qt.PackedExperts | MixedStack)]
    config.layers = native.describe([*((name, linear_of(one)) for name, one in modules.items()), *mixtures])
    model.config.quantization_config = config
    record_merged(model)


def stand_in_for(model: Any) -> Any:
    """Return a model on the same modules, whose config tells them as they are and may be changed further."""
    if any(name.endswith((".base_layer", ".modules_to_save")) for name, _ in model.named_modules()):
        raise InvalidProblemError("model: expected no adapters: merge or unload them first, or save the PeftModel")
    if (other := getattr(model, "hf_quantizer", None)) and not isinstance(other.quantization_config, QuantplanConfig):
        raise UnsupportedError(f"model: expected only our packed layers, got those of {type(other).__name__} too")
    for name, layer in [*model.named_modules()]:
        if conv1d_of(layer):  # a merge leaves an `nn.Linear`
            model.set_submodule(name, in_own_layout(layer))
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), hf_quantizer=None, config=copy.deepcopy(model.config))
    describe(stand_in)
    return stand_in


def usual_conversions(model: Any) -> list[Any]:
    """Return what turns the tensors of the architecture's usual checkpoints into the model's. Saving reverses them."""
    return [one for one in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(one, PrefixChange)]


def converts(conversion: Any, layers: Iterable[str]) -> bool:
    """Tell whether it joins, splits or rearranges the weight of one of these layers, which would spoil codes."""
    if not isinstance(conversion, WeightConverter):
        return False
    reverse = conversion.reverse_transform()
    return any(reverse.rename_source_key(f"{name}.weight")[1] for name in layers)


def write(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Do what transformers' `save_pretrained` does, all or nothing."""
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(folder).name)
    with replacing_model(folder) as draft:
        try:
            _PLAIN_SAVE(model, str(draft), **options)
        except SafetensorError as error:  # which tells of a full disk only in its text
            if found := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1])), str(draft)) from error
            raise


@wraps(_PLAIN_SAVE)
def _save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> None:
    options |= dict(zip([*signature(_PLAIN_SAVE).parameters][2:], args, strict=False))
    is_ours = isinstance(getattr(self.config, "quantization_config", None), QuantplanConfig)
    if not is_ours and not any(isinstance(one, qt.PackedLinear) or conv1d_of(one) for one in self.modules()):
        return _PLAIN_SAVE(self, save_directory, **options)
    if not getattr(self, "_hf_peft_config_loaded", False):  # or else it writes only the adapter
        self = stand_in_for(self)
        config, head = self.config.quantization_config, f"{ends_of(self).head}."
        state = options.get("state_dict") or self.state_dict()
        options["state_dict"] = {
            key: one for key, one in state.items() if not (config.tied_head and key.startswith(head))
        }
        used, layers = vars(self).get("_weight_conversions"), dict(packed_modules(self))
        conversions = usual_conversions(self) if used is None else used
        self._weight_conversions = [one for one in conversions if not converts(one, layers)]
        if not config.layers:  # a dense model, which any tool can open
            del self.config.quantization_config
    return write(self, save_directory, **options)


def extend_save_pretrained() -> None:
    """A quantizer's hooks come too late to keep the old files, and a model whose layers were swapped has none."""
    PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[method-assign]
