"""The examples at a small size, and the code in the docs."""

import io
import json
import re
import runpy
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from quantplan.cli import main
from tests.support.harness import HAS_GPU, ROOT, python
from tests.support.language_models import bytewise_tokenizer, tiny
from tests.support.weights import write_gguf

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def path_of(number):
    return next(ROOT.glob(f"examples/{number:02}_*.py"))


@pytest.fixture
def example(monkeypatch, capsys):
    def run(number, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        runpy.run_path(str(path_of(number)), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(example, capsys):
    """The line with which an example ends, after its usage."""

    def run(number, *arguments):
        with pytest.raises(SystemExit, match="2"):
            example(number, *arguments)
        return capsys.readouterr().err.splitlines()[-1].partition(": error: ")[2]

    return run


@pytest.mark.parametrize("number", [2, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("name", ["gpu", "cuda:99", "sm_90"])
def test_a_device_that_is_not_there(refusal, number, name):
    assert refusal(number, *["model"] * (number not in (5, 6)), "--device", name)


def test_sizes_that_make_no_sense(refusal):
    assert refusal(6, "--rows", -1) == "--rows must be at least 0"
    assert refusal(2, "model", "--group-size", 0) == "--group-size must be at least 1"


@pytest.mark.parametrize("indexed", [False, True])
def test_a_missing_shard(refusal, tmp_path, indexed):
    first, second = (f"{n}.safetensors" if indexed else f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    save_file({"a": torch.ones(4, 4)}, tmp_path / first)
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": first, "b": second}}))
    assert second in refusal(2, tmp_path)


def test_a_split_gguf_file(example, refusal, tmp_path):
    writer, kind = gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama", split_max_tensors=1), gguf.GGMLQuantizationType.Q8_0
    for name in "abc":
        writer.add_tensor(name, gguf.quantize(np.ones((4, 32), np.float32), kind), raw_dtype=kind)
    write_gguf(writer)
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    assert "3 tensors equal" in example(3, second, "--element", "f32", "--check")
    third.unlink()
    assert third.name in refusal(3, second)


def test_the_first_plan_needs_no_torch():
    printed = python(f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(path_of(1))!r})")
    assert "The largest error is 0.500 of a step." in printed
    assert ("The GPU's codes equal the CPU's: True" in printed) == HAS_GPU


@pytest.mark.parametrize(("options", "error"), [((), 0.6), (("--quantized", "U4", "--group-size", 32), 7.8)])
def test_a_checkpoint(example, device, tmp_path, options, error):
    torch.manual_seed(0)
    tensors = {"a": torch.randn(64, 96).bfloat16(), "b": torch.randn(33, 96).bfloat16(), "norm": torch.ones(96)}
    save_file(tensors, tmp_path / "model.safetensors")
    printed = example(2, tmp_path, "--device", device, *options)
    assert "2 matrices, 9,312 weights" in printed
    assert float(re.search(r"error: ([\d.]+)%", printed)[1]) == pytest.approx(error, rel=0.15)
    with pytest.raises(SystemExit):
        example(2, tmp_path / "missing.safetensors")


def test_a_language_model(example, refusal, device, tmp_path):
    bytewise_tokenizer().save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, initializer_range=0.2, **sizes)).save_pretrained(tmp_path)
    printed = example(4, tmp_path, "--device", device, "--windows", 1, "--bitsandbytes")
    dense, nf4, q8, theirs = ([*map(float, row)] for row in re.findall(r"│ ([\d.]+) +│ ([\d.]+) ", printed))
    assert nf4[0] < q8[0] < dense[0]
    assert nf4[1] == pytest.approx(theirs[1], rel=1e-3) != dense[1]
    assert q8[1] == pytest.approx(dense[1], rel=1e-2)

    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: one.clone() for name, one in tensors.items() if name != "model.norm.weight"}, file)
    assert refusal(4, tmp_path).endswith("lacks 1 of its tensors, such as model.norm.weight")


def test_chatting_and_fine_tuning(example, refusal, device, tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path)
    (tokenizer := bytewise_tokenizer()).save_pretrained(tmp_path)
    options = tmp_path, "--format", "nf4", "--device", device
    assert refusal(7, *options).endswith("has no chat template")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    size, *answers, last = example(7, *options, "--tokens", 3).split("> ")
    assert (size.split()[0], len(answers), last) == (f"{tiny().num_parameters():,}", 2, "")
    assert all(map(str.strip, answers))

    before, after = map(float, re.findall(r"\d+\.\d+", example(8, *options, "--save", tmp_path / "adapter")))
    assert after < 0.8 * before
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_calibrating_and_serving(example, refusal, tmp_path):
    tiny(max_position_embeddings=64).save_pretrained(tmp_path)
    bytewise_tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text(" ".join(str(n * n) for n in range(300)))
    printed = example(10, tmp_path, text, out := tmp_path / "out")
    nearest, calibrated = map(float, re.findall(r"divergence ([\d.]+)", printed))
    assert calibrated < 0.5 * nearest
    assert f"vllm serve {out} --quantization quantplan" in printed
    assert {"model.safetensors", "tokenizer.json"} <= {one.name for one in out.iterdir()}
    assert refusal(10, tmp_path, text, tmp_path) == "the output would replace the dense model"


def test_training_follows_torchs_curve(example, device):
    *_, last_row, verdict = example(5, "--steps", 40, "--device", device).splitlines()
    assert float(last_row.split()[1]) < 1.2
    assert float(verdict.split()[-1]) == 0


def test_learnt_scales_beat_rounding_and_pack(example, device):
    arguments = "--bits", 2, "--steps", 100, "--seeds", 2, "--device", device
    _, _, _, rounded, _, learnt, verdict = example(9, *arguments).splitlines()
    assert float(learnt.split()[-2]) > float(rounded.split()[-2]) + 5
    assert float(verdict.split()[-1]) < 1e-4


def test_shards_get_the_bytes_of_the_whole(device):
    assert "The bytes are the same: True" in python(path_of(6), "--rows", "65", "--device", device)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    assert [link for link in re.findall(r"]\(([^):]+)\)", text) if not leads_somewhere(page, link)] == []


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def test_getting_started_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    """It runs the page's Python and its `quantplan` commands in order."""
    monkeypatch.chdir(tmp_path)
    tiny().save_pretrained("dense")
    (tokenizer := bytewise_tokenizer()).chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained("dense")
    text, names = (ROOT / "docs/getting-started.md").read_text().replace(SMOL, "dense"), {}
    for code, command in re.findall(r"```py\n(.*?)```|^quantplan ([^\n]*)", text, re.DOTALL | re.MULTILINE):
        if code:
            exec(code, names)
        else:
            assert main(command.split()) == 0
    printed = capsys.readouterr().out
    _, nearest, calibrated, _ = map(float, re.findall(r"divergence is ([\d.]+)", printed))
    *_, (tuned, untuned) = re.findall(r"perplexity is ([\d.]+), where the reference has (\d+\.\d+)", printed)
    assert calibrated < nearest
    assert float(tuned) < float(untuned)
    assert printed.count("It is compressed-tensors") == 3
