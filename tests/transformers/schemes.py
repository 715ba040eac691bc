"""A tiny checkpoint in each scheme."""

import shutil

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from quantplan.transformers import QuantplanConfig, load
from tests.support.language_models import tiny
from tests.transformers.makers import STORED, by_compressed_tensors, edited
from tests.transformers.test_formats import scheme, wide
from tests.transformers.test_mixtures import in_mxfp4


def in_fp8(folder, model=None, which=("_proj.weight",)):
    """Returns the model with the decoded weights."""
    (model := model or tiny()).save_pretrained(folder / "dense", save_original_format=False)
    tensors = {}
    for key, weight in model.state_dict().items():
        if key.endswith(which):
            scale = weight.abs().max() / 448
            tensors |= {key: (weight / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}
            weight.copy_(tensors[key].float() * scale)
    edited(folder / "dense", folder, tensors=tensors, quantization_config={"quant_method": "fp8"})
    return model


def in_bitsandbytes(folder, **config):
    tiny().save_pretrained(folder / "dense")
    options = {"quantization_config": BitsAndBytesConfig(**config), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(folder / "dense", **options).save_pretrained(folder)


def in_our_own(folder):
    tiny().save_pretrained(folder / "dense")
    load(folder / "dense", quantization_config=QuantplanConfig("w4a16", group_size=32)).save_pretrained(folder)


def in_gpt_oss(folder):
    in_mxfp4(folder)
    shutil.copytree(folder / "packed", folder, dirs_exist_ok=True)


STATIC = {"dynamic": False, "strategy": "tensor", "symmetric": False}
WRITERS = {
    **{path.name: lambda folder, path=path: edited(path, folder) for path in sorted(STORED.iterdir())},
    "W4A16": lambda folder: by_compressed_tensors(wide(), folder, group_0=scheme("W4A16_ASYM")),
    "W8A8": lambda folder: by_compressed_tensors(tiny(), folder, group_0=scheme("W8A8", inputs=STATIC)),
    "NVFP4": lambda folder: by_compressed_tensors(tiny(), folder, group_0=scheme("NVFP4")),
    "fp8": in_fp8,
    "mxfp4": in_gpt_oss,
    "nf4": lambda to: in_bitsandbytes(to, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "int8": lambda folder: in_bitsandbytes(folder, load_in_8bit=True),
    "quantplan": in_our_own,
}
