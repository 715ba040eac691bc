"""The commands on whole models: `quantize` of a folder or with calibration, `compare` and `merge`."""

import json
import random
import shutil

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantplan.cli import main, models
from quantplan.cli.text import read_tokens
from quantplan.transformers import compare, load, merge
from quantplan.transformers.calibrating_gguf import _has_its_columns, _name_of
from tests.support.language_models import bytewise_tokenizer, logits, tiny
from tests.transformers.makers import by_gguf
from tests.transformers.test_mixtures import as_gguf

TEXT = " ".join(random.Random(0).choices(["one", "two", "three", "née", "tree", "were."], k=600))
U4 = "--format", "w4a16", "--group-size", 32


def chat_tokenizer():
    tokenizer = bytewise_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}"
    return tokenizer


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    tiny(max_position_embeddings=64).save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return file


@pytest.fixture
def command(tmp_path, capsys):
    """Gives what it prints, or the line of a refusal, after which the folder must be as it was."""

    def files():
        return {one: one.is_file() and one.read_bytes() for one in tmp_path.rglob("*")}

    def run(*arguments):
        before, status, printed = files(), main([*map(str, arguments)]), capsys.readouterr()
        if status == 0:
            return json.loads(printed.out) if "--json" in arguments else printed.out
        assert (status, files()) == (2, before)
        return printed.err.splitlines()[-1].partition("quantplan: ")[2]

    return run


def test_a_folder_becomes_compressed_tensors_with_its_tokenizer(command, dense, text, tmp_path, device):
    options = "--device", device, "--json"
    found = command("quantize", dense, out := tmp_path / "out", *U4, "--calibration", text, "--samples", 30, *options)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == found["scheme"]
    assert (found["scheme"], found["bytes"]) == ("compressed-tensors", (out / "model.safetensors").stat().st_size)
    ids = AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    held_back = compare(AutoModelForCausalLM.from_pretrained(out), load(dense), ids[0, 30 * 64 : 38 * 64].view(8, 64))
    assert [found[name] for name in ("tokens", *held_back._fields)] == pytest.approx([512, *held_back], rel=5e-3)

    nearest = tmp_path / "nearest"
    assert "kl" not in command("quantize", dense, nearest, *U4, *options)
    ours, plain = (command("compare", one, dense, "--text", text, "--samples", 1, *options) for one in (out, nearest))
    assert ours["kl"] < 0.5 * plain["kl"]


def test_what_compressed_tensors_cannot_hold_is_written_as_our_own(command, dense, text, tmp_path):
    text.write_text(TEXT[:30], "utf-8")
    options = "--format", "NF4", "--group-size", 32, "--skip", "mlp", "--include", "lm_head", "--calibration", text
    size, scheme, quality = command("quantize", dense, tmp_path / "out", *options).splitlines()
    assert "bits for each weight" in size
    assert "compressed-tensors has no form for" in scheme
    assert quality.startswith("On 3 tokens that were held back, the KL divergence is 0.0")
    model = load(tmp_path / "out")
    assert (model.lm_head.block_size, type(model.model.layers[0].mlp.up_proj)) == (32, torch.nn.Linear)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_gguf_file_needs_no_importance(kind, command, text, tmp_path, monkeypatch, device):
    monkeypatch.setattr(models, "tokenizer_of", lambda name: bytewise_tokenizer())
    source, options = tmp_path / "dense.gguf", ("--format", "q4_0", "--tensor-type", "attn_k=F16", "--device", device)
    by_gguf(tiny(tie_word_embeddings=True), source, lambda key: "F16") if kind == "llama" else as_gguf(
        kind, source, "F16"
    )

    def write_both(*more):
        command("quantize", source, tmp_path / "plain.gguf", *options, *more)
        calibration = "--calibration", text, "--length", 64, "--json"
        return command("quantize", source, tmp_path / "ours.gguf", *options, *more, *calibration)

    write_both()
    ours, plain = (gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors for name in ("ours", "plain"))
    for one, other in zip(ours, plain, strict=True):
        is_multiplied = one.tensor_type.name == "Q4_0" and (kind == "llama" or one.name != "token_embd.weight")
        assert (one.name, one.tensor_type) == (other.name, other.tensor_type)
        assert (one.data.tobytes() != other.data.tobytes()) == is_multiplied, one.name
    found = write_both("--tensor-type", "token_embd=F16")  # no calibration lessens the error of a row that is looked up
    ours, plain = (
        command("compare", tmp_path / f"{name}.gguf", source, "--text", text, "--length", 64, "--json")["kl"]
        for name in ("ours", "plain")
    )
    assert max(ours, found["kl"]) < 0.5 * plain


def test_a_matrix_is_calibrated_only_if_the_file_keeps_its_columns_in_order():
    layer = torch.nn.Linear(32, 8)
    assert _has_its_columns(layer, layer.weight.flip(0).bfloat16())
    assert not _has_its_columns(layer, layer.weight.roll(16, 1))
    assert _name_of("blk.1.attn_qkv.weight", {"blk.0.attn_q.weight": "a", "blk.1.attn_q.weight": "b"}) == "b"


def test_merging(command, dense, tmp_path):
    command("quantize", dense, packed := tmp_path / "packed", *U4)
    tuned = get_peft_model(load(packed), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    assert "It is compressed-tensors" in command("merge", packed, adapter, tmp_path / "out", "--seed", 3)
    assert torch.equal(logits(load(tmp_path / "out")), logits(merge(tuned, seed=3)))
    assert not torch.equal(logits(load(tmp_path / "out")), logits(load(packed)))
    assert "not one of the inputs" in command("merge", packed, adapter, packed)
    assert "adapter_config.json" in command("merge", packed, dense, tmp_path / "other")


def test_merging_into_a_dense_model(command, dense, tmp_path):
    tuned = get_peft_model(load(dense), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    assert "It is dense" in command("merge", dense, adapter, tmp_path / "out")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(tuned))


@pytest.mark.parametrize(
    ("kind", "width", "skip", "size", "scheme"),
    [
        ("llama", 256, (), 128, "compressed-tensors"),
        ("llama", 192, (), 64, "compressed-tensors"),
        ("llama", 192, ("--skip", "down_proj"), 128, "compressed-tensors"),
        ("llama", 80, (), 128, "quantplan"),
        ("mixtral", 96, (), 32, "quantplan"),  # transformers reads no experts that have zero points
    ],
)
def test_the_default_group_size_divides_every_row(command, tmp_path, kind, width, skip, size, scheme):
    tiny(kind, hidden_size=128, head_dim=32, intermediate_size=width).save_pretrained(source := tmp_path / "dense")
    bytewise_tokenizer().save_pretrained(source)
    found = command("quantize", source, tmp_path / "out", "--format", "w4a16", *skip, "--json")
    assert (found["group_size"], found["scheme"]) == (size, scheme)
    assert load(tmp_path / "out").model.layers[0].self_attn.q_proj.packed.planes["scale"].numel() == 128 * 128 // size


def test_on_a_cpu_a_16_bit_model_keeps_its_type_and_is_measured_in_f32(command, text, tmp_path):
    tiny(dtype=torch.bfloat16, max_position_embeddings=64).save_pretrained(source := tmp_path / "dense")
    (tokenizer := bytewise_tokenizer()).save_pretrained(source)
    options = "--calibration", text, "--samples", 2, "--device", "cpu", "--json"
    found = command("quantize", source, out := tmp_path / "out", *U4, *options)
    assert (load(out).dtype, found["dense_bytes"]) == (torch.bfloat16, 2 * (2 * 256 * 64 + 3 * 64))
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0, 2 * 64 : 10 * 64].view(8, 64)
    expected = compare(load(out, dtype="float32"), load(source, dtype="float32"), ids)
    assert [found[name] for name in expected._fields] == pytest.approx(expected, rel=1e-4)


def test_a_missing_input_is_refused_before_a_model_is_read(command, dense, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("quantize", "./org/name", "out", *U4).endswith(
        "/org/name: expected a model with config.json, got no such folder"
    )
    monkeypatch.delattr(models, "load")
    assert command("quantize", dense, "out", *U4, "--calibration", "none") == "none: No such file or directory"
    assert "adapter_config.json" in command("merge", dense, dense, "out")


def test_a_gguf_models_tokenizer_is_that_of_its_file(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        AutoTokenizer,
        "from_pretrained",
        lambda name, gguf_file=None, **_: asked.append((name, gguf_file)) or bytewise_tokenizer(),
    )
    by_gguf(tiny(), tmp_path / "dense.gguf", lambda key: "F16")
    models.tokenizer_of(str(tmp_path))
    by_gguf(tiny(), tmp_path / "packed.gguf", lambda key: "Q8_0")
    compare(load(tmp_path / "packed.gguf"), load(tmp_path / "dense.gguf"), ["some text"])
    assert asked == 2 * [(str(tmp_path), "dense.gguf")]


def test_json_lines(tmp_path):
    chat = [{"role": "user", "content": "né"}, {"role": "assistant", "content": "b"}]
    lines = json.dumps({"text": "one\ntwo", "id": 1}), "", json.dumps({"messages": chat}), '{"text": "unread"}', "{"
    (file := tmp_path / "data").write_text("\r\n".join(lines), "utf-8-sig")
    tokenizer = chat_tokenizer()
    assert read_tokens(file, tokenizer, 34) == tokenizer(["one\ntwo", "<user>né<assistant>b", "unr"]).input_ids


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "expected at least 20 tokens, got 0"),
        ("café au lait".encode("latin-1"), "expected text in UTF-8"),
        (TEXT.encode("utf-16-le")[:20], "expected text in UTF-8"),
        (b'{"text": "a"}\n{"prompt": "b"}', 'line 2: expected a JSON object with "text"'),
        (b'{"messages": ["a"]}', "line 1: expected a JSON object"),
    ],
)
def test_text_that_will_not_do(command, dense, text, tmp_path, content, message):
    text.write_bytes(content)
    assert command("quantize", dense, tmp_path / "out", *U4, "--calibration", text).startswith(f"{text}: {message}")


def test_other_refusals_leave_an_old_output_as_it_was(command, dense, text, tmp_path):
    command("quantize", dense, out := tmp_path / "out", *U4)
    bare = shutil.copytree(dense, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*"))
    for arguments, message in [
        ((dense, out, "--format", "Q4_K_M"), "convert_hf_to_gguf.py"),
        ((dense, tmp_path / "out.gguf", "--format", "Q4_K_M"), "convert_hf_to_gguf.py"),
        ((dense, tmp_path / "out.gguf", *U4), "convert_hf_to_gguf.py"),
        ((dense, out, "--format", "w3"), "format: expected one of"),
        ((dense, out, "--format", "mxfp4", "--group-size", 8), "group_size"),
        ((dense, out, *U4, "--importance", text), "--importance: expected this only for a GGUF file"),
        ((dense, out, *U4, "--calibration", tmp_path / "none"), "No such file"),
        ((dense, out, *U4, "--device", "sm_90"), "device: expected"),
        ((out, out, *U4), "not one of the inputs"),
        ((out, tmp_path / "again", *U4), f"{out}: expected a dense model"),
        ((bare, out, *U4), "expected a tokenizer"),
        ((tmp_path / "none", out, *U4), "no such folder"),
    ]:
        assert message in command("quantize", *arguments)
