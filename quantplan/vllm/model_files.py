"""The config and the tokenizer, which vLLM reads itself, as it needs to find them."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from vllm import envs
from vllm.transformers_utils.config import HFConfigParser, register_config_parser

from quantplan.checkpoints.opening import open_checkpoint
from quantplan.checkpoints.repository import Repository
from quantplan.interop.atomic import replacing_model
from quantplan.runtime.errors import UnsupportedError
from quantplan.vllm.engine import METHOD, rope_parameters


@register_config_parser(METHOD)
class ConfigParser(HFConfigParser):
    """It hides the checkpoint's scheme, for which vLLM and its models would take paths of their own."""

    def parse(self, *arguments: Any, **keywords: Any) -> tuple[dict[str, Any], Any]:
        fields, config = super().parse(*arguments, **keywords)
        stored = [vars(one).pop("quantization_config", None) for one in (config, config.get_text_config())]
        ours = {"quant_method": METHOD, "stored": next(filter(None, stored), None)}
        return {**fields, "quantization_config": ours}, config


def hub_options(revision: str | None, token: Any, download_dir: str | None) -> dict[str, Any]:
    return {"revision": revision, "token": token, "cache_dir": download_dir}


def folder_for_gguf(repository: Repository, gguf_file: str, with_tokenizer: bool) -> Path:
    """Write what the file's metadata stands for into vLLM's cache, as a model's folder with no weights.

    The folder is the same at each start, since its path is a part of the key of vLLM's compiled graphs.
    """
    checkpoint, path = open_checkpoint(repository, gguf_file, torch.device("cpu")), repository.file(gguf_file)
    config = AutoConfig.for_model(**checkpoint.config, dtype="bfloat16")
    if rope := getattr(config, "rope_parameters", None):
        config.rope_parameters = rope_parameters(rope)
    identity = repr((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns))
    folder = Path(envs.VLLM_CACHE_ROOT, METHOD, hashlib.sha256(identity.encode()).hexdigest()[:16])
    with replacing_model(folder) as draft:
        config.save_pretrained(draft)
        GenerationConfig.from_dict(checkpoint.generation_config or {}).save_pretrained(draft)
        if with_tokenizer and not (folder / "tokenizer.json").exists():  # converting a vocabulary takes seconds
            _tokenizer(path).save_pretrained(draft)
    return folder


def _tokenizer(path: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    except (AttributeError, IndexError, KeyError, OSError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{path}: expected a tokenizer that transformers can convert: give --tokenizer ({error!r})"
        ) from error
