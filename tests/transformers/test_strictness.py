"""Whatever a checkpoint holds is applied or refused: it gives the right logits or an error, and never a third thing."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.checkpoints.folder import Folder
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import scheme_of, schemes
from quantplan.torch.readers import read_awq, read_compressed_tensors, read_gptq
from quantplan.transformers import load
from tests.support.language_models import logits, tiny
from tests.transformers.makers import STORED, edited
from tests.transformers.schemes import WRITERS, in_fp8
from tests.transformers.test_mixtures import EXPERTS, mixture
from tests.transformers.test_readers import gptq, words

UP = "model.layers.0.mlp.up_proj"
# Each changes the result in the tool that writes it.
TENSORS = "pre_quant_scale", "lora_A.weight", "weight_zero_point", "input_scale", "weight_scale_2", "svdquant_lora_a"
KEYS = [
    {"rotation": "hadamard"},
    {"adapter": {"name": "lora", "rank": 8}},
    {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    {"weight_scale_semantics": "inverse"},
    {"act_bits": 8},
    {"a_key_of_next_year": False},
]
each_scheme = pytest.mark.parametrize("name", WRITERS)


def opened(folder):
    return logits(load(folder, dtype=torch.float32))


def a_packed_layer(folder, chance):
    """Its keys, and their prefix."""
    keys = sorted(load_file(folder / "model.safetensors"))
    if any(key.endswith("_blocks") for key in keys):
        prefix = f"{EXPERTS}.{chance.choice(['down_proj', 'gate_up_proj'])}_"
    else:
        prefix = f"model.layers.0.{chance.choice(['mlp.up', 'mlp.down', 'self_attn.q', 'self_attn.o'])}_proj."
    return [key for key in keys if key.startswith(prefix)], prefix


def test_every_scheme_is_tried(written):
    methods = {Folder(Repository(str(written(name)), {}), torch.device("cpu")).method for name in WRITERS}
    assert methods == schemes().keys()


@each_scheme
def test_an_unknown_tensor_is_refused(name, written, tmp_path):
    keys, prefix = a_packed_layer(written(name), chance := random.Random(name))
    for end in chance.sample([end for end in TENSORS if prefix + end not in keys], 3):
        with pytest.raises(qp.QuantPlanError, match=end):
            load(edited(written(name), tmp_path, tensors={prefix + end: torch.full((4, 1), 2.0)}))


@each_scheme
def test_a_key_that_changes_the_result_is_refused(name, written, tmp_path):
    for key in KEYS:
        with pytest.raises(qp.UnsupportedError, match=f"quantization_config: {min(key)}"):
            load(edited(written(name), tmp_path, quantization=key))


@each_scheme
def test_a_missing_tensor_is_refused_or_changes_nothing(name, written, tmp_path):
    keys, prefix = a_packed_layer(written(name), random.Random(name))
    assert len(keys) > 1
    for key in keys:
        try:
            got = opened(edited(written(name), tmp_path, tensors={key: None}))
        except qp.QuantPlanError as error:
            got = error
        if isinstance(got, Exception):
            assert prefix.rpartition(".")[0] in str(got)
        else:
            assert torch.equal(got, opened(written(name))), key


def test_from_pretrained_is_as_strict_with_our_own(written, tmp_path):
    for changes in {"tensors": {f"{UP}.pre_quant_scale": torch.ones(64)}}, {"quantization": KEYS[0]}:
        with pytest.raises(qp.UnsupportedError, match=r"pre_quant_scale|rotation"):
            AutoModelForCausalLM.from_pretrained(edited(written("quantplan"), tmp_path, **changes))


@pytest.mark.parametrize("kind", ["GPTQ", "Awq", "BitsAndBytes", "FineGrainedFP8", "Mxfp4", "AutoRound"])
def test_every_key_that_transformers_writes_is_known(kind):
    config = getattr(transformers, f"{kind}Config")(**{"bits": 4} if kind == "GPTQ" else {})
    fields = json.loads(config.to_json_string(use_diff=False))
    assert scheme_of(fields).method == fields["quant_method"]


def test_a_reader_of_one_layer_is_as_strict():
    with pytest.raises(qp.UnsupportedError, match=r"^lora_A\.weight: expected no such tensor"):
        read_gptq(gptq(8, 8, 9, 0, [1]) | {"lora_A.weight": torch.ones(2, 8)}, group_size=-1)


@pytest.mark.parametrize(
    ("bits", "stored", "config", "expected"),
    [
        (4, 0x88888830 - 0x11111111, {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}, [0, 3, *[8] * 6]),
        (4, 0x7777772F, {}, [0, 3, *[8] * 6]),
        (8, 0x00800000 - 0x01010101, {"meta": {"quantizer": ["optimum:1", "gptqmodel:2"]}}, [0, 0, 128, 0] * 2),
        (4, 0x88888888, {"sym": True}, [8] * 8),
        (4, 0x77777777, {"sym": True, "format": "gptq_v2"}, [8] * 8),
    ],
)
def test_gptq_zero_points_are_their_makers(bits, stored, config, expected, tmp_path):
    tensors = {"qweight": words(0, bits // 4, 8), "qzeros": words(stored, 1, bits // 4), "scales": torch.ones(1, 8)}
    assert (-read_gptq(tensors, bits=bits, group_size=-1, **config).dequantize()[:, 0]).tolist() == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-act-order", {"tensors": {f"{UP}.g_idx": None}}, f"{UP}.g_idx: expected this tensor"),
        ("gptq-act-order", {"quantization": {"sym": True}}, "qzeros: expected every zero point to be 8"),
        ("gptq-act-order", {"quantization": {"format": "gptq_v2"}}, "checkpoint_format: .* got 'gptq and gptq_v2'"),
        ("gptq", {"quantization": {"dynamic": {".*up_proj": {"adapter": {"rank": 8}}}}}, f"{UP}: adapter"),
        ("gptq", {"quantization": {"data_type": "mx_fp"}}, "data_type: expected int"),
        ("gptq", {"tensors": {"layers.0.mlp.up_proj.lora_A": torch.ones(1)}}, "lora_A.*: expected one name"),
        ("gptq", {"tensors": {"norm.weight": torch.ones(64)}}, "norm.weight: expected no such tensor"),
        ("awq", {"quantization": {"backend": "llm-awq"}}, "backend: expected autoawq"),
        ("awq", {"quantization": {"zero_point": False}}, "qzeros: expected every zero point to be 8"),
        ("int8", {"tensors": {f"{UP}.weight_format": torch.tensor(3).byte()}}, "weight_format: expected 0"),
        ("nf4", {"tensors": {f"{UP}.weight.quant_map": torch.linspace(-1, 1, 16)}}, "expected the levels of nf4"),
        ("modelopt-fp8", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo: expected FP8 or"),
        ("auto-round", {"quantization": {"packing_format": "auto_round:llm_compressor"}}, "packing_format: expected"),
        ("auto-round", {"quantization": {"extra_config": {"proj": {"act_bits": 4}}}}, "_proj: act_bits: expected 16"),
        ("gptq-3-bits", {"quantization": {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}}, "from GPTQModel 7.7 on"),
        ("mlx", {"quantization": {"mode": "mxfp4"}}, "mode: expected affine"),
        ("mlx", {"model_type": "qwen3_next"}, "model_type: expected cohere or"),
        ("fp8", {"quantization": {"expert_dtype": "fp4"}}, "expert_dtype: expected fp8"),
        ("mxfp4", {"tensors": {f"{EXPERTS}.router_scale": torch.ones(4)}}, "router_scale: expected no such tensor"),
        ("fp8", {"num_hidden_layers": 10**6}, "num_hidden_layers: expected a count"),
    ],
)
def test_what_would_be_misread_is_named(name, changes, message, written, tmp_path):
    with pytest.raises(qp.QuantPlanError, match=message):
        load(edited(written(name), tmp_path, **changes))


def int8_layer(weights=(), inputs=None, **tensors):
    tensors = {"weight": torch.ones(2, 16).char(), "weight_scale": torch.ones(2, 1), **tensors}
    scheme = {"weights": {"strategy": "channel", **dict(weights)}, "input_activations": inputs}
    return read_compressed_tensors(tensors, scheme=scheme)


def test_compressed_tensors_takes_its_keys_at_their_word():
    static = int8_layer(inputs={"dynamic": "false"}, input_scale=torch.tensor(0.5))
    assert static(torch.full((1, 16), 1e3)).tolist() == [[16 * 127 * 0.5] * 2]
    assert int8_layer(weight_zero_point=torch.zeros(2, 1).char()).dequantize().eq(1).all()
    for message, arguments in {
        "weight_zero_point: expected zeros": {"weight_zero_point": torch.ones(2, 1).char()},
        "sub_block_structure: expected no such key": {"weights": {"sub_block_structure": [1, 2]}},
        "weights.dynamic: expected False": {"weights": {"dynamic": True}},
        "dynamic": {"inputs": {"dynamic": "sometimes"}},
    }.items():
        with pytest.raises(qp.QuantPlanError, match=message):
            int8_layer(**arguments)
    tensors = {"weight_packed": words(0, 1, 2), "weight_shape": torch.tensor([1, 16]), "weight_scale": torch.ones(1, 2)}
    with pytest.raises(qp.InvalidProblemError, match="weight_g_idx: expected this tensor"):
        read_compressed_tensors(tensors, scheme={"weights": {"num_bits": 4, "group_size": 8, "actorder": "group"}})


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    (edited(STORED / "gptq", tmp_path) / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({"model.norm.weight": torch.ones(64)}, tmp_path / "b.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(qp.InvalidProblemError, match=r"model\.norm\.weight: expected this tensor once"):
        load(tmp_path)


def test_scales_that_we_do_not_apply_are_recorded(written, tmp_path):
    changes = {"tensors": {"model.layers.0.self_attn.k_scale": torch.ones(1)}}
    model = load(edited(written("NVFP4"), tmp_path, quantization={"kv_cache_scheme": {"num_bits": 8}}, **changes))
    model.save_pretrained(tmp_path / "saved")
    for one in model, load(tmp_path / "saved"):
        expected = ["input_activations", "input_global_scale", "k_scale", "kv_cache_scheme"]
        assert one.config.quantization_config.unused == expected
    assert not load(written("W8A8")).config.quantization_config.unused


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_quantized_router_is_decoded(model_type, tmp_path):
    theirs = in_fp8(tmp_path, mixture(model_type), (".gate.weight", ".router.weight"))
    assert any(key.endswith("weight_scale") for key in load_file(tmp_path / "model.safetensors"))
    assert torch.equal(opened(tmp_path), logits(theirs))


def test_autoawq_divides_an_activation_by_its_scales(tmp_path):
    theirs, mlp = tiny("starcoder2"), "model.layers.0.mlp"
    theirs.save_pretrained(tmp_path / "dense")
    stored = load_file(STORED / "awq" / "model.safetensors")
    tensors = {f"{mlp}.act.scales": (scales := torch.rand(128) + 0.5)}
    for ours, source in ("c_fc", "up_proj"), ("c_proj", "down_proj"):
        own = {end: stored[f"{mlp}.{source}.{end}"] for end in ("qweight", "qzeros", "scales")}
        tensors |= {f"{mlp}.{ours}.{end}": one for end, one in (own | {"weight": None}).items()}
        theirs.get_submodule(f"{mlp}.{ours}").weight.data = read_awq(own, group_size=32).dequantize(torch.float32)
    theirs.get_submodule(f"{mlp}.act").register_forward_hook(lambda _, __, output: output / scales)
    config = {"quant_method": "awq", "group_size": 32}
    model = load(edited(tmp_path / "dense", tmp_path / "awq", tensors=tensors, quantization_config=config))
    assert isinstance(model.get_submodule(f"{mlp}.c_fc"), qt.AffineLinear)
    assert_close(logits(model), logits(theirs), rtol=1e-4, atol=1e-5)


def test_older_places_of_settings_and_weights(written, tmp_path):
    awq = edited(STORED / "awq", tmp_path / "awq", quantization_config=None)
    (awq / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}')
    assert torch.equal(opened(awq), opened(STORED / "awq"))

    for stem, named in ("mine", {"model_file_base_name": "mine"}), ("gptq_model-4bit-32g", {}):
        folder = edited(STORED / "gptq", tmp_path / stem, quantization=named)
        (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
        assert torch.equal(opened(folder), opened(STORED / "gptq"))

    own = json.loads((written("W8A8") / "config.json").read_text())["quantization_config"]
    for old in own, {"quantization_config": own, "sparsity_config": {"format": "dense"}}:
        folder = edited(written("W8A8"), tmp_path / "old", quantization_config=None, compression_config=old)
        assert torch.equal(opened(folder), opened(written("W8A8")))


@pytest.mark.parametrize("name", ["gptq", "quantplan"])
def test_byte_order_marks(name, written, tmp_path):
    (edited(written(name), tmp_path) / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}')
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    assert torch.equal(opened(tmp_path), opened(written(name)))
    assert load(tmp_path).generation_config.top_k == 7
