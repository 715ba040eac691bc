"""The model loader, which runs in each worker."""

import hashlib
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.config import LoadConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import BaseModelLoader, DummyModelLoader, register_model_loader

import quantplan
import quantplan.torch as qt
from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.opening import open_checkpoint
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.walking import stored_modules
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.warming import warm_embedding, warm_layers
from quantplan.vllm import dummy, model_files
from quantplan.vllm.engine import METHOD
from quantplan.vllm.gates import fuse_gates
from quantplan.vllm.layers import pending_layers
from quantplan.vllm.options import Options
from quantplan.vllm.reading import read_into

logger = init_logger(f"vllm.{__name__}")


class ModelSource(NamedTuple):
    """What the user named, before `engine` changed the arguments. It travels as the loader's extra config."""

    name: str
    gguf_file: str | None
    model: str  # what vLLM was told in its place, which for a GGUF file is a folder of ours
    dummy: bool


@register_model_loader(METHOD)
class QuantplanLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        self._open(model_config, torch.device("cpu"))

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self._config, self._options = vllm_config, Options.of(vllm_config.additional_config)
        self._device = torch.empty(0, device=self.load_config.device or vllm_config.device_config.device).device
        self._checkpoint = self._open(model_config, self._device)
        if self._checkpoint is not None and _has_packed_head(self._checkpoint):
            model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = False
        try:
            model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        finally:
            del self._checkpoint
        _make_ready(model, vllm_config, self._device)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if not hasattr(self, "_checkpoint"):
            raise UnsupportedError("packed weights cannot be loaded again in place: start vLLM anew")
        checkpoint, options = self._checkpoint, self._options
        if checkpoint is None:
            DummyModelLoader(LoadConfig(load_format="dummy")).load_weights(model, model_config)
            if options.format is None and (stored := model_config.hf_config.quantization_config["stored"]):
                options = Options(**dummy.options_like(stored))
        elif options.format is not None and (found := _first_packed(checkpoint)):
            raise InvalidProblemError(f"format: expected none, as {found} is {checkpoint.method} already")
        layers = [*pending_layers(model, options, self._device)]
        if self._config.parallel_config.pipeline_parallel_size == 1:  # or else another stage may have the layer
            options.refuse_unmatched([name for layer in layers for name in layer.names])
        with torch.no_grad():
            if checkpoint is None:
                dummy.fill(layers, self._device)
            else:
                read_into(model, checkpoint, layers, model_config.dtype)
                if checkpoint.unused:
                    logger.info("Left in floats, though the checkpoint has scales: %s", ", ".join(checkpoint.unused))
            for layer in layers:
                if not layer.is_finished:
                    layer.finish()

    def _open(self, model_config: Any, device: torch.device) -> Checkpoint | None:
        """Return none for dummy weights. A GGUF file is always read, as its metadata names no format."""
        source = ModelSource(**self.load_config.model_loader_extra_config)
        is_gguf = source.gguf_file is not None and model_config.model == source.model  # and so no draft model
        if source.dummy and not is_gguf:
            return None
        name, gguf_file = (source.name, source.gguf_file) if is_gguf else (model_config.model, None)
        hub = model_files.hub_options(model_config.revision, model_config.hf_token, self.load_config.download_dir)
        return open_checkpoint(Repository(name, hub), gguf_file, device)


def _first_packed(checkpoint: Checkpoint) -> str | None:
    return next((module.name for module in stored_modules(checkpoint) if module.is_packed), None)


def _has_packed_head(checkpoint: Checkpoint) -> bool:
    """A tool that quantizes a tied head stores it beside the embedding, and may leave the config as it was."""
    return any(module.name.endswith("lm_head") and module.is_packed for module in stored_modules(checkpoint))


def _make_ready(model: nn.Module, config: Any, device: torch.device) -> None:
    """Apply the options that act on packed layers, and load every kernel that a step can need."""
    packed = {name: one for name, one in model.named_modules() if isinstance(one, qt.PackedLinear)}
    _refuse_adapters_on_experts(model, config.lora_config)
    if (options := Options.of(config.additional_config)).activations:
        qt.quantize_activations(model, options.activations, min_tokens=options.min_tokens)
    tokens = config.scheduler_config.max_num_batched_tokens
    # An adapter adds to the rows of gate and up before the activation, which must then stay apart.
    gates = {} if config.lora_config else {layer.parts[0]: layer.gate for layer in fuse_gates(model)}
    warm_layers(model, tokens, False, lambda layer: {"constant_weight": True, **gates.get(layer, {})})
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
            warm_embedding(partial(layer.quant_method.embedding, layer), tokens, device)

    # vLLM keeps compiled graphs under a hash of its config, and a graph holds each layer's format.
    key, settings = (
        f"{METHOD}_layers",
        [(name, layer.settings(), layer.packed.activations) for name, layer in packed.items()],
    )
    text = repr((quantplan.__version__, settings, config.additional_config.get(key)))  # a draft model comes second
    config.additional_config = {**config.additional_config, key: hashlib.sha256(text.encode()).hexdigest()}
    if formats := Counter(layer.format for layer in packed.values()):
        logger.info("Packed weights: %s", ", ".join(f"{count} in {name}" for name, count in formats.most_common()))
    else:
        logger.warning("No weight is packed: to quantize a dense checkpoint, give a format in --additional-config")


def _refuse_adapters_on_experts(model: nn.Module, lora_config: Any) -> None:
    """vLLM puts an adapter on experts by running kernels of its own in their place."""
    if lora_config is not None and "experts" in (lora_config.target_modules or ["experts"]):
        for name in (name for name, one in model.named_modules() if isinstance(one, qt.PackedExperts)):
            raise UnsupportedError(f"{name}: packed experts take no adapter: leave them out of --lora-target-modules")
