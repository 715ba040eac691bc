"""`swap_linears` on the models that people have."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt

TOKENS = torch.tensor([[1, 5, 3, 7]])


def quietly(model, *arguments, **options):
    with warnings.catch_warnings(action="error"):
        return qt.swap_linears(model, *arguments, **options)


def assert_near(actual, expected):
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=64, n_layer=1, n_head=2)).eval()


@pytest.mark.parametrize("kind", [qt.Nf4Linear, qt.GgufLinear])
def test_a_meta_model_gets_empty_layers_to_load_into(kind):
    source = qt.swap_linears(nn.Sequential(nn.Linear(64, 8)), kind.from_linear)
    model = quietly(nn.Sequential(nn.Linear(64, 8, device="meta")), kind.from_linear)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    model.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(model(x := torch.randn(4, 64)), source(x))


def test_a_meta_layer_needs_no_encoder():
    assert qt.GgufLinear.from_linear(nn.Linear(256, 2, device="meta"), format="Q4_K").packed.planes["weight"].shape == (
        2,
        144,
    )


def test_gpt2():
    model = gpt2()
    expected, keys = model(TOKENS).logits, model.state_dict().keys()
    with pytest.warns(UserWarning, match=r"Conv1D transformer\.h\.0\.attn\.c_attn \(and 3 more\) dense: pass conv1d"):
        assert qt.swap_linears(model, skip="lm_head").state_dict().keys() == keys
    quietly(model, qt.GgufLinear.from_linear, skip=["lm_head", "*.attn.c_proj"], conv1d=True)
    assert sum(isinstance(one, qt.GgufLinear) for one in model.modules()) == 3
    assert_near(model(TOKENS).logits, expected)


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_casts_its_input_to_the_type_of_the_values(activation):
    from transformers import T5Config, T5Model

    sizes = {"vocab_size": 32, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = T5Model(T5Config(feed_forward_proj=activation, **sizes)).eval()
    expected = model(TOKENS, decoder_input_ids=TOKENS).last_hidden_state
    quietly(model, qt.GgufLinear.from_linear)
    assert not any(type(one) is nn.Linear for one in model.modules())
    assert_near(model(TOKENS, decoder_input_ids=TOKENS).last_hidden_state, expected)


def test_what_is_seldom_meant_warns_and_is_done():
    with pytest.warns(UserWarning, match="unties the weight of lm_head"):
        assert type(qt.swap_linears(gpt2(), conv1d=True).lm_head) is qt.Nf4Linear
    with pytest.warns(UserWarning, match="found no layer to swap"):
        qt.swap_linears(nn.MultiheadAttention(64, 2))


def test_an_adapter_goes_on_training():
    model = nn.ModuleDict({"flora": nn.Linear(64, 8), "lora_A": nn.ModuleDict({"default": nn.Linear(64, 8)})})
    quietly(model)
    assert (type(model.flora), type(model.lora_A.default)) == (qt.Nf4Linear, nn.Linear)


def test_accelerates_hook_goes_on_running():
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(4, 64)
    plain = qt.Nf4Linear.from_linear(model[0])
    add_hook_to_module(model[0], Doubling())
    assert_close(quietly(model)(x), 2 * plain(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [nn.utils.weight_norm, nn.utils.spectral_norm, partial(prune.l1_unstructured, name="weight", amount=0.5)],
)
def test_a_weight_that_a_hook_computes_is_packed_as_it_is_now(reparametrize):
    source, first, second = (nn.Sequential(reparametrize(nn.Linear(64, 8))).eval() for _ in range(3))
    for model in (first, second):
        model.load_state_dict(source.state_dict())
    x = torch.randn(4, 64)
    assert_near(quietly(first, qt.GgufLinear.from_linear)(x), source(x))
    assert_near(qt.GgufLinear.from_linear(second[0])(x), source(x))


def test_hooks_go_on_running_once():
    model, x, seen = nn.Sequential(nn.Linear(64, 8)), torch.randn(4, 64, requires_grad=True), []
    plain = qt.Nf4Linear.from_linear(model[0])
    model[0].register_forward_pre_hook(lambda module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True)
    doubling = model[0].register_forward_hook(lambda module, args, output: 2 * output)
    model[0].register_full_backward_hook(lambda module, d_input, d_output: seen.append(type(module)))
    y = quietly(quietly(model, nn.Sequential))(x)
    y.sum().backward()
    assert_close(y, 2 * plain(-x))
    assert seen == [qt.Nf4Linear]
    doubling.remove()
    assert_close(model(x), plain(-x))


def test_what_cannot_be_carried_over_is_not_dropped_silently():
    model = nn.Sequential(layer := nn.Linear(64, 8))
    layer.forward = torch.neg
    with pytest.raises(qp.UnsupportedError, match="0: expected its class's forward"):
        qt.swap_linears(copy.deepcopy(model))
    with pytest.raises(qp.UnsupportedError, match=r"(?s)fetches them when called.*while converting 0"):
        qt.swap_linears(copy.deepcopy(model).to("meta"))
    del layer.weight
    layer.weight = torch.zeros(8, 64)
    layer.register_forward_pre_hook(lambda module, args: None)
    with pytest.raises(qp.UnsupportedError, match="a tensor that a hook may compute"):
        qt.swap_linears(model)


def test_its_first_name_still_unpickles():
    assert pickle.loads(b"cquantplan.torch.linear\nswap_linears\n.") is qt.swap_linears
