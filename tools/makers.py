"""Quantizing a dense model with other tools, and opening the result with theirs.

A maker writes a checkpoint from a folder that has a dense model and its tokenizer. It returns the model as its own tool
runs it, or else a dense one with the weights that its own decoder gives. The tools are no dependencies of ours:
`gptqmodel`, `auto-round`, `llmcompressor`, `bitsandbytes`, `nvidia-modelopt` and `mlx-lm`.
"""

from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def by_gptqmodel(dense: Path, folder: Path, **config: Any) -> Any:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(dense), QuantizeConfig(device="cpu", offload_to_disk=False, **config))
    model.quantize([topics["types"][start : start + 256] for start in range(0, 2048, 256)], backend=BACKEND.TORCH)
    model.save(str(folder))
    theirs = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return _decoded(dense, folder, lambda name, _: theirs.get_submodule(name).dequantize_weight().T)


def by_auto_round(dense: Path, folder: Path, format: str, bits: int = 4, **config: Any) -> Any:
    """It rounds to the nearest, with no tuning."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def decode(name: str, stored: dict[str, Tensor]) -> Tensor:
        qweight, qzeros, scales = (stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        own, (n, k) = model.get_submodule(name), shapes[name]
        if "awq" in format:
            return dequantize_gemm(qweight, qzeros, scales, bits, config["group_size"]).T
        kind = qlinear_torch if format == "auto_round" and not config["sym"] else qlinear_torch_zp
        layer = kind.QuantLinear(own.bits, own.group_size, k, n, False)
        layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales
        return layer(torch.eye(k)).T

    model, tokenizer = AutoModelForCausalLM.from_pretrained(dense), AutoTokenizer.from_pretrained(dense)
    shapes = {name.removesuffix(".weight"): one.shape for name, one in model.named_parameters()}
    tool = AutoRound(model, tokenizer, bits=bits, iters=0, disable_opt_rtn=True, **config)
    tool.quantize()
    tool.save_quantized(str(folder), format=format)
    return _decoded(dense, folder, decode)


def by_modelopt(dense: Path, folder: Path, recipe: str) -> Any:
    """`recipe` is one of its configs, such as `FP8_DEFAULT_CFG`. The activations of the model returned stay floats."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def decode(name: str, stored: dict[str, Tensor]) -> Tensor:
        codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if codes.dtype != torch.uint8:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
        weight = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return weight.dequantize(scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16})

    model = AutoModelForCausalLM.from_pretrained(dense)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(256).view(4, 64)))
    export_hf_checkpoint(model, export_dir=folder)
    return _decoded(dense, folder, decode, ".weight_scale")


def by_mlx(dense: Path, folder: Path, **config: Any) -> Any:
    import mlx.core as mx
    import mlx_lm

    def decode(name: str, _: dict[str, Tensor]) -> Tensor:
        layer = dict(theirs.named_modules())[name]
        planes = layer.weight, layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
        return torch.tensor(mx.dequantize(*planes, group_size=layer.group_size, bits=layer.bits).tolist())

    mlx_lm.convert(str(dense), folder, quantize=True, **config)
    theirs, _ = mlx_lm.load(str(folder))
    return _decoded(dense, folder, decode, ".scales")


def by_llm_compressor(dense: Path, folder: Path, scheme: str) -> Any:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(dense)
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def by_bitsandbytes(dense: Path, folder: Path, **config: Any) -> Any:
    options = {"quantization_config": BitsAndBytesConfig(**config), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(dense, **options).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")


def _decoded(
    dense: Path, folder: Path, decode: Callable[[str, dict[str, Tensor]], Tensor], end: str = ".qweight"
) -> Any:
    """The packed layers are those that have a tensor whose name has this `end`."""
    stored = {key: one for file in folder.glob("*.safetensors") for key, one in load_file(file).items()}
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    names = [key.removesuffix(end) for key in stored if key.endswith(end)]
    model.load_state_dict(stored | {f"{name}.weight": decode(name, stored) for name in names}, strict=False)
    return model
