"""Quantizing a dense model with other tools, and opening the result with theirs.

A maker writes a checkpoint from a folder that has a dense model and its tokenizer. It returns the model as its own tool
runs it, or else a dense one with the weights that its own decoder gives. The tools are no dependencies of ours:
`gptqmodel`, `auto-round`, `llmcompressor` and `bitsandbytes`.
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


def by_auto_round(dense: Path, folder: Path, format: str, group_size: int, sym: bool) -> Any:
    """It rounds to the nearest, with no tuning."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def decode(name: str, stored: dict[str, Tensor]) -> Tensor:
        qweight, qzeros, scales = (stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        if format == "auto_awq":
            return dequantize_gemm(qweight, qzeros, scales, 4, group_size).T
        layer = QuantLinear(4, group_size, 8 * len(qweight), qweight.shape[1], False)
        layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales
        return layer(torch.eye(8 * len(qweight))).T

    model, tokenizer = AutoModelForCausalLM.from_pretrained(dense), AutoTokenizer.from_pretrained(dense)
    tool = AutoRound(model, tokenizer, bits=4, group_size=group_size, sym=sym, iters=0, disable_opt_rtn=True)
    tool.quantize()
    tool.save_quantized(str(folder), format=format)
    return _decoded(dense, folder, decode)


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


def _decoded(dense: Path, folder: Path, decode: Callable[[str, dict[str, Tensor]], Tensor]) -> Any:
    stored = {key: one for file in folder.glob("*.safetensors") for key, one in load_file(file).items()}
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    names = [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]
    model.load_state_dict(stored | {f"{name}.weight": decode(name, stored) for name in names}, strict=False)
    return model
