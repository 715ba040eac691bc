"""Each scheme, as its maker writes it, against its maker's decoder."""

import json

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import quantplan.torch as qt
from quantplan.transformers import load
from tests.support.language_models import fingerprint, logits, tiny
from tests.transformers.makers import STORED, by_compressed_tensors, edited


def projections(model):
    return {name: one for name, one in model.named_modules() if name.endswith("_proj")}


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


LAYERS = {"modelopt-fp8": qt.ScaledLinear, "modelopt-nvfp4": qt.MxLinear, "mlx": qt.GgufLinear}


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir()))
def test_what_its_maker_wrote(name, device):
    model = load(STORED / name, device=device, dtype="float32")
    expected, layers = json.loads((STORED / name / "expected.json").read_text()), projections(model)
    assert {name: fingerprint(one.weight) for name, one in layers.items()} == expected["weights"]
    most = 0.15 if name == "modelopt-fp8" else 2e-3  # their activations stay floats, and their weights are f16
    assert distance(logits(model)[0, -1, :16], torch.tensor(expected["logits"])) < most
    dense = [
        path.rpartition(".")[2] for path, one in layers.items() if type(one) is not LAYERS.get(name, qt.AffineLinear)
    ]
    assert dense == ["o_proj"] * (name == "mlx")  # which has 8 bits
    is_reordered = getattr(model.model.layers[0].mlp.down_proj, "column_order", None) is not None
    assert is_reordered == (name in ("gptq-act-order", "gptq-3-bits", "gptq-8-bits"))
    embedding = model.model.embed_tokens
    assert model.lm_head is embedding.layer if name == "mlx" else model.lm_head.weight is embedding.weight


def test_modelopt_with_its_settings_in_a_file_of_their_own_and_mixed(tmp_path):
    up, fp8 = "model.layers.0.mlp.up_proj", load_file(STORED / "modelopt-fp8/model.safetensors")
    tensors = {key: one for key, one in fp8.items() if key.startswith(up)} | {f"{up}.weight_scale_2": None}
    edited(STORED / "modelopt-nvfp4", tmp_path, tensors=tensors, quantization_config=None)
    layers = {"model.layers.0": {"quant_algo": "NVFP4", "group_size": 16}, up: {"quant_algo": "FP8"}}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    model, others = load(tmp_path), projections(load(STORED / "modelopt-nvfp4"))
    others[up] = load(STORED / "modelopt-fp8").get_submodule(up)
    assert all(torch.equal(one.dequantize(), others[name].dequantize()) for name, one in projections(model).items())
    assert model.get_submodule(up).activation_scale == fp8[f"{up}.input_scale"]
    assert model.config.quantization_config.unused == ["input_scale", "kv_cache_quant_algo"]


def scheme(preset, targets=("Linear",), weights=(), inputs=()):
    made = preset_name_to_scheme(preset, [*targets])
    made.weights = made.weights.model_copy(update=dict(weights))
    if inputs is None or inputs:
        made.input_activations = inputs and made.input_activations.model_copy(update=inputs)
    return made


SCHEMES = {
    "W4A16": (qt.AffineLinear, [scheme("W4A16")]),
    "W4A16 asymmetric and W8A16": (qt.AffineLinear, [scheme("W4A16_ASYM"), scheme("W8A16", ["re:.*mlp.*_proj$"])]),
    "FP8 weights": (qt.AffineLinear, [scheme("FP8_DYNAMIC", inputs=None)]),
    "W8A8": (qt.ScaledLinear, [scheme("W8A8")]),
    "W8A8 static": (
        qt.ScaledLinear,
        [scheme("W8A8", inputs={"dynamic": False, "strategy": "tensor", "symmetric": False})],
    ),
    "FP8 dynamic": (qt.ScaledLinear, [scheme("FP8_DYNAMIC")]),
    "FP8 static": (qt.ScaledLinear, [scheme("FP8")]),
    "FP8 block": (qt.ScaledLinear, [scheme("FP8_BLOCK")]),
    "NVFP4": (qt.MxLinear, [scheme("NVFP4A16")]),
    "MXFP4": (qt.MxLinear, [scheme("MXFP4A16")]),
    "MXFP8": (qt.MxLinear, [scheme("MXFP8A16")]),
}


def wide():
    return tiny(hidden_size=128, intermediate_size=256, head_dim=64)


def by_its_own_decoder(folder, **options):
    """compressed-tensors decodes as the first forward pass starts, MX always to bf16. It goes on quantizing inputs."""
    theirs = AutoModelForCausalLM.from_pretrained(folder, **options)

    def widen(layer, _):
        layer.decoded, layer.weight.data = layer.weight.data, layer.weight.data.to(theirs.dtype)

    for layer in projections(theirs).values():
        layer.register_forward_pre_hook(widen)
    return theirs, logits(theirs)


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, device, tmp_path):
    kind, groups = SCHEMES[name]
    by_compressed_tensors(wide(), tmp_path, **{f"group_{n}": one for n, one in enumerate(groups)})
    ours, (theirs, expected) = load(tmp_path, device=device), by_its_own_decoder(tmp_path)
    for path, layer in projections(ours).items():
        assert isinstance(layer, kind)
        weight = theirs.get_submodule(path).decoded
        assert torch.equal(layer.dequantize(weight.dtype).cpu(), weight)
    # Its dynamic s8 scale is amax / 127.5, and bf16 rounds NVFP4's values.
    most = {"W8A8": 0.03, "NVFP4": 0.01}.get(name, 1e-5)
    if name != "W8A8 static":
        assert distance(logits(ours), expected) < most
        return
    # It adds the zero point before rounding, which can move a code that is near a tie. These inputs are near none.
    for path, layer in projections(ours).items():
        x = (torch.arange(2 * layer.in_features).view(2, -1) * 7 % 301 - 150.3) * 0.05
        assert distance(layer(x.to(device)).cpu(), theirs.get_submodule(path)(x).detach()) < most


@pytest.mark.parametrize("preset", ["W4A8", "W4AFP8"])
def test_4_bit_weights_on_8_bit_activations(preset, tmp_path):
    by_compressed_tensors(wide(), tmp_path, group_0=scheme(preset))
    ours, (theirs, expected) = load(tmp_path), by_its_own_decoder(tmp_path)
    for path, layer in projections(ours).items():
        assert layer.settings()["quantized"] == "s4"
        assert torch.equal(layer.dequantize(), theirs.get_submodule(path).decoded)
    assert distance(logits(ours), expected) < 0.15  # as for FP8 activations above


def test_nvfp4_activations_are_left_as_they_are(tmp_path):
    for preset in ("NVFP4", "NVFP4A16"):
        by_compressed_tensors(wide(), tmp_path / preset, group_0=scheme(preset))
    assert torch.equal(logits(load(tmp_path / "NVFP4")), logits(load(tmp_path / "NVFP4A16")))


def test_fp8_as_transformers_writes_and_decodes_it(device, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    wide().save_pretrained(tmp_path / "dense")
    config = FineGrainedFP8Config()
    encoder = Fp8Quantize(type("Quantizer", (), {"quantization_config": config}))

    def encoded(state):
        parts = (encoder.convert({key: [one]}) for key, one in state.items() if key.endswith("_proj.weight"))
        return {key: one for part in parts for key, one in part.items()}

    folder = edited(tmp_path / "dense", tmp_path / "fp8", tensors=encoded, quantization_config=config.to_dict())
    ours = load(folder, device=device)
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    for path, layer in projections(ours).items():
        assert layer.settings()["activation_kind"] == "per_group"
        assert torch.equal(layer.dequantize().cpu(), theirs.get_submodule(path).weight)
    assert 0 < distance(logits(ours), logits(theirs)) < 0.15  # they do not quantize activations on a CPU


@pytest.mark.parametrize(
    "config",
    [
        {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    ],
    ids=["nf4", "fp4"],
)
def test_bitsandbytes(config, dense, device, tmp_path):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **config), "device_map": "cpu"}
    (theirs := AutoModelForCausalLM.from_pretrained(dense, **options)).save_pretrained(tmp_path)
    ours, decoded = load(tmp_path, device=device), AutoModelForCausalLM.from_pretrained(dense)
    for path, layer in projections(theirs).items():
        decoded.get_submodule(path).weight.data = weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert_close(ours.get_submodule(path).dequantize().cpu(), weight, rtol=1e-6, atol=0)
    assert distance(logits(ours), logits(decoded)) < 1e-5


def test_bitsandbytes_int8(dense, tmp_path):
    from bitsandbytes.functional import int8_vectorwise_dequant

    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(dense, **options).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for path, layer in projections(load(tmp_path)).items():
        expected = int8_vectorwise_dequant(stored[f"{path}.weight"], stored[f"{path}.SCB"])
        assert_close(layer.dequantize(), expected, rtol=1e-6, atol=0)
