"""The hooks through which `from_pretrained` and `save_pretrained` handle packed layers."""

import copy
from collections.abc import Mapping
from typing import Any

from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

import quantplan.torch as qt
from quantplan.checkpoints.experts import WEIGHTS, Stacks
from quantplan.checkpoints.folder import Shards
from quantplan.checkpoints.native import Native, describe
from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.integrations.methods import OwnMethod
from quantplan.torch.nn.linear import PackedLinear, linear_with
from quantplan.torch.nn.swapping import name_layers
from quantplan.transformers import experts, layers
from quantplan.transformers.choosing import chosen_modules
from quantplan.transformers.config import METHOD, QuantplanConfig
from quantplan.transformers.naming import ends_of, owner_of, renamer, some


class Quantizer(HfQuantizer):
    quantization_config: QuantplanConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QuantplanConfig, **keywords: Any) -> None:
        super().__init__(copy.deepcopy(quantization_config), **keywords)
        self._waiting: dict[str, float] = {}  # by its key, the bytes for each value of a weight, until it is packed
        self._mixtures: dict[str, Any] = {}  # the dense modules that `PackedExperts` stand for, with no values
        self._stacks: dict[str, Stacks] = {}  # those that have been packed, for each of them
        self.conv1ds: list[str] = []
        self._is_resident = self._has_files = False

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        files = keywords.get("checkpoint_files") or []
        self._is_resident = self.pre_quantized and not files and isinstance(keywords.get("device_map"), dict)
        self.conv1ds = [name for name, one in model.named_modules() if isinstance(one, Conv1D)]
        self._ends = ends_of(model)
        self._mixtures = {name: one for name, one in model.named_modules() if experts.is_mixture(one)}
        self._has_files = bool(files)
        packs_the_rest = vars(self.quantization_config).pop("packs_the_rest", False)  # as `load` may ask
        if self.pre_quantized:
            self._place_empty_layers(model)
        if not self.pre_quantized or packs_the_rest:
            self.pre_quantized = False  # so transformers brings weights to `pack`
            self._choose(model)
        if self.quantization_config.tied_head and self._ends.head:  # it gets its layer when that has been loaded
            model.set_submodule(self._ends.head, nn.Identity())
            model.all_tied_weights_keys, model._tied_weights_keys = {}, {}
        if files and all(file.endswith(".safetensors") for file in files):
            _refuse_misfits(model, Shards(files))

    def _place_empty_layers(self, model: Any) -> None:
        with blaming("quantization_config"):
            entries = Native.model_validate(self.quantization_config.to_dict()).layers
        rename, modules = renamer(model), dict(model.named_modules())
        stacks: dict[str, Stacks] = {name: {} for name in self._mixtures}
        for entry in sorted(entries, key=lambda entry: entry.type == "PackedExperts"):
            for name in map(rename, entry.names):
                owner, _, part = name.rpartition(".")
                with blaming(name):
                    if owner in stacks:
                        stacks[owner][part] = entry.empty_layer(modules[owner].down_proj.dtype)
                    elif name in stacks:
                        model.set_submodule(name, experts.assembled(stacks[name], entry.settings, modules[name]))
                    elif name in modules:  # another task's model has no head
                        layers.refuse_other(dense := modules[name])
                        model.set_submodule(name, layers.standing_for(dense, entry.empty_layer(dense.weight.dtype)))

    def _choose(self, model: Any) -> None:
        config, (embedding, head) = self.quantization_config, self._ends
        chosen, tied = chosen_modules(model, config), model.all_tied_weights_keys
        shared = {key.removesuffix(".weight") for pair in tied.items() for key in pair}
        if config.tied_head and config.layers and not isinstance(model.get_input_embeddings(), nn.Embedding):
            chosen.pop(head, None)  # it is packed already
        else:
            config.tied_head = bool(shared & chosen.keys())
        if asked := shared & chosen.keys():
            if tied != {f"{head}.weight": f"{embedding}.weight"}:
                raise UnsupportedError(f"{some(asked)}: expected it to be tied only as a head is to its embedding")
            chosen = {name: one for name, one in chosen.items() if name != head} | {
                embedding: model.get_input_embeddings()
            }
        for name, dense in chosen.items():
            with blaming(name):
                if name in self._mixtures:
                    experts.settings_for(dense)
                    for end in WEIGHTS:
                        first = experts.as_rows(dense, getattr(dense, end))[0]
                        self._waiting[f"{name}.{end}"] = _bytes_for_each(config.pack(linear_with(first)))
                    continue
                layers.refuse_other(dense)
                self._waiting[f"{name}.weight"] = _bytes_for_each(config.pack(layers.as_linear(dense, dense.weight)))

    def pack(self, model: Any, key: str, weight: Tensor) -> dict[str, Tensor]:
        """Put an empty layer in its place, and give the tensors for transformers to fill it with.

        A mixture's dense module holds its stacks, and goes on receiving its biases, until all has been loaded.
        """
        del self._waiting[key]
        name, _, end = key.rpartition(".")
        dense, pack = model.get_submodule(name), self.quantization_config.pack
        weight = weight.to(getattr(dense, end).dtype)
        if name in self._mixtures:
            stack = PackedLinear.stack([pack(linear_with(one)) for one in experts.as_rows(dense, weight)])
            part = WEIGHTS[end]
            self._stacks.setdefault(name, {})[part] = twin = layers.emptied(stack)
            dense.register_module(part, twin)
            dense._is_hf_initialized = True
            return stack.state_dict(prefix=f"{name}.{part}.")
        layer = pack(layers.as_linear(dense, weight))
        (twin := layers.emptied(layer)).bias = getattr(dense, "bias", None)
        model.set_submodule(name, layers.standing_for(dense, twin))
        return layer.state_dict(prefix=f"{name}.{'layer.' * isinstance(dense, nn.Embedding)}")

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        return param_name in self._waiting

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers reserves that much memory ahead, which would double that of tensors that are there already."""
        if self.param_needs_quantization(model, param_name):
            return self._waiting[param_name]
        return 0 if self._is_resident else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Pack(self)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        if self._waiting:
            raise InvalidProblemError(f"{some(self._waiting)}: expected this tensor, got none")
        for name, stacks in self._stacks.items():
            dense = self._mixtures[name]
            for end, part in WEIGHTS.items():
                delattr(dense, part)
                stacks[part].bias = getattr(dense, f"{end}_bias", None)
            model.set_submodule(name, experts.assembled(stacks, experts.settings_for(dense), dense))
        self._stacks = {}
        if self._has_files:
            _detach_from_files(model)
        if self.quantization_config.tied_head and self._ends.head:
            embedding = model.get_submodule(self._ends.embedding)
            model.set_submodule(self._ends.head, head := layers.linear_of(embedding))
            if len({*getattr(model, "hf_device_map", {}).values()}) > 1:
                add_hook_to_module(head, AlignDevicesHook(head.packed.device))
        model.num_parameters = OwnMethod(_num_parameters, model)
        self._describe(model)
        return name_layers(model).eval()

    def _describe(self, model: Any) -> None:
        """As it is now, since merging an adapter makes layers dense."""
        config, modules = self.quantization_config, dict(layers.packed_modules(model))
        embedding, head = ends_of(model)
        config.tied_head = embedding in modules and layers.linear_of(modules[embedding]) is modules.get(head)
        if embedding in modules or head in modules:
            model.config.tie_word_embeddings = config.tied_head
        if config.tied_head:
            del modules[head]
        described = [(name, layers.linear_of(one)) for name, one in modules.items()]
        config.layers = describe([*described, *_packed_experts(model)])
        model.config.quantization_config = config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        for name in self.conv1ds:
            if type(merged := model.get_submodule(name)) is nn.Linear:
                model.set_submodule(name, layers.as_conv1d(merged))
        self._describe(model)
        config, state, head = self.quantization_config, model.state_dict(), f"{ends_of(model).head}."
        if not config.layers:  # a dense model, which any tool can open
            self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return {key: one for key, one in state.items() if not (config.tied_head and key.startswith(head))}, {}

    def is_serializable(self) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        """For `model.dequantize()`."""
        for name, mixture in _packed_experts(model):
            model.set_submodule(name, experts.unpacked(mixture, self._mixtures[name], dtype))
        for name, module in dict(layers.packed_modules(model)).items():
            dense = module.to_embedding(dtype) if isinstance(module, qt.PackedEmbedding) else module.to_linear(dtype)
            model.set_submodule(name, layers.as_conv1d(dense) if name in self.conv1ds else dense)
        if self.quantization_config.tied_head:
            vars(model).pop("_tied_weights_keys", None)
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
            model.tie_weights()
        return model


class _Pack(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: Mapping[str, Any], *others: Any, **keywords: Any) -> dict[str, Any]:
        state = {}
        for key, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            if not self.quantizer.param_needs_quantization(keywords["model"], key):
                state[key] = weight
                continue
            state |= self.quantizer.pack(keywords["model"], key, weight)
            keywords["missing_keys"].discard(key)
        return state


def _bytes_for_each(layer: PackedLinear) -> float:
    return sum(one.nbytes for one in layer.buffers()) / max(layer.in_features * layer.out_features, 1)


def _packed_experts(model: Any) -> list[tuple[str, qt.PackedExperts]]:
    return [(name, one) for name, one in model.named_modules() if isinstance(one, qt.PackedExperts)]


def _refuse_misfits(model: Any, shards: Shards) -> None:
    """transformers would fill a missing tensor with noise, and convert one of another type."""
    rename, state = renamer(model), model.state_dict()
    keys = {rename(key): key for key in shards}
    packed = {key for name, one in layers.packed_modules(model) for key in one.state_dict(prefix=f"{name}.")}
    if missing := packed - keys.keys():
        raise InvalidProblemError(f"{some(missing)}: expected this tensor, got none")
    owners = {name for name, _ in layers.packed_modules(model)}
    if unknown := [key for name, key in keys.items() if name not in packed and owner_of(name, owners)]:
        raise UnsupportedError(
            f"{some(unknown)}: expected no such tensor, as quantplan would not apply it to its layer"
        )
    for name in state.keys() & keys.keys():
        exactly = name in packed and not name.endswith(".bias")
        layers.refuse_unlike(keys[name], shards.like(keys[name]), state[name], exactly)


def _detach_from_files(model: Any) -> None:
    """On the CPU transformers maps its files, so a change to one would change the model, and a cut would kill it."""
    for tensor in {*model.parameters(), *model.buffers()}:
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """A packed weight counts as the values that it stands for."""
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    modules = [one for _, one in layers.packed_modules(model)]
    embeddings = {layers.linear_of(one) for one in modules if isinstance(one, qt.PackedEmbedding)}
    for layer in {*map(layers.linear_of, modules)}:
        count -= sum(one.numel() for name, one in layer.named_parameters() if name != "bias")  # after `shardable`
        values = (layer.experts or 1) * layer.in_features * layer.out_features
        count += 0 if exclude_embeddings and layer in embeddings else values
    return count


def register() -> None:
    register_quantization_config(METHOD)(QuantplanConfig)
    register_quantizer(METHOD)(Quantizer)
