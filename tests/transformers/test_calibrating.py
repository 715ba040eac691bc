"""`calibrate` and `compare`, on tiny models."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, calibrate, compare, export, load, solving
from quantplan.transformers.calibrating import rounded
from quantplan.transformers.samples import random_like
from tests.support.harness import needs_gpu
from tests.support.language_models import bytewise_tokenizer, logits, tiny
from tests.transformers.test_mixtures import ARCHITECTURES

SEEN, UNSEEN = torch.randint(3, 24, (40, 48), generator=torch.Generator().manual_seed(0)).split(32)
U4 = QuantplanConfig("w4a16", group_size=32)
MODELS = {
    "llama": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "sliding windows": ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    "conv1d": ("gpt2", {}),
    "tuples": ("bloom", {}),
    "experts": ("qwen3_moe", ARCHITECTURES["qwen3_moe"]),
    "transposed experts": ("gpt_oss", ARCHITECTURES["gpt_oss"]),
}


def model_of(kind):
    return tiny(MODELS[kind][0], **{**MODELS[kind][1], "num_hidden_layers": 2, "num_experts_per_tok": 2})


@pytest.mark.parametrize("kind", MODELS)
def test_it_loses_far_less_than_rounding_and_leaves_the_dense_model(kind, device):
    before = copy.deepcopy(dense := model_of(kind).train())
    ours = calibrate(dense, U4, SEEN, device=device)
    assert compare(ours, dense, UNSEEN).kl < 0.6 * compare(rounded(dense, U4), dense, UNSEEN).kl
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    assert_close(dense.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert dense.training
    assert not any("forward" in vars(one) or one._forward_pre_hooks for one in dense.modules())


@pytest.mark.parametrize("kind", ["sliding windows", "tuples"])
def test_each_input_has_one_hessian_which_is_that_of_a_whole_pass(kind, monkeypatch):
    dense, hessians, expected = model_of(kind), {}, {}
    monkeypatch.setitem(solving._BATCH_TOKENS, "cpu", 500)
    monkeypatch.setattr(
        solving,
        "gptq",
        lambda weight, hessian, encode: hessians.setdefault(weight.data_ptr(), hessian) and encode(weight),
    )
    config = QuantplanConfig("w4a16", group_size=32)
    calibrate(dense, config, SEEN, device="cpu")
    assert len({*hessians.values()}) == 2 * 4
    for layer in dense.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, x: expected.update({layer.weight.data_ptr(): x[0]}))
    with torch.no_grad():
        dense(torch.stack([*SEEN, *random_like([*SEEN], dense)]))
    assert hessians.keys() == expected.keys()
    for key, x in expected.items():
        counts = torch.ones(x.shape[:2])
        counts[:, 0] += 0.1 * x.square().sum((1, 2)) / x[:, 0].square().sum(1)  # the attention sink
        true = torch.einsum("st,sti,stj->ij", counts, x, x)
        assert_close(hessians[key]._upper.triu(), true.triu(), rtol=1e-4, atol=1e-2)


def test_random_tokens_protect_those_that_the_text_lacks(monkeypatch):
    dense, others = model_of("llama"), torch.randint(24, 256, (8, 48), generator=torch.Generator().manual_seed(0))
    ours = compare(calibrate(dense, U4, SEEN, device="cpu"), dense, others).kl
    monkeypatch.setattr(solving, "random_like", lambda *_: [])
    assert ours < 0.9 * compare(calibrate(dense, U4, SEEN, device="cpu"), dense, others).kl


@pytest.mark.parametrize(("count", "length", "expected"), [(1, 8, 0), (6, 8, 3), (128, 2048, 4), (4, 9000, 1)])
def test_random_samples_are_few_and_start_as_the_texts_do(count, length, expected):
    samples, dense = [*torch.full((count, length), 255)], tiny()
    random = random_like(samples, dense)
    assert [(len(one), int(one[0])) for one in random] == [(length, 255)] * expected
    assert all(0 <= one.min() < one.max() < 256 for one in random)
    assert all(map(torch.equal, random, random_like(samples, dense)))


@pytest.mark.parametrize("kind", ["experts", "transposed experts"])
def test_an_experts_hessians_give_the_size_of_its_output(kind, monkeypatch):
    """With one expert for each token and no bias after it, the layer's output is the weighted `down` alone."""
    name, fields = MODELS[kind]
    dense, traces, outputs = tiny(name, **fields | {"num_hidden_layers": 1, "num_experts_per_tok": 1}), [], []
    mixture = dense.model.layers[0].mlp.experts
    if mixture.has_bias:
        mixture.down_proj_bias.data.zero_()

    def note(weight, hessian, encode):
        if weight.untyped_storage().data_ptr() == mixture.down_proj.data_ptr():
            upper = hessian._upper
            traces.append(((weight @ (upper.triu() + upper.triu(1).T)) * weight).sum())
        return encode(weight)

    monkeypatch.setattr(solving, "gptq", note)
    mixture.register_forward_hook(lambda _, __, output: outputs.append(output.square().sum()))
    calibrate(dense, U4, SEEN, device="cpu")
    assert_close(sum(traces), sum(outputs), rtol=1e-4, atol=0)


def test_experts_that_no_token_reaches_are_rounded_to_nearest_and_named():
    dense = tiny("qwen3_moe", **ARCHITECTURES["qwen3_moe"] | {"num_experts_per_tok": 1, "num_hidden_layers": 1})
    with pytest.warns(UserWarning, match="never reaches them: model.layers.0.mlp.experts.gate_up") as caught:
        ours = calibrate(dense, U4, torch.full((8, 16), 5), device="cpu")  # the random tokens reach others
    stacks = (one.model.layers[0].mlp.experts.down.dequantize() for one in (ours, rounded(dense, U4)))
    same = [*map(torch.equal, *stacks)]
    assert same.count(False) == 1
    assert same == [f"down[{number}]" in str(caught[-1].message) for number in range(len(same))]


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_is_calibrated_even_if_it_is_the_embedding(tied, device):
    dense, config = tiny(tie_word_embeddings=tied), QuantplanConfig("nf4", include="lm_head", skip="layers")
    ours = calibrate(dense, config, SEEN, device=device)
    with torch.no_grad():
        x = dense.model(UNSEEN).last_hidden_state
        lost, by_rounding = ((one.lm_head(x) - dense.lm_head(x)).norm() for one in (ours, rounded(dense, config)))
    assert lost < 0.9 * by_rounding
    assert (ours.lm_head is getattr(ours.model.embed_tokens, "layer", None)) == tied
    assert type(ours.model.layers[0].mlp.up_proj) is torch.nn.Linear


@pytest.mark.parametrize("config", [U4, QuantplanConfig("nvfp4")], ids=["u4", "nvfp4"])
def test_from_a_folder_and_texts_to_compressed_tensors(config, tmp_path):
    tiny(dtype=torch.bfloat16, max_position_embeddings=64).save_pretrained(tmp_path)
    bytewise_tokenizer().save_pretrained(tmp_path)
    ours = calibrate(tmp_path, config, (f"{n} times {n} is {n * n}." for n in range(100)))
    export(ours, tmp_path / "out")
    assert_close(logits(load(tmp_path / "out")), logits(ours), rtol=0, atol=0.05 * (config is not U4))
    nearest = load(tmp_path, quantization_config=config)
    texts = ["17 times 3 is 51. " * 9, "4 is 2 times 2."]
    assert compare(ours, load(tmp_path), texts).kl < 0.7 * compare(nearest, load(tmp_path), texts).kl
    for name, layer in nearest.named_modules():
        if isinstance(layer, qt.MxLinear):
            assert ours.get_submodule(name).global_scale == layer.global_scale


def test_what_is_not_finite_is_refused_by_its_layer(device):
    dense = tiny(dtype=torch.float16, num_hidden_layers=2)
    dense.model.layers[1].mlp.up_proj.weight.data.fill_(6e4)
    with pytest.raises(qp.InvalidProblemError, match=r"^model.layers.1.mlp.down_proj: expected finite activations"):
        calibrate(dense, U4, SEEN[:2], device=device)
    assert not any("forward" in vars(one) for one in dense.modules())
    assert {one.device.type for one in dense.parameters()} == {"cpu"}
    dense.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(qp.InvalidProblemError, match=r"^model.layers.0.mlp.up_proj.weight: expected finite"):
        calibrate(dense, U4, SEEN, device=device)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SEEN[:0], "at least 2 tokens"),
        (SEEN[0], "a row of token ids"),
        (SEEN.float(), "a row of token ids"),
        (SEEN + 240, "token ids from 0 to 255"),
        (SEEN.repeat(1, 2), "at most the model's 64 tokens"),
        ([{"text": "a"}], "got a dict"),
        (["some text"], "expected a tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_will_not_do(data, message):
    with pytest.raises(qp.InvalidProblemError, match=message):
        calibrate(tiny(max_position_embeddings=64), U4, data)


def test_models_and_configs_that_will_not_do(dense):
    with pytest.raises(qp.InvalidProblemError, match=r"expected a dense model, but .*q_proj is quantized already"):
        calibrate(load(dense, quantization_config=U4), U4, SEEN)
    with pytest.raises(qp.InvalidProblemError, match="expected a tokenizer"):
        calibrate(dense, U4, ["some text"])
    with pytest.raises(qp.InvalidProblemError, match="config: expected a QuantplanConfig"):
        calibrate(dense, "w4a16", SEEN)
    with pytest.raises(qp.UnsupportedError, match="q_max"):
        calibrate(dense, QuantplanConfig("w4a16", q_max=7), SEEN)
    with pytest.raises(qp.InvalidProblemError, match="vocabulary of 256 tokens, got 128"):
        compare(tiny(vocab_size=128), tiny(), SEEN)
    with pytest.raises(qp.InvalidProblemError, match="reference: expected a causal language model"):
        compare(tiny(), tiny().model, SEEN)


@pytest.mark.parametrize("by_blocks", [False, True])
def test_compare_gives_the_textbooks_figures(dense, by_blocks, device):
    model, reference = load(dense, quantization_config=U4), AutoModelForCausalLM.from_pretrained(dense)
    ids = SEEN.view(4, -1)
    with torch.no_grad():
        ours, theirs = (one(ids, labels=ids) for one in (model, reference))
    q, p = (torch.distributions.Categorical(logits=one.logits.double()) for one in (ours, theirs))
    agreement = (q.mode == p.mode).double().mean()
    expected = torch.distributions.kl_divergence(p, q).mean(), agreement, ours.loss.exp(), theirs.loss.exp()
    found = compare(model, reference, ids, device=device) if by_blocks else compare(model.to(device), reference, ids)
    assert (found.kl, found.top1, found.perplexity, found.reference_perplexity) == pytest.approx(
        [*map(float, expected)], rel=2e-3
    )
    assert compare(reference, reference, ids, device=device if by_blocks else None)[:2] == (0, 1)


@needs_gpu
def test_the_cards_peak_memory_does_not_grow_with_the_layers():
    peaks = []
    for count in 2, 2, 8:  # the first also makes the libraries' workspaces
        dense = tiny(hidden_size=512, intermediate_size=2048, num_hidden_layers=count)
        torch.cuda.reset_peak_memory_stats()
        calibrate(dense, U4, SEEN, device="cuda")
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] < peaks[1] + 2**20  # a block has 13 MiB
