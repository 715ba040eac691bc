"""`export`: writing a model as compressed-tensors."""

import copy
import os
from typing import Any

from torch import nn

from quantplan.checkpoints.compressed_tensors.writer import write
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.transformers.layers import packed_modules


def export(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a model of affine, scaled and MX layers as compressed-tensors, which vLLM and transformers open.

    The tokenizer is the caller's to save. If a layer has no form there, nothing is written.
    """
    modules = dict(packed_modules(model))
    if not modules:
        raise InvalidProblemError("model: expected packed layers, got no packed layer: use save_pretrained")
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise InvalidProblemError("model: expected no adapters: merge or unload them first")
    if os.path.isfile(folder):
        raise InvalidProblemError(f"{folder}: expected a folder, got a file")
    state = {key: one for key, one in model.state_dict().items() if key.rpartition(".")[0] not in modules}
    dense = [name for name, one in model.named_modules() if isinstance(one, nn.Linear) and name not in modules]
    config, tensors = write(modules, dense)
    if conv1ds := modules.keys() & {*getattr(getattr(model, "hf_quantizer", None), "conv1ds", ())}:
        raise UnsupportedError(f"{min(conv1ds)}: compressed-tensors has no form for a Conv1D")

    stand_in = copy.copy(model)  # it shares the modules
    stand_in.hf_quantizer, stand_in.config = None, copy.deepcopy(model.config)
    stand_in.config.quantization_config = config
    stand_in.save_pretrained(folder, state_dict=state | tensors)
