"""vLLM on dummy weights. Each engine has a process, which starts, waits its turn and is timed."""

import json
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.sizes import LLAMA_8B, QWEN3_MOE

_GROUPS_OF_128 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"linear": {"targets": ["Linear"], "weights": _GROUPS_OF_128}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
MAX_TOKENS = 4096  # of a step
DECODE = {f"decode, batch {batch}": batch for batch in (1, 32, 128)}
_PROMPT, _FEW, _MANY = 16, 8, 112  # tokens. A step's time is the slope between few new ones and many
_PREFILL = 8, 2048  # prompts, and tokens in each
_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Engine(NamedTuple):
    checkpoint: dict[str, Any] | None = None  # its `quantization_config`
    options: dict[str, Any] | None = None  # ours, if it runs our kernels
    kernel: str | None = None  # or else the class of vLLM's that must run
    disabled: str = ""  # any that vLLM would prefer
    is_moe: bool = False

    @property
    def config(self) -> dict[str, Any]:
        name, kind, sizes = ("Qwen3Moe", "qwen3_moe", QWEN3_MOE) if self.is_moe else ("Llama", "llama", LLAMA_8B)
        config = {"architectures": [f"{name}ForCausalLM"], "model_type": kind, "max_position_embeddings": 8192, **sizes}
        return config | ({"quantization_config": self.checkpoint} if self.checkpoint else {})

    @property
    def memory(self) -> int:
        """A bound on the bytes that its process holds."""
        return (14 if self.is_moe else 10 if self.checkpoint or self.options else 20) << 30


ENGINES = {
    "dense": Engine(),
    "Machete": Engine(W4A16, kernel="MacheteLinearKernel"),
    "u4": Engine(W4A16, {}),
    "u4 with s8": Engine(W4A16, {"activations": "s8"}),
    "Marlin": Engine(W4A16, kernel="MarlinLinearKernel", disabled="MacheteLinearKernel"),
    "NF4": Engine(options={"format": "nf4"}),
    "Q4_K": Engine(options={"format": "Q4_K"}),
}
ENGINES |= {f"MoE, {name}": ENGINES[name]._replace(is_moe=True) for name in ("Machete", "u4", "u4 with s8")}


def serve(engine: Engine, parent: Connection) -> None:
    """Send the seconds that starting took and then, when told to, the tokens a second of each workload."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the tables go
    with tempfile.TemporaryDirectory() as folder:  # so no engine finds compiled graphs
        caches = dict.fromkeys(["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], folder)
        os.environ.update(_SETTINGS, **caches, VLLM_DISABLED_KERNELS=engine.disabled)
        try:
            start = time.perf_counter()
            llm = _started(engine, Path(folder))
            parent.send(time.perf_counter() - start)
            parent.recv()
            parent.send(_speeds(llm))
        except Exception as error:
            parent.send(RuntimeError(f"{type(error).__name__}: {error}"))
            raise


def _started(engine: Engine, folder: Path) -> Any:
    from vllm import LLM

    (folder / "config.json").write_text(json.dumps(engine.config))
    _randomize_dummy_codes()
    ours = {"quantization": "quantplan", "additional_config": {"quantplan": engine.options}}
    llm = LLM(
        str(folder),
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=_PREFILL[1] + 1,
        max_num_batched_tokens=MAX_TOKENS,
        max_num_seqs=max(DECODE.values()),
        kv_cache_memory_bytes=9 << 28,  # 18,432 tokens, which hold the largest batch
        gpu_memory_utilization=0.05,  # it is only checked against what is free
        compilation_config={"cudagraph_capture_sizes": [*DECODE.values()]},
        **({} if engine.options is None else ours),
    )
    if engine.kernel:
        [kernel] = llm.apply_model(lambda model: type(model.model.layers[0].self_attn.o_proj.scheme.kernel).__name__)
        if kernel != engine.kernel:
            raise RuntimeError(f"vLLM chose {kernel}")
    return llm


def _randomize_dummy_codes() -> None:
    """vLLM leaves its own codes mostly zeros, on which a GPU draws less power and so runs faster."""
    from vllm.model_executor.model_loader import DummyModelLoader

    load_floats = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        load_floats(loader, model, model_config)
        for name, parameter in model.named_parameters():
            if name.endswith("weight_packed"):
                parameter.data.random_(-(2**31), 2**31)

    DummyModelLoader.load_weights = load_weights


def _speeds(llm: Any) -> dict[str, float]:
    from vllm import SamplingParams

    def seconds(batch: int, length: int, new: int) -> float:
        prompts = [{"prompt_token_ids": [(row + place) % 256 for place in range(length)]} for row in range(batch)]
        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            llm.generate(prompts, sampling, use_tqdm=False)
            times.append(time.perf_counter() - start)
        return min(times)

    speeds = {
        name: batch * (_MANY - _FEW) / (seconds(batch, _PROMPT, _MANY) - seconds(batch, _PROMPT, _FEW))
        for name, batch in DECODE.items()
    }
    return speeds | {"prefill": _PREFILL[0] * _PREFILL[1] / seconds(*_PREFILL, 1)}
