"""The keywords of `from_pretrained`, each of which `load` obeys or refuses, and the configs that they change."""

import copy
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.repository import Repository
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

# `from_pretrained` obeys these whatever the checkpoint is.
_PASSED_ON = """
    allow_all_kernels attn_implementation device_map disable_mmap experts_implementation generation_config kernel_config
    kernels_mode low_cpu_mem_usage max_memory offload_buffers offload_folder offload_state_dict quantization_config
    use_kernels
"""
# Each of these may have only its default, for this reason.
_FIXED: dict[str, tuple[Any, str]] = {
    "trust_remote_code": (False, "nothing in a checkpoint is run as code"),
    "weights_only": (True, "nothing in a checkpoint is run as code"),
    "use_safetensors": (True, "weights must be in safetensors or GGUF"),
    "ignore_mismatched_sizes": (False, "no tensor is replaced by noise"),
    **dict.fromkeys(["from_tf", "from_flax"], (False, "weights must be in safetensors or GGUF")),
    **dict.fromkeys(["state_dict", "key_mapping", "fusion_config"], (None, "tensors are read as they are stored")),
    **dict.fromkeys(["adapter_kwargs", "adapter_name"], (None, "adapters are PeftModel's to load")),
    "proxies": (None, "the hub's client takes them from HTTPS_PROXY"),
    **dict.fromkeys(
        ["tp_plan", "tp_size", "device_mesh", "distributed_config"], (None, "it takes vLLM to shard packed layers")
    ),
}
# For a config that names no class of transformers, the first of these that has one for it.
_TASKS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM"


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return those to pass on, and those that must be fields of the config or keywords of the model's class."""
    for name, (default, why) in _FIXED.items():
        if options.get(name) not in (None, default):
            raise UnsupportedError(f"{name}: expected {default}, as {why}")
    if options.get("max_memory") is not None and not isinstance(options.get("device_map"), str):
        raise InvalidProblemError("max_memory: expected it only with a device_map such as 'auto'")
    passed = {name: options[name] for name in _PASSED_ON.split() if options.get(name) is not None}
    return passed, {name: one for name, one in options.items() if name not in (*_FIXED, *_PASSED_ON.split())}


def fields_of(config: Any, hub: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what the keyword `config` says, which may be a config or the place of one."""
    if config is None or isinstance(config, PreTrainedConfig):
        return None if config is None else dict(json.loads(config.to_json_string(use_diff=False)))
    if not isinstance(config, str | os.PathLike):
        raise InvalidProblemError(f"config: expected a PreTrainedConfig or its path, got a {type(config).__name__}")
    path = Path(config).expanduser()
    repository, name = Repository(str(path), hub), "config.json"
    if path.is_file():
        repository, name = Repository(str(path.parent), {}), path.name
    if (fields := repository.json(name)) is None:
        raise repository.missing(name)
    return fields


def config_of(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config of a class that transformers itself has, and the `changes` that are no fields of it."""
    if str(kind := fields.get("model_type")) not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"config.json: expected a model_type that transformers {transformers.__version__} has, got {kind!r}"
        )
    with TemporaryDirectory() as folder:  # only a file gets all of transformers' care for older configs
        (path := Path(folder, "config.json")).write_text(json.dumps(fields, default=lambda array: array.tolist()))
        try:
            config, others = AutoConfig.from_pretrained(
                path, trust_remote_code=False, return_unused_kwargs=True, **copy.deepcopy(changes)
            )
        except (
            StrictDataclassError,
            ArithmeticError,
            AttributeError,
            KeyError,
            OSError,
            TypeError,
            ValueError,
        ) as error:
            raise InvalidProblemError(f"config.json: {error}") from error
    for one in config, config.get_text_config(decoder=True):
        if not _is_token(getattr(one, "pad_token_id", None), one, negative=True):
            one.pad_token_id = None  # no embedding can be built with it
    return config, {name: one for name, one in changes.items() if name in others}


def class_of(config: Any, keywords: Mapping[str, Any]) -> Any:
    """Return the class that the config names, which must take these keywords."""
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    found = [one for one in named if isinstance(one, type) and issubclass(one, PreTrainedModel)]
    found = [one for one in found if one.config_class and isinstance(config, one.config_class)]
    tasks = (*(getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS), transformers.MODEL_MAPPING)
    for task in tasks if not found else ():
        usual = task.get(type(config), ())
        found += [one for one in (usual if isinstance(usual, tuple) else [usual]) if one.config_class is type(config)]
    if not found:
        raise UnsupportedError(f"expected a config for which transformers has a model, got a {type(config).__name__}")
    taken = inspect.signature(found[0].__init__).parameters.values()
    if unknown := keywords.keys() - {one.name for one in taken if one.default is not one.empty}:
        raise InvalidProblemError(f"{min(unknown)}: expected a keyword of from_pretrained, or a field of the config")
    return found[0]


def generation_config_of(kind: Any, checkpoint: Checkpoint, config: Any, changes: Mapping[str, Any]) -> Any:
    """If it has none, or an empty one, that of the model's config, of which the file may hold more than the class."""
    own, special = checkpoint.generation_config, getattr(kind, "generation_config_class", GenerationConfig)
    try:
        if special is not GenerationConfig:  # a diffusion model's, say, which has other fields
            return special.from_dict({**own}) if own else None
        own = {**(own or GenerationConfig.from_model_config(checkpoint.config | config.to_dict()).to_diff_dict())}
        own |= {name: one for name, one in changes.items() if name in vars(GenerationConfig())}
        if not _is_token(own.get("pad_token_id"), config.get_text_config(decoder=True)):
            del own["pad_token_id"]
        return GenerationConfig.from_dict(own)
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidProblemError(f"generation_config.json: {error}") from error


def _is_token(id: Any, config: Any, negative: bool = False) -> bool:
    size = getattr(config, "vocab_size", None)
    return not (isinstance(id, int) and isinstance(size, int)) or -size * negative <= id < size
