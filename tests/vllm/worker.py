"""`python -m tests.vllm.worker DEVICE FOLDER CASE...` serves each case in turn, as importing vLLM takes long.

For each it saves in `FOLDER` what it saw. Two of these, with `RANK` and `WORLD_SIZE` set, are the ranks of one engine.
"""

import gc
import os
import sys
import time
import traceback
from contextlib import suppress
from functools import cache as once
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.compilation import monitor
from vllm.distributed import destroy_model_parallel, parallel_state
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers import rotary_embedding

import quantplan.torch as qt
from quantplan.runtime import cache, cuda
from quantplan.transformers import QuantplanConfig, load
from tests.vllm.cases import CASES

PROMPTS = [[3, 141, 59], [26, 53, 58, 97, 93, 23, 84], [*range(10, 47)]]
NEW_TOKENS = 4


def engine_for(path, device, dtype, case):
    """On a GPU everything is compiled, and steps that decode are CUDA graphs."""
    arguments = {
        "quantization": "quantplan",
        "additional_config": {"quantplan": dict(case.options)},
        "dtype": dtype,
        "skip_tokenizer_init": True,
        "enforce_eager": device == "cpu",
        "logprobs_mode": "raw_logits",
        "max_logprobs": -1,
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.02,
        **case.engine,
    }
    if device == "cuda":
        arguments["compilation_config"] = {"cudagraph_capture_sizes": [4]}
    elif not arguments["enforce_eager"]:
        arguments["compilation_config"] = {"mode": 3, "backend": os.environ.get("QUANTPLAN_TEST_BACKEND", "eager")}
    if "RANK" in os.environ:
        arguments["distributed_executor_backend"] = "external_launcher"
    return LLM(str(path), **arguments)


def with_adapter(model, folder):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"], init_lora_weights=False)
    (model := get_peft_model(model, config)).save_pretrained(folder)
    return model, LoRARequest("adapter", 1, str(folder))


def count_packed(model):
    return sum(isinstance(one, qt.PackedLinear) for one in model.modules())


def count_gates(model):
    return sum(bool(one.fused.gate) for one in model.modules() if hasattr(one, "fused"))


@torch.no_grad()
def serve(case, path, device, folder):
    dtype = os.environ.get("QUANTPLAN_TEST_DTYPE", "float32" if device == "cpu" else "bfloat16")
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = case.start_method
    llm = engine_for(path, device, dtype, case)
    packed, gates = (llm.apply_model(count)[0] for count in (count_packed, count_gates))
    if llm.llm_engine.vllm_config.load_config.model_loader_extra_config.get("dummy"):
        model, adapter = None, None
    else:
        options = dict(case.options)
        activations, min_tokens = options.pop("activations", None), options.pop("min_tokens", None)
        model = load(
            path, device=device, dtype=dtype, quantization_config=(options and QuantplanConfig(**options)) or None
        )
        if activations:
            qt.quantize_activations(model, activations, min_tokens=min_tokens)
        model, adapter = with_adapter(model, folder / "adapter") if case.has_adapter else (model, None)

    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=-1)
    with patch.object(cuda if device == "cuda" else cache, "binary", wraps=cache.binary) as fetch:
        results = llm.generate(
            [{"prompt_token_ids": one} for one in PROMPTS], sampling, lora_request=adapter, use_tqdm=False
        )
    got, expected = [], []
    for prompt, [output] in zip(PROMPTS, (one.outputs for one in results), strict=True):
        got += [torch.tensor([step[token].logprob for token in range(len(step))]) for step in output.logprobs]
        ids = torch.tensor([[*prompt, *output.token_ids[:-1]]], device=device)
        expected += [] if model is None else model(ids).logits[0, -NEW_TOKENS:].float().cpu()
    if "pipeline_parallel_size" in case.engine:  # its stages are processes of their own
        llm.llm_engine.engine_core.shutdown()
    return {"got": got, "expected": expected, "packed": packed, "gates": gates, "late_kernels": fetch.call_count}


def import_architectures():
    """vLLM would start a process to inspect each class that it has not imported."""
    for name in "Llama", "Qwen2", "Qwen2Moe", "Qwen3Moe", "Mixtral", "GptOss", "DeepseekV3", "Falcon", "GPT2":
        name += "LMHeadModel" if name == "GPT2" else "ForCausalLM"
        lazy = ModelRegistry.models[name]
        with suppress(ImportError):  # which then fails only the cases that need it
            ModelRegistry.register_model(name, getattr(import_module(lazy.module_name), lazy.class_name))


def main(device, folder, *names):
    import_architectures()
    gc.freeze()  # or else vLLM's many collections take most of the time
    gc.unfreeze = lambda: None  # which each engine calls as it ends
    if "RANK" in os.environ:  # a second process group would read the first one's keys in the store, and hang
        parallel_state.destroy_distributed_environment = lambda: None
    makers = {name: once(partial(CASES[name].make, Path(folder, name))) for name in names}
    for name, make in makers.items():
        Path(folder, name).mkdir()
        if "RANK" in os.environ:  # now, since transformers saves only on the first rank once they have met
            make()
    for name in names:
        start = time.perf_counter()
        try:
            seen = serve(CASES[name], makers[name](), device, Path(folder, name))
        except Exception as error:
            seen = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        torch.save(seen | {"seconds": time.perf_counter() - start}, Path(folder, f"{name}.pt"))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
            destroy_model_parallel()
        rotary_embedding._ROPE_DICT.clear()
        monitor.cudagraph_capturing_enabled = True  # one of vLLM 0.26's runners turns it off, and the other never on
        torch.compiler.reset()


if __name__ == "__main__":
    main(*sys.argv[1:])
