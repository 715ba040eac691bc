"""The hooks through which `from_pretrained` handles packed layers."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

import quantplan.torch as qt
from quantplan.checkpoints.compressed_tensors.siblings import siblings
from quantplan.checkpoints.experts import WEIGHTS, Stacks
from quantplan.checkpoints.folder import Shards
from quantplan.checkpoints.native import Native
from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.formats import encoder
from quantplan.torch.formats.mx import nvfp4_global_scale
from quantplan.torch.integrations.methods import OwnMethod
from quantplan.torch.integrations.peft import WhilePreparing
from quantplan.torch.nn.linear import PackedLinear, linear_with
from quantplan.torch.nn.swapping import name_layers
from quantplan.torch.nn.unpacking import unpack
from quantplan.transformers import experts, layers, offloading, saving
from quantplan.transformers.choosing import chosen_modules
from quantplan.transformers.config import METHOD, QuantplanConfig
from quantplan.transformers.merged import keeping_tuning
from quantplan.transformers.naming import ends_of, owner_of, renamer, some


class Quantizer(HfQuantizer):
    quantization_config: QuantplanConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QuantplanConfig, **keywords: Any) -> None:
        super().__init__(copy.deepcopy(quantization_config), **keywords)
        self._waiting: dict[str, float] = {}  # by its key, the bytes for each value of a weight, until it is packed
        self._mixtures: dict[str, Any] = {}  # the dense modules that `PackedExperts` stand for, with no values
        self._stacks: dict[str, Stacks] = {}  # those that have been packed, for each of them
        self._siblings: dict[str, dict[str, Any]] = {}  # for a layer, the weights that share its scale, as they come
        self._loading: Any = None  # the model, until it has been loaded
        self._device_map: Any = None
        self._is_resident = self._has_files = False

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise UnsupportedError(
                "tp_plan and distributed_config: expected neither, as transformers cannot split packed layers: "
                "serve with vLLM's --tensor-parallel-size, or train with FSDP2 after shardable(model)"
            )
        files = keywords.get("checkpoint_files") or []
        self._is_resident = self.pre_quantized and not files and isinstance(keywords.get("device_map"), dict)
        self._loading, self._ends = model, ends_of(model)
        mixtures = ((name, one) for name, one in model.named_modules() if experts.is_mixture(one))
        self._mixtures = {name: experts.without_values(one) for name, one in mixtures}
        for owner in (model.get_submodule(name.rpartition(".")[0]) for name in self._mixtures):
            if not [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]:
                owner._is_hf_initialized = True  # or some would initialise the dense weights of their experts
        self._has_files = bool(files)
        packs_the_rest = vars(self.quantization_config).pop("packs_the_rest", False)  # as `load` may ask
        if self.pre_quantized:
            self._place_empty_layers(model)
        if not self.pre_quantized or packs_the_rest:
            self.pre_quantized = False  # so transformers brings weights to `pack`
            self._choose(model)
        model.all_tied_weights_keys = layers.dense_ties(model, all_submodels=True)
        if self.quantization_config.tied_head and self._ends.head:  # it gets its layer when that has been loaded
            model.set_submodule(self._ends.head, nn.Identity())
            model.all_tied_weights_keys = {}
        if files and all(file.endswith(".safetensors") for file in files):
            _refuse_misfits(model, Shards(files))
        self.validate_environment(device_map=keywords.get("device_map"))

    def validate_environment(self, *args: Any, device_map: Any = None, **keywords: Any) -> None:
        """transformers calls it again when it has worked out a map such as `"auto"`."""
        self._device_map = device_map
        for name, module in layers.packed_modules(self._loading) if self._loading else ():
            if offloading.is_offloaded(device_map, name):
                offloading.make_offloadable(module)

    def _place_empty_layers(self, model: Any) -> None:
        with blaming("quantization_config"):
            entries = Native.model_validate(self.quantization_config.to_dict()).layers
        rename, modules = renamer(model), dict(model.named_modules())
        held: dict[str, Stacks] = defaultdict(dict)  # by the name of a mixture or of a mixed stack, its stacks
        for entry in sorted(entries, key=lambda entry: {"MixedStack": 1, "PackedExperts": 2}.get(entry.type, 0)):
            for name in map(rename, entry.names):
                (owner, _, part), mixture = name.rpartition("."), self._mixtures.get(owner_of(name, modules))
                with blaming(name):
                    if name in self._mixtures:
                        model.set_submodule(name, experts.assembled(held[name], entry.settings, mixture))
                    elif mixture and entry.type == "MixedStack":
                        held[owner][part] = experts.empty_mixed_stack(
                            held[name], entry.settings, mixture.down_proj.dtype
                        )
                    elif mixture:
                        held[owner][part] = entry.empty_layer(mixture.down_proj.dtype)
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
                    for end in experts.weights_of(dense):
                        first = experts.as_rows(dense, getattr(dense, end))[0]
                        self._waiting[f"{name}.{end}"] = _bytes_for_each(config.pack(linear_with(first)))
                    continue
                layers.refuse_other(dense)
                self._waiting[f"{name}.weight"] = _bytes_for_each(config.pack(layers.as_linear(dense, dense.weight)))
        if config.format.lower() == "nvfp4" and "global_scale" not in config.fields:
            for group in map(dict.fromkeys, siblings(chosen)):
                self._siblings |= dict.fromkeys(group, group)

    def pack(self, model: Any, key: str, weight: Tensor) -> dict[str, Tensor]:
        """Put an empty layer in its place, and give the tensors for transformers to fill it with.

        Layers that share NVFP4's global scale wait for the last of them. A mixture's dense module holds its stacks,
        and goes on receiving its biases, until all has been loaded.
        """
        del self._waiting[key]
        name, _, end = key.rpartition(".")
        dense, config = model.get_submodule(name), self.quantization_config
        is_misaligned = bool(weight.data_ptr() % weight.itemsize)  # as in a mapped file whose header has no padding
        weight = weight.to(getattr(dense, end).dtype, copy=is_misaligned)
        if name in self._mixtures:
            rows = experts.as_rows(dense, weight)
            stack = PackedLinear.stack([config.pack(linear_with(one)) for one in rows])
            stack = keeping_tuning(model.config, f"{name}.{WEIGHTS[end]}", rows, stack)
            self._stacks.setdefault(name, {})[WEIGHTS[end]] = twin = layers.emptied(stack)
            delattr(dense, end)
            dense._is_hf_initialized = vars(twin)["_is_hf_initialized"] = True
            return self._place(model, f"{name}.{WEIGHTS[end]}", twin, stack)
        (weights := self._siblings.pop(name, {}))[name] = weight
        if any(one is None for one in weights.values()):
            return {}
        shared, state = {}, dict[str, Tensor]()
        if len(weights) > 1:
            shared["global_scale"] = nvfp4_global_scale(
                torch.stack([one.abs().max().cpu() for one in weights.values()])
            )
        for name, weight in weights.items():
            dense = model.get_submodule(name)
            own = {field: one.to(weight.device, copy=True) for field, one in shared.items()}
            layer = encoder(config.format, **config.fields, **own)(linear := layers.as_linear(dense, weight))
            layer = keeping_tuning(model.config, name, linear.weight, layer)
            (twin := layers.emptied(layer)).bias = getattr(dense, "bias", None)
            state |= self._place(model, name, layers.standing_for(dense, twin), layer)
        return state

    def _place(self, model: Any, name: str, module: nn.Module, layer: PackedLinear) -> dict[str, Tensor]:
        """Put in the `module` that has the empty twin of `layer`, and return the tensors to fill that with."""
        model.set_submodule(name, module)
        prefix = f"{name}.{'layer.' * isinstance(module, qt.PackedEmbedding)}"
        if offloading.is_offloaded(self._device_map, name):
            return offloading.state_to_offload(module, layer, prefix, offloading.place_of(self._device_map, name))
        return layer.state_dict(prefix=prefix)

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
            holder, dense = model.get_submodule(name), self._mixtures[name]
            for end, part in experts.weights_of(dense).items():
                if (bias := getattr(holder, f"{end}_bias", None)) is not None:
                    stacks[part].bias = bias
                    offloading.alias(stacks[part], "bias", f"{name}.{end}_bias")
            model.set_submodule(name, experts.assembled(stacks, experts.settings_for(dense), dense))
        self._stacks, self._mixtures, self._loading = {}, {}, None
        for module in model.modules():
            if isinstance(module, experts.PreroutedExperts):  # the dense module does not know it
                module.top_k = model.config.get_text_config().num_experts_per_tok
        offloading.finish(model)
        if self._has_files:
            _detach_from_files(model)
        if self.quantization_config.tied_head and self._ends.head:
            embedding = model.get_submodule(self._ends.embedding)
            model.set_submodule(self._ends.head, head := layers.linear_of(embedding))
            offloading.follow_device(model, head)
        vars(model).update({name: OwnMethod(method, model) for name, method in _METHODS.items()})
        model.is_loaded_in_8bit = WhilePreparing()
        saving.describe(model)
        return name_layers(model).eval()

    def is_serializable(self) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        """For `model.dequantize()`."""
        unpack(model, [""], dtype)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        vars(model).pop("is_loaded_in_8bit", None)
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


def _resize_token_embeddings(model: Any, new_num_tokens: int | None = None, *args: Any, **keywords: Any) -> Any:
    """New rows are there to be trained, so a packed embedding and head become dense."""
    rows = len(model.get_input_embeddings().weight)
    multiple = keywords.get("pad_to_multiple_of", args[0] if args else None) or 1
    if new_num_tokens not in (None, rows) or rows % multiple:
        unpack(model, [*filter(None, ends_of(model))])
    return type(model).resize_token_embeddings(model, new_num_tokens, *args, **keywords)


_METHODS: dict[str, Any] = {
    "get_expanded_tied_weights_keys": layers.dense_ties,
    "num_parameters": _num_parameters,
    "resize_token_embeddings": _resize_token_embeddings,
}


def register() -> None:
    register_quantization_config(METHOD)(QuantplanConfig)
    register_quantizer(METHOD)(Quantizer)
    saving.extend_save_pretrained()
