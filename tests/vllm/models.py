"""Tiny checkpoints. Each maker is given an empty folder, and returns the path of its model."""

import json
from functools import partial

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from transformers import FalconConfig, FalconForCausalLM

import quantplan.torch as qt
from quantplan.torch.nn.linear import linear_with
from quantplan.transformers import QuantplanConfig, calibrate, export, load
from tests.support.language_models import tiny
from tests.transformers.makers import STORED, by_compressed_tensors, by_gguf, edited
from tests.transformers.test_mixtures import as_gguf, gguf_tensors

# Half of each extent is whole groups of 128, and the vocabulary is no multiple of vLLM's padding.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 2, "vocab_size": 300}
MIXTURES = {
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}


def model(model_type="llama", **fields):
    """Its matrices are small enough that rounding is not magnified from layer to layer."""
    routing = {"num_experts_per_tok": 2, **MIXTURES[model_type]} if model_type in MIXTURES else {}
    made = tiny(model_type, **SIZES | routing | fields)
    for parameter in made.parameters():
        parameter.data *= 0.4 if parameter.dim() > 1 else 1
    return made


def maker(function):
    """Its other arguments are given first, and the folder later."""
    return lambda *arguments, **keywords: lambda folder: function(folder, *arguments, **keywords)


@maker
def dense(folder, *arguments, **fields):
    model(*arguments, **fields).save_pretrained(folder / "dense")
    return folder / "dense"


def falcon(folder):
    """Its rows of q, k and v are in another order than vLLM's."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "num_kv_heads": 2}
    FalconForCausalLM(FalconConfig(**sizes, new_decoder_architecture=True, initializer_range=0.05)).save_pretrained(
        folder
    )
    return folder


@maker
def stored(folder, name):
    return STORED / name


@maker
def changed(folder, make, **changes):
    return edited(make(folder), folder / "changed", **changes)


@maker
def compressed(folder, preset, **fields):
    by_compressed_tensors(model(**fields), folder, group_0=preset_name_to_scheme(preset, ["Linear"]))
    return folder


def calibrated(folder):
    ids = torch.randint(SIZES["vocab_size"], (8, 64), generator=torch.Generator().manual_seed(0))
    export(calibrate(model(), QuantplanConfig("w4a16"), ids), folder)
    return folder


@maker
def saved(folder, make, *arguments, write=lambda model, folder: model.save_pretrained(folder), **keywords):
    write(load(make(folder), quantization_config=QuantplanConfig(*arguments, **keywords)), folder / "saved")
    return folder / "saved"


exported = partial(saved, write=export)


@maker
def gguf(folder, formats, *arguments, **fields):
    """A tensor that `formats` does not name is in Q8_0."""
    by_gguf(model(*arguments, **fields), folder / "m.gguf", lambda key: formats.get(key.split(".")[-2], "Q8_0"))
    return folder / "m.gguf"


@maker
def gguf_mixture(folder, model_type, format):
    as_gguf(model_type, folder / "m.gguf", format)
    return folder / "m.gguf"


def gpt_oss_in_gguf(folder):
    """Its gate and up are two stacks, where vLLM interleaves their rows."""
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    sizes = {"expert_count": 4, "expert_used_count": 2, "attention.sliding_window": 128}
    metadata = {f"gpt-oss.{key}": value for key, value in (yarn | sizes).items()}
    made = model("gpt_oss", num_hidden_layers=1)
    by_gguf(made, folder / "m.gguf", lambda key: "Q8_0", tensors=gguf_tensors, metadata=metadata)
    return folder / "m.gguf"


def gpt_oss_in_mxfp4(folder):
    def tensors(state):
        new = {}
        for key in [key for key in state if key.endswith("_proj")]:
            experts, k, n = state[key].shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:3], dtype=torch.uint8)
            new |= {key: None, f"{key}_blocks": blocks, f"{key}_scales": scales}
        return new

    config = {"quant_method": "mxfp4"}
    return edited(dense("gpt_oss")(folder), folder / "packed", tensors=tensors, quantization_config=config)


@maker
def encoded(folder, make, encode, config, where="_proj."):
    """`encode` gives the tensors that stand for a weight, by what follows its layer's name."""

    def tensors(state):
        weights = {key.removesuffix("weight"): one for key, one in state.items() if where in key and one.dim() == 2}
        return {name + end: new for name, one in weights.items() for end, new in encode(one).items()}

    return edited(make(folder), folder / "encoded", tensors=tensors, quantization_config=config)


def fp8_blocks(weight):
    blocks = weight.view(len(weight) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {
        "weight": (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape),
        "weight_scale_inv": scale[:, 0, :, 0],
    }


def int8_rows(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


def linear_4bit(weight):
    planes = qt.Nf4Linear.from_linear(linear_with(weight)).packed.planes
    about = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [*weight.shape]}
    levels = qt.nf4_dequantize(torch.arange(16, dtype=torch.uint8) * 17, torch.ones(1), shape=(32,))[::2]
    return {
        "weight": planes["weight"].view(-1, 1),
        "weight.absmax": planes["absmax"].flatten(),
        "weight.quant_map": levels,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*json.dumps(about).encode()], dtype=torch.uint8),
    }


_INT8 = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}}
fp8 = encoded(dense(), fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]})
bitsandbytes = encoded(
    dense(), linear_4bit, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
)
int8_experts = encoded(
    dense("mixtral"),
    int8_rows,
    {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": _INT8}},
    where=".experts.",
)
