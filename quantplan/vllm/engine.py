"""All that depends on vLLM's version, or has no public hook.

No hook lets a method of quantization choose the loader, or lets a `.gguf` file be the model. So two methods of
`EngineArgs` are wrapped, and change the arguments only if those ask for us.
"""

import os
from functools import cache, wraps
from importlib import import_module
from math import log
from typing import Any

import vllm
from packaging.version import Version
from vllm.engine.arg_utils import EngineArgs

from quantplan.runtime.errors import UnsupportedError

METHOD = "quantplan"  # also the name of our loader and of our parser of configs
OLDEST, NEWEST = (0, 26), (0, 36)
_LOAD_FORMATS = "auto", "hf", "safetensors", "gguf", "dummy"


@cache
def install() -> None:
    if _is_supported():
        import_module("quantplan.vllm.config")
    create_engine_config, create_model_config = EngineArgs.create_engine_config, EngineArgs.create_model_config

    @wraps(create_engine_config)
    def engine_config(args: Any, *others: Any, **keywords: Any) -> Any:
        _prepare(args)
        return create_engine_config(args, *others, **keywords)

    @wraps(create_model_config)
    def model_config(args: Any, *others: Any, **keywords: Any) -> Any:
        _prepare(args)
        config = create_model_config(args, *others, **keywords)
        if config.quantization != METHOD or args.quantization == METHOD:
            return config
        args.quantization = METHOD  # a model that we saved asks for us itself
        return model_config(args, *others, **keywords)

    EngineArgs.create_engine_config, EngineArgs.create_model_config = engine_config, model_config


def _is_supported() -> bool:
    return OLDEST <= Version(vllm.__version__).release[:2] <= NEWEST


def _prepare(args: Any) -> None:
    """Point the arguments at our loader and our parser, if they ask for us and do not yet."""
    if args.quantization != METHOD or args.load_format == METHOD:
        return
    if not _is_supported():
        expected = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise UnsupportedError(f"vllm: expected a version from {expected}, got {vllm.__version__}")
    from quantplan.checkpoints.opening import locate
    from quantplan.vllm import loader, model_files
    from quantplan.vllm.options import Options

    options = Options.of(args.additional_config)
    _refuse_conflicts(args)
    hub = model_files.hub_options(args.revision, args.hf_token, args.download_dir)
    repository, gguf_file = locate(args.model, options.gguf_file, hub)
    if gguf_file is not None:
        with_tokenizer = args.tokenizer in (None, args.model) and not args.skip_tokenizer_init
        args.served_model_name = args.served_model_name or args.model
        args.model = str(model_files.folder_for_gguf(repository, gguf_file, with_tokenizer))
        args.tokenizer = args.model if with_tokenizer else args.tokenizer
    name = os.path.abspath(repository.name) if os.path.isdir(repository.name) else repository.name
    source = loader.ModelSource(name, gguf_file, args.model, dummy=args.load_format == "dummy")
    args.load_format, args.config_format, args.model_loader_extra_config = METHOD, METHOD, source._asdict()


def _refuse_conflicts(args: Any) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "load_format": _LOAD_FORMATS,
        "config_format": ("auto", "hf"),
        "model_loader_extra_config": ({},),
        "cpu_offload_gb": (0,),  # vLLM offloads parameters, and packed weights are buffers
        "offload_group_size": (0,),
    }
    for name, values in allowed.items():
        if (given := getattr(args, name, values[0])) not in values:
            expected = " or ".join(map(str, values))
            raise UnsupportedError(f"{name}: expected {expected} with --quantization {METHOD}, got {given!r}")


def set_method(layer: Any, method: Any) -> None:
    """Give a layer the method for its weight, which is known only once that has been read."""
    layer.quant_method = method
    if getattr(layer, "use_fused_embedding", False):  # newer versions' kernel for a sharded table of floats
        layer.use_fused_embedding = False


def rope_parameters(given: dict[str, Any]) -> dict[str, Any]:
    """Return transformers' parameters with the gain on the sines and cosines under vLLM's names for it too."""
    if (gain := given.get("attention_factor")) is None:
        return given
    if given["rope_type"] == "longrope":
        return given | {"short_mscale": gain, "long_mscale": gain}
    return given | {"attn_factor": gain / (1 + 0.1 * log(max(given["factor"], 1)))}  # older versions' YaRN
