"""Checkpoints that compressed-tensors and `gguf` write. Those of GPTQ and AWQ come from tools/write_checkpoints.py."""

import copy
import json
import shutil
from pathlib import Path

import gguf
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support.weights import write_gguf

STORED = Path(__file__).with_name("checkpoints")


def by_compressed_tensors(model, folder, **groups):
    """With scales from each block's range, as llm-compressor's simplest recipe has them."""
    model = copy.deepcopy(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, (down, across) = layer.weight.data, torch.atleast_2d(layer.weight_scale).shape
            blocks, divisor = weight.view(down, len(weight) // down, across, -1), None
            if hasattr(layer, "weight_global_scale"):
                layer.weight_global_scale.data = divisor = generate_gparam(weight.min(), weight.max())
            scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, divisor)
            given = {"weight_scale": scale, "weight_zero_point": zero_point, "input_global_scale": torch.tensor(50)}
            given |= {"input_scale": torch.tensor(0.05), "input_zero_point": torch.tensor(0)}
            if scheme.input_activations and not scheme.input_activations.symmetric:
                given["input_zero_point"] = torch.tensor(-9)
            for name in filter(lambda name: hasattr(layer, name), given):
                getattr(layer, name).data.copy_(given[name].view_as(getattr(layer, name)))
            layer.quantization_status = QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def by_gguf(model, path, format_of, *, tensors=None, metadata=(), **options):
    """Writes `model` as llama.cpp's converter would, and gives a copy that has the weights of `gguf`'s decoder."""
    config, model = model.config, copy.deepcopy(model)
    name = {"mixtral": "llama", "gpt_oss": "gpt-oss"}.get(config.model_type, config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, name, **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([chr(256 + one) for one in range(config.vocab_size)])
    writer.add_token_types([1] * config.vocab_size)
    writer.add_eos_token_id(2)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, _type_of(value))

    architecture = {name: one for one, name in gguf.MODEL_ARCH_NAMES.items()}[name]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    views = {names.get_name(key, (".weight", ".bias")): one.data for key, one in model.named_parameters()}
    for key, values in (views | (tensors(model) if tensors else {})).items():
        if key is None or values is None:
            continue
        kind = gguf.GGMLQuantizationType[format_of(key) if values.dim() > 1 and "weight" in key else "F32"]
        blocks = gguf.quantize(values.contiguous().numpy(), kind)
        values.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        if name == "llama" and (heads := {"attn_q": 4, "attn_k": 2}.get(key.split(".")[-2])):
            blocks = blocks.reshape(heads, 2, -1, *blocks.shape[1:]).swapaxes(1, 2).reshape(blocks.shape)
        writer.add_tensor(key, blocks, raw_dtype=kind)
    write_gguf(writer)
    return model


def _type_of(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)


def edited_gguf(source, path, *, metadata=(), tensors=()):
    """A copy with changes. A tensor is an array, or its blocks and their type. What becomes `None` is left out."""
    reader = gguf.GGUFReader(source)
    fields = {key: one.contents() for key, one in reader.fields.items() if not key.startswith("GGUF.")} | dict(metadata)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if key not in metadata:
            writer.add_key_value(key, value, *reader.fields[key].types)
        elif value is not None:
            writer.add_key_value(key, value, _type_of(value))
    stored = {one.name: (one.data, one.tensor_type) for one in reader.tensors}
    for key, one in (stored | dict(tensors(stored) if callable(tensors) else tensors)).items():
        if one is not None:
            data, kind = one if isinstance(one, tuple) else (one, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    write_gguf(writer)
    return path


def edited(source, folder, *, tensors=None, quantization=(), **config):
    """A copy of a checkpoint with changes. A tensor that becomes `None` is left out."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    fields = json.loads((folder / "config.json").read_text()) | config
    if quantization:
        fields["quantization_config"] |= quantization
    (folder / "config.json").write_text(json.dumps(fields))
    if tensors:
        state = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
        state |= tensors(state) if callable(tensors) else tensors
        save_file(
            {key: one.contiguous() for key, one in state.items() if one is not None}, folder / "model.safetensors"
        )
    return folder
