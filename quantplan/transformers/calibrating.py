"""`calibrate`: packing a dense model so that its outputs change as little as they can."""

import copy
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from quantplan.checkpoints.experts import WEIGHTS
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear, PackedWeight
from quantplan.torch.formats import encoder
from quantplan.torch.nn.base import making_state
from quantplan.torch.nn.linear import linear_with
from quantplan.transformers import experts, layers, saving
from quantplan.transformers.config import QuantplanConfig
from quantplan.transformers.loading import load
from quantplan.transformers.merged import merged_from, was_merged_from
from quantplan.transformers.running import working_device
from quantplan.transformers.samples import Data, samples_of
from quantplan.transformers.solving import Matrix, Source, solve_by_block


def calibrate(name_or_model: Any, config: QuantplanConfig, data: Data, *, device: Any = None) -> Any:
    """Return a model packed in `config`'s format by GPTQ, from a dense one or from its folder or hub name.

    `data` is texts, or a tensor of token ids with a row for each sample. The work is done on `device`, by default a GPU
    if there is one, a block at a time. The dense model is left as it is, and the result lies where that does.
    """
    if not isinstance(config, QuantplanConfig):
        raise InvalidProblemError(f"config: expected a QuantplanConfig, got a {type(config).__name__}")
    place = working_device(device)
    dense = load(name_or_model) if isinstance(name_or_model, str | os.PathLike) else name_or_model
    refuse_unless_dense(dense)
    return calibrated(dense, config, samples_of(data, dense, joined=True), place)


def refuse_unless_dense(model: Any) -> None:
    if not hasattr(type(model), "get_decoder"):
        raise InvalidProblemError(f"model: expected one of transformers, got a {type(model).__name__}")
    if not isinstance(getattr(model.config, "quantization_config", None), QuantplanConfig | None):
        raise InvalidProblemError(f"{model.name_or_path or 'model'}: expected a dense model, got a quantized one")
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) or hasattr(module, "base_layer"):
            got = "is quantized already" if isinstance(module, PackedLinear) else "has an adapter"
            raise InvalidProblemError(f"{model.name_or_path or 'model'}: expected a dense model, but {name} {got}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise UnsupportedError(f"{name}: expected its values, got none: load the model whole, on the CPU")
        if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise InvalidProblemError(f"{name}: expected finite weights, got NaN or infinity")


def calibrated(dense: Any, config: QuantplanConfig, samples: Sequence[Tensor], device: torch.device) -> Any:
    """Round the whole model to nearest, which settles every layer's format, and then choose each weight again."""
    if limits := config.fields.keys() & {"q_min", "q_max"}:
        raise UnsupportedError(f"{min(limits)}: expected none, as calibration uses every code of the format")
    with making_state():
        model = rounded(dense, config)
        solve_by_block(dense, [*matrices_of(dense, model, config)], samples, device)
    return model


def rounded(dense: Any, config: QuantplanConfig) -> Any:
    """Return a copy that is packed as if it were being loaded, and that shares no memory with the dense model."""
    own = saving.stand_in_for(dense).config
    del own.quantization_config
    options = {"quantization_config": config, "dtype": dense.dtype, "device_map": {"": dense.device}}
    model = type(dense).from_pretrained(None, config=own, state_dict=dense.state_dict(), **options)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model.name_or_path = model.config.name_or_path = dense.name_or_path
    model._gguf_file = getattr(dense, "_gguf_file", None)
    if dense.can_generate():
        model.generation_config = copy.deepcopy(dense.generation_config)
    return model


def matrices_of(dense: Any, model: Any, config: QuantplanConfig) -> Iterator[Matrix]:
    """Yield those of `dense` that are packed in `model`, and are written there.

    An embedding has no Hessian but that of a head which is tied to it, and which is the more sensitive of the two. What
    was merged from this very format has been rounded so as to keep its tuning.
    """

    def matrix(label: str, source: Source, weight: Tensor, packed: PackedWeight) -> Matrix:
        return Matrix(label, source, lambda: weight, partial(_encoded, config, packed), partial(_overwrite, packed))

    modules, record = dict(layers.packed_modules(model)), merged_from(dense)
    for name, module in modules.items():
        if not isinstance(module, PackedLinear) or was_merged_from(record, name, packed := module.packed):
            continue
        if module.experts:
            owner, _, part = name.rpartition(".")
            mixture, end = dense.get_submodule(owner), next(end for end in WEIGHTS if WEIGHTS[end] == part)
            for expert, weight in enumerate(experts.as_rows(mixture, getattr(mixture, end))):
                yield matrix(f"{name}[{expert}]", Source(owner, part, expert), weight, packed.expert(expert))
        else:
            layer = dense.get_submodule(name)
            yield matrix(name, Source(name), layer.weight.T if isinstance(layer, Conv1D) else layer.weight, packed)


def _encoded(config: QuantplanConfig, like: PackedWeight, weight: Tensor) -> PackedWeight:
    """NVFP4 keeps its global scale, which the layers that an engine joins must share."""
    shared = {name: float(plane) for name, plane in like.planes.items() if name == "global_scale"}
    return encoder(config.format, **config.fields | shared)(linear_with(weight)).packed


def _overwrite(target: PackedWeight, source: PackedWeight) -> None:
    for name, plane in target.planes.items():
        plane.copy_(source.planes[name])
