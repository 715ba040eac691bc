"""`quantplan quantize`. With `llama-quantize` on the path, its choices of format are compared too."""

import json
import re
import shutil
import signal
import struct
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from quantplan import functional as F
from quantplan.cli import main
from quantplan.cli.quantize import encoding
from quantplan.cli.quantize.mixtures import CHOICES, MIXTURES, choose_formats, file_type
from quantplan.interop.gguf_files import GgufModel
from tests.support.weights import write_gguf

KINDS = gguf.GGMLQuantizationType


def normal(*shape, dtype="f2"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def write(path, tensors, metadata=(), architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.data_alignment = dict(metadata).get("general.alignment", 32)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    write_gguf(writer)
    return path


def tensors_of(path):
    return {one.name: one for one in gguf.GGUFReader(path).tensors}


@pytest.fixture
def quantize(tmp_path, capsys):
    """Gives the report by tensor, or the one line of a refusal, after which the folder must be as it was."""

    def run(source, *options, target=tmp_path / "out.gguf", device="cpu"):
        before = {one: one.read_bytes() for one in tmp_path.iterdir()}
        status = main(["quantize", str(source), str(target), "--json", "--device", device, *map(str, options)])
        printed = capsys.readouterr()
        if status == 0:
            return {one["name"]: one for one in json.loads(printed.out)}
        assert (status, before) == (2, {one: one.read_bytes() for one in tmp_path.iterdir()})
        assert printed.err.count("\n") == 1
        return printed.err.rpartition("quantplan: ")[2].strip()

    return run


def test_tensors_and_metadata(quantize, tmp_path, device):
    bf16 = normal(5, 64, dtype=ml_dtypes.bfloat16)
    tensors = {
        "token_embd.weight": normal(9, 64),
        "blk.0.ffn_up.weight": (bf16.view("u1"), KINDS.BF16),
        "blk.0.ffn_down.weight": normal(3, 40, dtype="f4"),
        "blk.0.ffn_gate_inp.weight": normal(4, 64),
        "blk.0.attn_norm.weight": normal(64, dtype="f4"),
        "blk.0.ids": np.arange(5, dtype="i4"),
    }
    metadata = {"general.alignment": 128, "general.file_type": 1, "general.name": "ünï", "few": [1.5, 2.5]}
    metadata |= {"tokenizer.ggml.tokens": [f"é{one}" for one in range(3000)], "many": [*range(2000)]}
    report = quantize(write(tmp_path / "in.gguf", tensors, metadata), "--format", "q4_0", device=device)

    output = gguf.GGUFReader(tmp_path / "out.gguf")
    expected = metadata | {"general.architecture": "llama", "general.file_type": 2, "general.quantization_version": 2}
    assert {key: one.contents() for key, one in output.fields.items() if not key.startswith("GGUF.")} == expected
    assert [one.tensor_type.name for one in output.tensors] == ["Q4_0", "Q4_0", "F16", "F16", "F32", "I32"]
    for got, values in zip(output.tensors, (tensors | {"blk.0.ffn_up.weight": bf16}).values(), strict=True):
        restored = got.data
        if got.tensor_type == KINDS.Q4_0:
            assert np.array_equal(got.data, gguf.quantize(values.astype("f4"), KINDS.Q4_0))
            restored = gguf.dequantize(got.data, KINDS.Q4_0)
        else:
            assert np.array_equal(got.data, values.astype(got.data.dtype))
        error = np.linalg.norm(restored.astype("f8") - values.astype("f8")) / np.linalg.norm(values.astype("f8"))
        assert report[got.name]["error"] == pytest.approx(error)


def imatrix(path, **entries):
    tensors = {}
    for name, (sums, counts) in entries.items():
        tensors[f"blk.0.{name}.weight.in_sum2"] = np.array(sums, "f4", ndmin=2)
        tensors[f"blk.0.{name}.weight.counts"] = np.array(counts, "f4").reshape(-1, 1)
    return write(path, tensors)


def test_each_expert_has_its_importance_in_a_split_file(quantize, tmp_path, device):
    experts, sums = normal(3, 4, 64), np.exp(2 * normal(3, 64, dtype="f4"))
    write(tmp_path / "in.gguf", {"a.weight": normal(2, 64), "blk.0.ffn_up_exps.weight": experts}, split_max_tensors=1)
    importance = imatrix(tmp_path / "imatrix.gguf", ffn_up_exps=(sums, [4, 0, 2]))
    quantize(tmp_path / "in-00002-of-00002.gguf", "--format", "Q4_0", "--importance", importance, device=device)
    assert not [key for key in gguf.GGUFReader(tmp_path / "out.gguf").fields if "split" in key]
    got = tensors_of(tmp_path / "out.gguf")["blk.0.ffn_up_exps.weight"].data
    for blocks, weights, own in zip(got, experts, (sums[0] / 4, np.ones(64, "f4"), sums[2] / 2), strict=True):
        assert np.array_equal(blocks, F.gguf_quantize(weights, own, format="Q4_0"))
        assert not np.array_equal(blocks, F.gguf_quantize(weights, format="Q4_0"))


def llama(path, layers, width=256, kv_heads=8, experts=0, tied=False, architecture="llama"):
    sizes = {"block_count": layers, "context_length": 8, "embedding_length": width, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 8, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-5}
    sizes |= {"attention.layer_norm_epsilon": 1e-5, "expert_count": experts, "expert_used_count": 2 * bool(experts)}
    names = ["attn_qkv"] if architecture == "gpt2" else ["attn_q", "attn_k", "attn_v"]
    names += ["attn_output", *(["ffn_up_exps", "ffn_down_exps", "ffn_gate_inp"] if experts else ["ffn_up", "ffn_down"])]
    names = ["token_embd", *["output"] * (not tied), *(f"blk.{i}.{name}" for i in range(layers) for name in names)]
    tensors = {f"{name}.weight": normal(*[experts] * ("exps" in name), 2, width) for name in names}
    return write(path, tensors, {f"{architecture}.{key}": one for key, one in sizes.items()}, architecture)


def test_a_mixture_and_its_fallbacks(tmp_path):
    def chosen(choice, overrides=(), **model):
        formats = choose_formats(GgufModel(str(llama(tmp_path / "in.gguf", 16, **model))), choice, overrides, False)
        return {name.removesuffix(".weight"): format for name, format in formats.items()}

    raised = [f"blk.{layer}.{name}" for layer in (0, 1, 4, 7, 10, 13, 14, 15) for name in ("attn_v", "ffn_down")]
    formats = chosen("Q4_K_M")
    assert formats == dict.fromkeys(formats, "Q4_K") | dict.fromkeys(["output", *raised], "Q6_K")
    formats = chosen("Q4_K_M", width=576, tied=True)
    assert formats == dict.fromkeys(formats, "Q5_0") | dict.fromkeys(["token_embd", *raised], "Q8_0")
    assert {*chosen("Q4_K_M", width=40).values()} == {"F16"}
    formats = chosen("Q4_K", [(re.compile(r"blk\.3\.attn_q"), "BF16"), (re.compile("^output|3.attn_q"), "IQ1_S")])
    assert formats == dict.fromkeys(formats, "Q4_K") | {
        "blk.3.attn_q": "BF16",
        "blk.13.attn_q": "IQ1_S",
        "output": "IQ1_S",
    }
    assert len({*map(file_type, CHOICES)}) == len(CHOICES) - 1  # Q4_K is named as Q4_K_S is


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        {"layers": 32, "kv_heads": 2},
        {"layers": 30, "width": 576, "tied": True},
        {"layers": 80, "kv_heads": 1},
        {"layers": 80, "architecture": "qwen2"},
        {"layers": 12, "architecture": "gpt2"},
        {"layers": 17, "experts": 8},
        {"layers": 24, "experts": 4},
    ],
    ids=str,
)
def test_the_choices_are_those_of_llama_quantize(tmp_path, model, has_importance):
    source = llama(tmp_path / "in.gguf", **model)
    sums = {"blk.0.attn_output.weight.in_sum2": np.ones((1, model.get("width", 256)), "f4")}
    about = {"imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    write(tmp_path / "imatrix.gguf", sums | {"blk.0.attn_output.weight.counts": np.ones((1, 1), "f4")}, about)
    for mixture in MIXTURES:
        command = ["llama-quantize", "--dry-run", *["--imatrix", tmp_path / "imatrix.gguf"] * has_importance]
        log = subprocess.run([*command, source, mixture], capture_output=True, text=True, check=True).stderr
        theirs = {name: format.upper() for name, format in re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", log)}
        assert choose_formats(GgufModel(str(source)), mixture, [], has_importance) == theirs, mixture


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"b.weight": np.array([[0] * 31 + [np.nan]] * 2, "f2")}, "b.weight: expected finite weights, got nan"),
        ({"b.bias": np.array([0, -np.inf], "f4")}, "b.bias: expected finite weights, got inf"),
        ({"b.weight": np.full((2, 32), 1e6, "f4")}, "b.weight: expected weights within ±65504, got 1000000.0"),
        (
            {"b.weight": (np.zeros((2, 34), "u1"), KINDS.Q8_0)},
            "b.weight: expected F32 or F16 or BF16, got Q8_0: it is quantized already",
        ),
    ],
)
def test_a_tensor_that_is_refused_leaves_the_old_output(quantize, tmp_path, tensor, message):
    (tmp_path / "out.gguf").write_text("old")
    assert quantize(write(tmp_path / "in.gguf", {"a.weight": normal(2, 32), **tensor}), "--format", "Q4_0") == message


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ffn_up": (np.ones(64), 1)}, "blk.0.ffn_up.weight: expected an importance for 32 columns, got one for 64"),
        ({"ffn_up": (np.full(32, np.nan), 1)}, "blk.0.ffn_up.weight: expected an importance that is finite"),
        ({"ffn_gate": (np.ones(32), 1)}, "blk.0.ffn_gate.weight is no tensor of"),
        ({}, "expected a file of llama-imatrix"),
    ],
)
def test_an_importance_that_does_not_fit(quantize, tmp_path, entries, message):
    source = write(tmp_path / "in.gguf", {"blk.0.ffn_up.weight": normal(2, 32)})
    importance = imatrix(tmp_path / "imatrix.gguf", **entries) if entries else source
    assert message in quantize(source, "--format", "Q4_0", "--importance", importance)


def test_bad_files_and_options(quantize, tmp_path, capsys):
    source, format = write(tmp_path / "in.gguf", {"a.weight": normal(2, 32)}), ("--format", "Q4_0")
    (tmp_path / "link.gguf").symlink_to(source)
    (tmp_path / "short.gguf").write_bytes(source.read_bytes()[:-40])
    (tmp_path / "empty.gguf").touch()
    for target in source, tmp_path / "link.gguf":
        assert quantize(source, *format, target=target).endswith("not one of the inputs")
    assert quantize(source, *format, target=tmp_path).endswith("a plain file")
    assert quantize(source, *format, target=tmp_path / "no/out.gguf").endswith("a folder that exists")
    assert "absent.gguf" in quantize(tmp_path / "absent.gguf", *format)
    assert "convert_hf_to_gguf.py" in quantize(tmp_path, *format)
    for name in "short.gguf", "empty.gguf":
        assert f"{name}: expected a whole GGUF file" in quantize(tmp_path / name, *format)
    assert "can only be inspected" in quantize(source, *format, device="sm_90")
    assert "'atn_v' matches no matrix" in quantize(source, *format, "--tensor-type", "atn_v=q8_0")
    for options in ("--format", "Q8_K"), *((*format, "--tensor-type", one) for one in ("a", "a=Q4_K_M", "(=Q8_0")):
        with pytest.raises(SystemExit, match="2"):
            quantize(source, *options)


def test_ctrl_c_gets_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    source, target = write(tmp_path / "in.gguf", {"a.weight": normal(2, 32)}), tmp_path / "out.gguf"
    monkeypatch.setattr(encoding, "_encode", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    try:
        assert main(["quantize", str(source), str(target), "--format", "Q4_0", "--device", "cpu"]) == 130
    except KeyboardInterrupt:
        pytest.fail("the user would get a traceback")
    assert capsys.readouterr().err.rpartition("\r")[2] == f"quantplan: {target}: interrupted\n"
    assert [*tmp_path.iterdir()] == [source]


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        ("encoding._encode = lambda *_: signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (2**16,) * 2)", 2, "out.gguf: cannot write it: File too large"),
    ],
    ids=["SIGTERM", "no room"],
)
def test_a_command_that_is_cut_off_leaves_the_old_output(tmp_path, mishap, status, message):
    source = write(tmp_path / "in.gguf", {"a.bias": np.arange(2**16), "a.weight": normal(2, 32)})
    (target := tmp_path / "out.gguf").write_text("old")
    script = f"import resource, signal, quantplan.cli as cli; from quantplan.cli.quantize import encoding; {mishap}"
    command = [sys.executable, "-c", f"{script}; exit(cli.main())", "quantize", source, target, "--format", "Q4_0"]
    done = subprocess.run([*command, "--device", "cpu"], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (status, bool(message))
    assert message in done.stderr.decode()
    assert (sorted(tmp_path.iterdir()), target.read_text()) == ([source, target], "old")


def test_paths_may_start_with_a_tilde_and_a_missing_one_is_named(quantize, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "in.gguf", {"a.weight": normal(2, 32)})
    assert "a.weight" in quantize("~/in.gguf", "--format", "Q4_0", target="~/out.gguf")
    assert "a.weight" in tensors_of(tmp_path / "out.gguf")
    absent = f"{tmp_path}/absent: No such file or directory"
    assert quantize("~/absent", "--format", "Q4_0") == absent
    assert quantize("~/in.gguf", "--format", "Q4_0", "--importance", "~/absent") == absent
    assert quantize("~no such user/in.gguf", "--format", "Q4_0") == "~no such user/in.gguf: No such file or directory"
    assert (main(["explain", "~/absent"]), capsys.readouterr().err) == (2, f"quantplan: {absent}\n")


@pytest.mark.parametrize(
    ("names", "number", "message"),
    [
        ("ab", 0, "expected part 2 of the model, got another"),
        ("cb", 1, "b.weight: this tensor is in"),
        ("c", 1, "expected 4 tensors in its 2 parts, got 3"),
    ],
)
def test_parts_that_do_not_make_up_the_model(quantize, tmp_path, names, number, message):
    for part, (letters, no) in enumerate([("ab", 0), (names, number)], 1):
        split = {"split.no": no, "split.count": 2, "split.tensors.count": 4}
        source = write(
            tmp_path / f"in-0000{part}-of-00002.gguf", {f"{x}.weight": normal(2, 32) for x in letters}, split
        )
    assert message in quantize(source, "--format", "Q4_0")


@pytest.mark.parametrize(
    ("kind", "offset", "message"),
    [
        (1, 130, "expected an offset that is a multiple of 32, got 130"),
        (1, 96, "expected bytes of its own, got some of a.weight's"),
        (31, 128, "expected a type that the gguf package knows, got type Q4_0_4_4 (31)"),
        (200, 128, "expected a type that the gguf package knows, got type 200"),
    ],
)
def test_a_tensor_that_cannot_be_read(quantize, tmp_path, kind, offset, message):
    source = write(tmp_path / "in.gguf", {"a.weight": normal(2, 32), "b.weight": normal(2, 32)})
    content = source.read_bytes().replace(struct.pack("<IQ", 1, 128), struct.pack("<IQ", kind, offset))
    source.write_bytes(content + bytes(32))
    assert quantize(source, "--format", "Q4_0") == f"{source}: b.weight: {message}"


def test_a_million_blocks(quantize, tmp_path):
    source = write(tmp_path / "in.gguf", {"a.weight": normal(2, 32)}, {"llama.block_count": 10**6})
    assert f"{source}: llama.block_count: expected" in quantize(source, "--format", "Q4_0")


@pytest.mark.parametrize("format", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS"])
def test_the_smallest_formats_need_an_importance_for_each_matrix(quantize, tmp_path, format):
    names = "token_embd", "output", "blk.0.attn_q", "blk.0.ffn_up"
    source = write(tmp_path / "in.gguf", {f"{name}.weight": normal(2, 256) for name in names})
    importance = imatrix(tmp_path / "imatrix.gguf", attn_q=(np.ones(256), 1))
    assert re.match("blk.0.attn_q.weight: IQ.* needs an importance", quantize(source, "--format", format))
    refusal = quantize(source, "--format", format, "--importance", importance)
    assert re.match(f"blk.0.ffn_up.weight: IQ.* needs an importance, and {importance} has none", refusal)


def test_the_older_imatrix_dat(quantize, tmp_path):
    experts, sums, name = normal(2, 4, 64), np.exp(2 * normal(2, 64, dtype="f4")), b"blk.0.ffn_up_exps.weight"
    source, importance = write(tmp_path / "in.gguf", {name.decode(): experts}), tmp_path / "imatrix.dat"
    content = struct.pack(f"<ii{len(name)}sii", 1, len(name), name, 3, sums.size) + sums.tobytes()
    for ending in b"", struct.pack("<ii4s", 3, 4, b"text"):  # the number of chunks, and the data set's name
        importance.write_bytes(content + ending)
        quantize(source, "--format", "Q4_0", "--importance", importance)
        expected = [F.gguf_quantize(*pair, format="Q4_0") for pair in zip(experts, sums / 3, strict=True)]
        assert np.array_equal(tensors_of(tmp_path / "out.gguf")[name.decode()].data, expected)
    for broken in b"", content[:20], content[:-1], b"some text that is no importance":
        importance.write_bytes(broken)
        assert "expected a whole file of llama-imatrix" in quantize(
            source, "--format", "Q4_0", "--importance", importance
        )


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", {"engram_gate": None, "indexer.k_proj": None, "conv_dw": None, "hc_attn_fn": "Q4_K"}),
        ("glm5-next", {"hc_attn_fn": None, "indexer.attn_q_b": None, "attn_k_b": None, "attn_q_b": "Q8_0"}),
        ("limite", {"attn_gate": None, "attn_q_b": "Q4_K"}),
        ("muse-spark", {"attn_gate": "Q8_0", "attn_qkv_gate": "Q6_K"}),
    ],
)
def test_what_newer_architectures_keep(tmp_path, architecture, expected):
    source = write(tmp_path / "in.gguf", {f"blk.0.{x}.weight": normal(2, 256) for x in expected}, (), architecture)
    formats = choose_formats(GgufModel(str(source)), "Q4_K_M", [], False)
    assert {name: formats.get(f"blk.0.{name}.weight") for name in expected} == expected
