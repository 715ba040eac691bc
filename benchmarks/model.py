"""A transformers Llama of 8B's sizes with random weights, beside dense bf16 and, in NF4, beside bitsandbytes.

The embeddings and the head stay dense, as they do in bitsandbytes' checkpoints.
"""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

import quantplan.torch as qt
from benchmarks.families.nf4 import bitsandbytes
from benchmarks.rows import Notes, Options, Row, at_least, speed_over, verdict
from benchmarks.sizes import LLAMA_8B
from benchmarks.timing import bring_clocks_up, card, gpu_time, wall_times
from quantplan.torch.formats import encoder

_PROMPT = 16  # tokens
_ERROR = 0.15  # of a layer's output; rounding normal weights to 4 bits costs about 0.1


def _generate(model: Any, ids: torch.Tensor, **options: str) -> None:
    prompt, count = ids[:, :_PROMPT], ids.shape[1]
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0, **lengths, **options
    )


@torch.no_grad()
def _forward(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, use_cache=True).logits


def _forward_and_backward(model: Any, ids: torch.Tensor) -> None:
    """Weights are frozen, so the gradient is the embeddings'."""
    embedded = model.get_input_embeddings()(ids).requires_grad_()
    model(inputs_embeds=embedded, labels=ids, use_cache=False).loss.backward()


class Workload(NamedTuple):
    what: str
    run: Callable[[Any, torch.Tensor], object]
    tokens: int
    over_dense: dict[str, float]  # the target on each card
    format: str = "nf4"
    activations: str | None = None

    @property
    def name(self) -> str:
        tokens = f"{self.tokens} token{'s' * (self.tokens > 1)}"
        return ", ".join(
            [self.what, tokens, self.format, *[f"{self.activations} activations"] * bool(self.activations)]
        )


_STATIC = partial(_generate, cache_implementation="static")  # with which transformers compiles the model
_UNDER_A_GRAPH = {1: {"H100": 1.8}, 16: {}, 64: {}, 128: {"H100": 1.2}, 256: {"H100": 0.95}}
_TRAINING = partial(Workload, "forward and backward", _forward_and_backward)
WORKLOADS = (
    Workload("generate with a static cache", _STATIC, 128, {"H100": 1.35, "H200": 1.15}, "w4a16"),
    Workload("eager generate", _generate, 24, {"H100": 0.95}),
    _TRAINING(512, {"H100": 0.8}),
    _TRAINING(2048, {"H100": 0.9}),
    *(_TRAINING(2048, {"H100": 1.15, "H200": 1.15}, format, "s8") for format in ("nf4", "w4a16")),
    *(Workload("forward under a CUDA graph", _forward, *each) for each in _UNDER_A_GRAPH.items()),
)


def measure(section: str, options: Options) -> Iterator[Row]:
    device = options.device
    dense = llama(device)
    ours = cache(lambda format: _swapped(dense, encoder(format)))
    theirs = cache(partial(_swapped, dense, _in_bitsandbytes))
    for workload in (one for one in WORKLOADS if options.wants(one.name)):
        notes, models = Notes(), {"dense": dense, "ours": ours(workload.format)}
        qt.quantize_activations(models["ours"], workload.activations, backward=bool(workload.activations))
        if workload.format == "nf4" and (peer := notes.attempt("bitsandbytes", theirs)):
            models["bitsandbytes"] = peer
        notes.attempt("ours", partial(_check, models["ours"], dense, workload.tokens), ours=True)
        times = _times(workload, models, device, notes)
        over = {name: speed_over(times.get(name), times.get("ours")) for name in ("dense", "bitsandbytes")}
        least = workload.over_dense.get(card(device))
        wanted = [at_least(over["dense"], least, "dense")] if least else []
        if least and workload.run is _forward_and_backward and workload.format == "nf4":
            wanted.append(at_least(over["bitsandbytes"], 1, "bitsandbytes"))
        row = {f"{name} ms".removeprefix("ours "): time and time / 1e3 for name, time in times.items()}
        row |= {f"speed over {name}": speed for name, speed in over.items()}
        yield {"case": workload.name} | row | verdict(wanted, notes)


def _times(workload: Workload, models: dict[str, nn.Module], device: str, notes: Notes) -> dict[str, float | None]:
    def attempt(name: str, function: Callable[[], Any]) -> Any:
        return notes.attempt(name, function, ours=name != "bitsandbytes")

    ids = torch.randint(1, LLAMA_8B["vocab_size"], (1, workload.tokens), device=device)
    calls = {name: partial(workload.run, model, ids) for name, model in models.items()}
    calls = {name: call for name, call in calls.items() if attempt(name, partial(wall_times, {name: call}, device, 1))}
    bring_clocks_up(device)
    if workload.run is _forward:
        return {name: attempt(name, partial(gpu_time, [call], least=1)) for name, call in calls.items()}
    return {**wall_times(calls, device, rounds=3)}


def llama(device: str) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_8B), dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def _swapped(dense: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    sharing_weights = copy.deepcopy(dense, {id(parameter): parameter for parameter in dense.parameters()})
    return qt.swap_linears(sharing_weights, convert, skip="lm_head")


def _in_bitsandbytes(linear: nn.Linear) -> nn.Module:
    if bitsandbytes is None:
        raise ModuleNotFoundError("it is not installed")
    plain_nf4 = {"quant_type": "nf4", "compress_statistics": False}
    sizes, weight = (linear.in_features, linear.out_features), linear.weight.data
    layer = bitsandbytes.nn.Linear4bit(*sizes, bias=False, compute_dtype=weight.dtype, device="meta", **plain_nf4)
    layer.weight = bitsandbytes.nn.Params4bit(weight, requires_grad=False, module=layer, **plain_nf4).to(weight.device)
    return layer


@torch.no_grad()
def _check(packed: Any, dense: Any, tokens: int) -> None:
    """Layer by layer, in the first block: the logits of two deep random models drift apart however right both are."""
    for name, linear in dense.model.layers[0].named_modules():
        if isinstance(linear, nn.Linear):
            x = torch.randn(tokens, linear.in_features, dtype=linear.weight.dtype, device=linear.weight.device)
            expected = linear(x).float()
            if not (packed.model.layers[0].get_submodule(name)(x) - expected).norm() < _ERROR * expected.norm():
                raise ArithmeticError(f"a wrong result from {name}")
