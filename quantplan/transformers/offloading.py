"""A `device_map` that leaves packed layers on the disk, or on the CPU beside a GPU.

accelerate offloads only parameters, so the planes of those layers become frozen parameters.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import quantplan.torch as qt
from quantplan.torch.nn.unpacking import linear_of
from quantplan.transformers.layers import packed_modules
from quantplan.transformers.naming import owner_of

# transformers leaves a tensor in the checkpoint if that has one of its name, so new codes go to the disk under another.
_CODES = "packed_codes"


def place_of(device_map: Mapping[str, Any], name: str) -> str:
    return str(device_map.get(owner_of(f"{name}.layer", device_map)))  # an embedding's tensors are those of its layer


def is_offloaded(device_map: Any, name: str) -> bool:
    if not isinstance(device_map, Mapping):
        return False
    place = place_of(device_map, name)
    return place == "disk" or (place == "cpu" and bool({*map(str, device_map.values())} - {"cpu", "disk"}))


def make_offloadable(module: nn.Module) -> None:
    qt.shardable(module)
    PreTrainedModel.dtype = property(_dtype)  # type: ignore[assignment]


def _dtype(model: nn.Module) -> torch.dtype:
    """Return the type of the first parameter of floats, as transformers does, unless that is a scale or FP8 codes."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_floating_point() and (name == "bias" or not isinstance(module, qt.PackedLinear)):
                return parameter.dtype
    return torch.get_default_dtype()


def state_to_offload(module: nn.Module, layer: qt.PackedLinear, prefix: str, place: str) -> dict[str, Tensor]:
    """Return what transformers is to offload of a `layer` that it has not seen. `module` has the empty twin."""
    make_offloadable(module)
    twin, state = linear_of(module), {}
    for name, tensor in layer.state_dict().items():
        if isinstance(twin._kept()[name], nn.Parameter):
            state[prefix + (_CODES if place == "disk" and name == "weight" else name)] = tensor
        else:
            setattr(twin, name, tensor)
    return state


def alias(layer: qt.PackedLinear, name: str, key: str) -> None:
    """If the layer is offloaded, have it fetch its tensor of that name from what transformers stored under `key`."""
    if getattr(hook := getattr(layer, "_hf_hook", None), "offload", False):
        weights = hook.weights_map  # type: ignore[union-attr]
        for table in weights.dataset.index, weights.dataset.state_dict:
            if key in table:
                table[weights.prefix + name] = table.pop(key)


def finish(model: Any) -> None:
    """Mend accelerate's hooks, for codes that went under another name and for layers that are read but not called."""
    for name, module in packed_modules(model):
        layer = linear_of(module)
        for plane in layer._planes().values():
            plane.requires_grad_(False)
        alias(layer, "weight", f"{name}.{'layer.' * (module is not layer)}{_CODES}")
        if module is not layer and getattr(getattr(layer, "_hf_hook", None), "offload", False):
            module.register_forward_pre_hook(_fetch)
            module.register_forward_hook(_release, always_call=True)


def follow_device(model: Any, head: qt.PackedLinear) -> None:
    """Bring its input to a tied head, which lies with the embedding."""
    if len({*getattr(model, "hf_device_map", {}).values()}) > 1 and not hasattr(head, "_hf_hook"):
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module  # which saving alone does not need

        add_hook_to_module(head, AlignDevicesHook(head.packed.device))


def _fetch(embedding: Any, args: tuple[Any, ...]) -> Any:
    return embedding.layer._hf_hook.pre_forward(embedding.layer, *args)[0]


def _release(embedding: Any, args: Any, output: Any) -> None:
    embedding.layer._hf_hook.post_forward(embedding.layer, output)
