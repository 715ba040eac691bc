"""`load`: from a checkpoint of any tool to a model whose weights stay packed."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from quantplan.checkpoints import native
from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.opening import locate, open_checkpoint
from quantplan.checkpoints.repository import HUB_OPTIONS
from quantplan.checkpoints.stored import FLOATS, blaming
from quantplan.interop.devices import device_name, open_device
from quantplan.interop.elements import ElementLike
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.activations import checked_codes, quantize_activations
from quantplan.torch.nn.linear import PackedLinear
from quantplan.transformers import experts, layers
from quantplan.transformers.choosing import is_written_to
from quantplan.transformers.config import METHOD, QuantplanConfig
from quantplan.transformers.naming import ends_of, owner_of, rearranger, renamer, some
from quantplan.transformers.options import class_of, config_of, fields_of, generation_config_of, split_options
from quantplan.transformers.text_adapters import refuse_text_adapters

_OTHER_HEADS = re.compile(r"^(\w+\.)?(pooler|seq_relationship)\.")
_FOR_TRAINING = "masked_spec_embed"  # wav2vec 2.0 masks its input with it, and fine-tuned checkpoints have none


def load(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | os.PathLike[str] | None = None,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    activations: ElementLike | None = None,
    **options: Any,
) -> Any:
    """A model of the class that its checkpoint names, with its weights packed, from a folder, a hub name or a `.gguf`.

    `gguf_file` names a file within the folder or the hub's repository. `dtype` is that of the activations and of what
    is dense: the checkpoint's own, or for GGUF f32 on the CPU and bf16 on a GPU. `options` are `from_pretrained`'s,
    such as `revision`, `attn_implementation` or a `QuantplanConfig` for the dense layers. Each is obeyed or refused.
    `activations` is `s8` or `fp8e4m3`, for `quantize_activations`.
    """
    hub = {option: options.pop(option) for option in HUB_OPTIONS if option in options}
    given, variant, older_dtype = (options.pop(option, None) for option in ("config", "variant", "torch_dtype"))
    wants_report, place = options.pop("output_loading_info", False), usable_device(device)
    checked_codes(activations, "activations")
    options, changes = split_options(options)
    if "device_map" in options and place.type != "cpu":
        raise InvalidProblemError("device: expected it or a device_map, got both")

    repository, gguf_file = locate(name_or_path, gguf_file, hub)
    checkpoint = open_checkpoint(repository, gguf_file, place, config=fields_of(given, hub), variant=variant)
    config, keywords = config_of(checkpoint.config, changes)
    kind, asked = class_of(config, keywords), options.get("quantization_config")
    if checkpoint.method and not isinstance(asked, QuantplanConfig | None):
        raise InvalidProblemError(
            f"quantization_config: expected a QuantplanConfig, as it is {checkpoint.method} already"
        )
    defaults: dict[str, Any] = {
        "device_map": {"": place},
        "dtype": _dtype(dtype, older_dtype, checkpoint),
        "output_loading_info": True,
    }
    if kind.can_generate():
        defaults["generation_config"] = generation_config_of(kind, checkpoint, config, changes)
    if attention := getattr(given, "_attn_implementation", None):
        defaults["attn_implementation"] = attention
    options = defaults | options | keywords

    if checkpoint.method == METHOD or (asked and not checkpoint.method):  # transformers reads these files as they are
        if checkpoint.method:
            _set_quantization(config, checkpoint.quantization, options)
        model, report = kind.from_pretrained(repository.name, config=config, variant=variant, **hub, **options)
    else:
        if gguf_file is None and repository.json("adapter_config.json") is not None:
            raise UnsupportedError(
                f"{repository.name}: expected a model alone: move its adapter, and give it to PeftModel"
            )
        state = _convert(checkpoint, _skeleton(kind, config, options["dtype"], keywords), config, options)
        model, report = kind.from_pretrained(None, config=config, state_dict=state, **options)
        model.name_or_path = model.config.name_or_path = repository.name
        model._gguf_file = gguf_file  # where `calibrate` and `compare` find its tokenizer
    if missing := [key for key in report["missing_keys"] if not key.endswith(_FOR_TRAINING)]:
        raise InvalidProblemError(f"{some(missing)}: expected this tensor in {repository.name}, got none")
    if unexpected := [key for key in report["unexpected_keys"] if not _is_spare(key, model, checkpoint)]:
        raise InvalidProblemError(f"{some(unexpected)}: expected no such tensor in {repository.name}, given its config")
    if activations is not None:
        quantize_activations(model, activations)
    refuse_text_adapters(model)
    return (model, report) if wants_report else model


def _is_spare(key: str, model: Any, checkpoint: Checkpoint) -> bool:
    """Whether a tensor that the model did not take is a head from BERT's pretraining, or a tied head's second copy."""
    rename, ends = renamer(model), ends_of(model)
    if rename(key) != f"{ends.head}.weight":
        return bool(_OTHER_HEADS.search(key))
    keys = {rename(name): key for key, name in checkpoint.names.items()}
    both = [checkpoint.tensor(keys[name]) for end in ends if (name := f"{end}.weight") in keys]
    return len(both) == 2 and torch.equal(*both)


def usable_device(device: Any) -> torch.device:
    name = device_name(f"cuda:{device}" if type(device) is int else device)
    if name != "cpu" and (open_device(name).gpu is None or not torch.cuda.is_available()):
        raise UnsupportedError(f"device: expected the CPU or a GPU that torch can use, got {name}")
    return torch.device(name)


def _dtype(dtype: Any, torch_dtype: Any, checkpoint: Checkpoint) -> torch.dtype:
    named = (checkpoint.dtype if one == "auto" else one for one in (dtype, torch_dtype) if one is not None)
    found = [vars(torch).get(one, one) if isinstance(one, str) else one for one in named] or [checkpoint.dtype]
    if found[0] != found[-1]:
        raise InvalidProblemError(f"torch_dtype: expected the same as dtype, {found[0]}, got {found[-1]}")
    if found[0] not in FLOATS:
        raise UnsupportedError(f"dtype: expected {' or '.join(map(str, FLOATS))}, got {found[0]!r}")
    return found[0]


def _skeleton(kind: Any, config: Any, dtype: torch.dtype, keywords: Mapping[str, Any]) -> Any:
    """Return the dense model, on the meta device."""
    try:
        with torch.device("meta"):
            return kind._from_config(copy.deepcopy(config), dtype=dtype, **keywords)
    except ImportError as error:
        raise UnsupportedError(f"{kind.__name__}: {' '.join(str(error).split())}") from error
    except (ArithmeticError, AssertionError, KeyError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidProblemError(f"config.json: expected one that {kind.__name__} takes: {cause}") from error


def _set_quantization(config: Any, packed: Mapping[str, Any], options: dict[str, Any]) -> None:
    """Describe the packed layers. Beside those, transformers would pass over a config for the dense ones."""
    config.quantization_config = {**packed, "quant_method": METHOD}
    if asked := options.pop("quantization_config", None):
        request = {name: getattr(asked, name) for name in ("format", "skip", "include", "fields")}
        config.quantization_config |= request | {"packs_the_rest": True}


def _convert(checkpoint: Checkpoint, skeleton: Any, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the tensors that `save_pretrained` would have written, and make `config` the one that goes with them."""
    state, packed = _read(checkpoint, skeleton)
    if packed:
        described = {"format": checkpoint.method, "layers": native.describe(packed.items())}
        described |= {"unused": unused} if (unused := checkpoint.unused) else {}  # type: ignore[dict-item]
        tied_head = _settle_tie(skeleton, config, state, packed)
        _set_quantization(config, {**described, "tied_head": tied_head}, options)
    return state


def _read(checkpoint: Checkpoint, skeleton: Any) -> tuple[dict[str, Any], dict[str, nn.Module]]:
    """A module at a time. `skeleton` is the dense model, on the meta device."""
    modules, expected = dict(skeleton.named_modules(remove_duplicate=False)), _expected(skeleton)
    state, packed = dict[str, Any](), dict[str, nn.Module]()
    for owner, keys in tqdm(_by_module(checkpoint, skeleton, modules).items(), desc="Reading weights"):
        dense, prefix = modules[owner], f"{owner}.".lstrip(".")
        values: dict[str, Tensor] = {}
        if experts.is_mixture(dense) and checkpoint.is_packed(keys):
            _prefix_of(keys)
            with blaming(owner):
                mixture = experts.from_checkpoint(checkpoint.stacks(keys, owner, dense.num_experts), dense)
            if setting := native.activations_of(mixture.down):  # which gate and up lose when they are joined
                quantize_activations(mixture, **setting)
            packed |= mixture.named_modules(prefix=owner)
            state |= mixture.state_dict(prefix=prefix)
            continue
        if layers.is_matrix(dense) and checkpoint.is_packed(keys):
            layer = checkpoint.layer(_prefix_of(keys), owner)
            with blaming(owner):
                module = layers.standing_for(dense, _without_idle_bias(layer, dense))
            if is_written_to(skeleton, owner):
                module = layer.to_linear(dense.weight.dtype)
            else:
                packed[owner] = layer
            state |= module.state_dict(prefix=prefix)
            continue
        own = {end: key for end, key in keys.items() if end in ("weight", "bias") or prefix + end not in expected}
        if experts.is_mixture(dense) and "down.weight" in keys:  # as GGUF has them
            values, keys = experts.dense_state(dense, {end: checkpoint.tensor(key) for end, key in keys.items()}), {}
        elif (
            (weight := expected.get(f"{prefix}weight")) is not None and weight.dim() == 2 and checkpoint.is_packed(own)
        ):
            values, keys = checkpoint.decoded(own, owner), {end: keys[end] for end in keys.keys() - own.keys()}
        for end, one in values.items():
            if prefix + end in expected:
                state[prefix + end] = _dense(one, prefix + end, expected[prefix + end])
            elif end != "bias" or one.any():
                state[prefix + end] = one
        for end, key in keys.items():
            if prefix + end in expected:
                state[prefix + end] = _dense(checkpoint.tensor(key), key, expected[prefix + end])
            else:
                state[key] = checkpoint.unread(key)
    return state, packed


def _expected(skeleton: Any) -> dict[str, Tensor]:
    """Return its tensors, of which those that transformers may keep in f32 must not be rounded on the way."""
    wide = [*(skeleton._keep_in_fp32_modules or ()), *(skeleton._keep_in_fp32_modules_strict or ())]
    state = skeleton.state_dict().items()
    return {key: one.float() if one.is_floating_point() and any(map(key.count, wide)) else one for key, one in state}


def _by_module(checkpoint: Checkpoint, skeleton: Any, modules: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return the keys that each module owns, by the ends of their names."""
    owned, is_rearranged = defaultdict[str, dict[str, str]](dict), rearranger(skeleton)
    for key, name in zip(checkpoint.names, map(renamer(skeleton), checkpoint.names.values()), strict=True):
        owner = owner_of(name, modules)
        layer, _, end = name.rpartition(".")
        if (
            not experts.is_mixture(modules[owner])
            and is_rearranged(f"{layer}.weight")
            and checkpoint.is_packed({end: key})
        ):
            raise UnsupportedError(
                f"{layer}: transformers splits, joins or permutes this weight of a {type(skeleton).__name__}, "
                "which quantplan cannot do to a packed one"
            )
        if (first := owned[owner].setdefault(name.removeprefix(f"{owner}."), key)) != key:
            raise InvalidProblemError(f"{key}: expected no such tensor, as {first} is the model's {name} too")
    return owned


def _prefix_of(keys: Mapping[str, str]) -> str:
    """A reader sees only the tensors under one prefix, so a module may have no others."""
    prefixes = {key.removesuffix(end): key for end, key in keys.items() if key.endswith(end)}
    if len(prefixes) > 1:
        raise InvalidProblemError(f"{' and '.join(prefixes.values())}: expected one name for their module, got two")
    return next(iter(prefixes), "")


def _without_idle_bias(layer: PackedLinear, dense: nn.Module) -> PackedLinear:
    """AutoGPTQ gave every layer a bias of zeros."""
    if layer.bias is not None and getattr(dense, "bias", None) is None and not layer.bias.any():
        layer.bias = None
    return layer


def _dense(tensor: Tensor, key: str, expected: Tensor) -> Tensor:
    """Vectors keep their type, since transformers holds some of them in f32."""
    if tensor.squeeze().shape == expected.squeeze().shape:
        tensor = tensor.reshape(expected.shape)
    layers.refuse_unlike(key, tensor, expected)
    return tensor.to(expected.dtype) if tensor.dim() > 1 else tensor


def _settle_tie(skeleton: Any, config: Any, state: Mapping[str, Any], packed: Mapping[str, nn.Module]) -> bool:
    """Whether the head is the embedding's packed layer. If either is packed and both are stored, they are not tied."""
    embedding, head = ends_of(skeleton)
    if f"{head}.weight" not in skeleton.all_tied_weights_keys or not {embedding, head} & packed.keys():
        return False
    config.tie_word_embeddings = tied = f"{head}.weight" not in state
    return tied
