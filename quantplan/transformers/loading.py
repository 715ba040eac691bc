"""`load`: from a checkpoint of any tool to a model whose weights stay packed."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import tqdm

from quantplan.checkpoints import native
from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.folder import Folder
from quantplan.checkpoints.gguf.files import GgufFiles
from quantplan.checkpoints.repository import HUB_OPTIONS, Repository
from quantplan.checkpoints.stored import FLOATS, blaming
from quantplan.interop.devices import device_name, open_device
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.linear import PackedLinear
from quantplan.transformers import experts, layers
from quantplan.transformers.choosing import is_written_to
from quantplan.transformers.config import METHOD
from quantplan.transformers.naming import ends_of, owner_of, renamer, some

_MODELS: Any = AutoModelForCausalLM


def load(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | os.PathLike[str] | None = None,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Any:
    """A causal language model whose weights stay packed, from a folder, a hub name or a `.gguf` file.

    `gguf_file` names a file within the folder or the hub's repository. `dtype` is that of the activations and of what
    is dense: the checkpoint's own, or for GGUF f32 on the CPU and bf16 on a GPU. `options` are `from_pretrained`'s,
    such as `revision`, `attn_implementation` or a `quantization_config` for a dense checkpoint.
    """
    name, place = os.path.expanduser(name_or_path), _device(device)
    hub = {option: options.pop(option) for option in HUB_OPTIONS if option in options}
    if options.pop("trust_remote_code", False):
        raise UnsupportedError("trust_remote_code: expected False, as nothing in a checkpoint is run as code")
    if gguf_file is None and (name.lower().endswith(".gguf") or os.path.isfile(name)) and not os.path.isdir(name):
        if not os.path.isfile(name):
            raise InvalidProblemError(f"{name}: expected this file, got none")
        repository, gguf_file = Repository(str(Path(name).parent), hub), Path(name).name
    else:
        repository = Repository(name, hub)
    checkpoint = Folder(repository, place) if gguf_file is None else GgufFiles(repository, os.fspath(gguf_file), place)
    config = _config(checkpoint, repository)
    if options.get("quantization_config") is None:  # `from_pretrained` would put that in place of the checkpoint's
        options.pop("quantization_config", None)
    if checkpoint.method and "quantization_config" in options:
        raise InvalidProblemError(f"quantization_config: expected none, as {name} is {checkpoint.method} already")

    options = {"device_map": {"": place}, **options, "dtype": _dtype(dtype, checkpoint), "output_loading_info": True}
    if checkpoint.method == METHOD or "quantization_config" in options:
        model, report = _MODELS.from_pretrained(name, trust_remote_code=False, **hub, **options)
    else:
        model, report = _convert(checkpoint, config, options)
        model.name_or_path = model.config.name_or_path = name
    if missing := report["missing_keys"]:
        raise InvalidProblemError(f"{some(missing)}: expected this tensor in {name}, got none")
    if unexpected := report["unexpected_keys"]:
        raise InvalidProblemError(f"{some(unexpected)}: expected no such tensor in {name}, given its config")
    return model


def _device(device: Any) -> torch.device:
    name = device_name(f"cuda:{device}" if type(device) is int else device)
    if name != "cpu" and (open_device(name).gpu is None or not torch.cuda.is_available()):
        raise UnsupportedError(f"device: expected the CPU or a GPU that torch can use, got {name}")
    return torch.device(name)


def _dtype(dtype: Any, checkpoint: Checkpoint) -> torch.dtype:
    found = checkpoint.dtype if dtype in (None, "auto") else vars(torch).get(dtype, dtype)
    if found not in FLOATS:
        raise UnsupportedError(f"dtype: expected {' or '.join(map(str, FLOATS))}, got {found!r}")
    return found


def _config(checkpoint: Checkpoint, repository: Repository) -> Any:
    """Return that of a class that transformers itself has, with no `quantization_config`."""
    if not isinstance(checkpoint, Folder):
        return AutoConfig.for_model(**checkpoint.config)
    try:
        config = AutoConfig.from_pretrained(repository.name, trust_remote_code=False, **repository.options)
    except (StrictDataclassError, AttributeError, OSError, TypeError, ValueError) as error:
        raise InvalidProblemError(f"{repository.file('config.json')}: {error}") from error
    for one in config, config.get_text_config(decoder=True):
        vars(one).pop("quantization_config", None)
    return config


def _convert(checkpoint: Checkpoint, config: Any, options: dict[str, Any]) -> Any:
    """Turn its tensors into those that `save_pretrained` would have written, and have transformers take them."""
    for option in [one for one in options if one != "dtype" and hasattr(config, one)]:
        setattr(config, option, options.pop(option))
    try:
        with torch.device("meta"):
            skeleton = _MODELS.from_config(config, dtype=options["dtype"], trust_remote_code=False)
    except (ArithmeticError, KeyError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidProblemError(f"expected the config of a causal language model: {cause}") from error
    state, packed = _read(checkpoint, skeleton)
    if packed:
        tied_head = _settle_tie(skeleton, state, packed)
        described = {"format": checkpoint.method, "layers": native.describe(packed.items()), "tied_head": tied_head}
        skeleton.config.quantization_config = {"quant_method": METHOD, **described}
    generation = GenerationConfig.from_dict(checkpoint.generation_config) if checkpoint.generation_config else None
    options = {"generation_config": generation, **options}
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, **options)


def _read(checkpoint: Checkpoint, skeleton: Any) -> tuple[dict[str, Any], dict[str, nn.Module]]:
    """A module at a time. `skeleton` is the dense model, on the meta device."""
    modules, expected = dict(skeleton.named_modules(remove_duplicate=False)), skeleton.state_dict()
    owned: dict[str, dict[str, str]] = defaultdict(dict)
    for key, name in zip(checkpoint.names, map(renamer(skeleton), checkpoint.names.values()), strict=True):
        owner = owner_of(name, modules)
        owned[owner][name.removeprefix(f"{owner}.")] = key
    state, packed = dict[str, Any](), dict[str, nn.Module]()
    for owner, keys in tqdm(owned.items(), desc="Reading weights"):
        dense = modules[owner]
        if experts.is_mixture(dense) and checkpoint.is_packed(keys):
            with blaming(owner):
                mixture = experts.from_checkpoint(checkpoint.stacks(keys, owner, dense.num_experts), dense)
            packed |= mixture.named_modules(prefix=owner)
            state |= mixture.state_dict(prefix=f"{owner}.")
            continue
        if layers.holds_matrices(dense) and checkpoint.is_packed(keys):
            layer = _layer(checkpoint, owner, keys)
            with blaming(owner):
                module = layers.standing_for(dense, _without_idle_bias(layer, dense))
            if is_written_to(skeleton, owner):
                module = layer.to_linear(dense.weight.dtype)
            else:
                packed[owner] = layer
            state |= module.state_dict(prefix=f"{owner}.")
            continue
        if experts.is_mixture(dense) and "down.weight" in keys:  # as GGUF has them
            own = experts.dense_state(dense, {end: checkpoint.tensor(key) for end, key in keys.items()})
            state |= {(name := f"{owner}.{end}"): _dense(one, name, expected[name]) for end, one in own.items()}
            continue
        for end, key in keys.items():
            if (name := f"{owner}.{end}".removeprefix(".")) in expected:
                state[name] = _dense(checkpoint.tensor(key), key, expected[name])
            else:
                state[key] = checkpoint.unread(key)
    return state, packed


def _layer(checkpoint: Checkpoint, name: str, keys: Mapping[str, str]) -> PackedLinear:
    end, key = next(iter(keys.items()))
    return checkpoint.layer(key.removesuffix(end), name)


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


def _settle_tie(skeleton: Any, state: Mapping[str, Any], packed: Mapping[str, nn.Module]) -> bool:
    """Whether the head is the embedding's packed layer. If either is packed and both are stored, they are not tied."""
    embedding, head = ends_of(skeleton)
    if f"{head}.weight" not in skeleton.all_tied_weights_keys or not {embedding, head} & packed.keys():
        return False
    skeleton.config.tie_word_embeddings = tied = f"{head}.weight" not in state
    return tied
