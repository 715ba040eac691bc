"""What the workers serve. A case either gives the logits of `load`, or is refused."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from tests.vllm import models
from tests.vllm.models import changed, compressed, dense, exported, gguf, gguf_mixture, saved, stored


class Case(NamedTuple):
    make: Callable
    packed: int = 0  # the `PackedLinear`s that the first rank must hold, which tells what was fused
    options: Mapping = {}  # ours, in `additional_config`
    engine: Mapping = {}  # vLLM's own
    refusal: str | None = None  # a pattern of the error
    start_method: str = "fork"  # of any workers. One that is spawned must import everything, and find us anew
    has_adapter: bool = False
    rounds_inputs: bool = False  # to 8 bits, where a last bit of difference can change a code


Q_PROJ = "model.layers.0.self_attn.q_proj"
MIXED = gguf({"attn_q": "Q4_0", "attn_k": "F16", "token_embd": "Q4_0"}, "qwen2", tie_word_embeddings=True)
NF4_WITH_ENDS = saved(dense(), "nf4", include=["lm_head", "embed_tokens"])
W4A16_MIXTURE = saved(dense("qwen2_moe"), "w4a16")
GPT_2 = dense("gpt2", n_inner=512, num_key_value_heads=4)
TWO_RANKS = {"tensor_parallel_size": 2}
TWO_STAGES = {"pipeline_parallel_size": 2}

SCHEMES = {
    "gptq-act-order": Case(stored("gptq-act-order"), 4),
    "awq": Case(stored("awq"), 4),
    "w4a16": Case(compressed("W4A16", attention_bias=True), 8),
    "w4a8": Case(compressed("W4A16"), 8, {"activations": "s8", "min_tokens": 0}, rounds_inputs=True),
    "w8a8": Case(compressed("W8A8"), 8, rounds_inputs=True),
    "fp8": Case(models.fp8, 8, rounds_inputs=True),
    "nvfp4": Case(compressed("NVFP4A16"), 14),  # each of q, k, v, gate and up has its own global scale
    "bitsandbytes": Case(models.bitsandbytes, 8),
    "gguf": Case(MIXED, 11),
    "saved": Case(NF4_WITH_ENDS, 10, engine={"quantization": None}),
    "dense": Case(dense(), 10, {"format": "nf4", "skip": "k_proj"}),
    "mxfp4-experts": Case(models.gpt_oss_in_mxfp4, 4),
    "saved-experts": Case(W4A16_MIXTURE, 12),
    "adapter": Case(compressed("W4A16"), 8, engine={"enable_lora": True, "max_lora_rank": 8}, has_adapter=True),
}
VARIANTS = {
    "gptq-v2-mixed": Case(stored("gptq-v2-mixed"), 4),
    "calibrated": Case(models.calibrated, 8),
    "reordered-rows": Case(saved(models.falcon, "nf4"), 4),
    "conv1d": Case(saved(GPT_2, "nf4"), 8),
    "int8-experts": Case(models.int8_experts, 4),
    "gguf-experts": Case(gguf_mixture("mixtral", "Q8_0"), 2),
    "gguf-gpt-oss": Case(models.gpt_oss_in_gguf, 6),
    "gguf-deepseek": Case(stored("../gguf/deepseek2.gguf"), 16),
    "gguf-float-experts": Case(gguf_mixture("qwen3_moe", "F16"), 4, {"format": "Q8_0"}),
    "dense-experts": Case(dense("gpt_oss"), 9, {"format": "Q8_0", "include": "lm_head"}),
    "compiled": Case(MIXED, 11, engine={"enforce_eager": False}),
}
_DUMMY = {"load_format": "dummy"}
DUMMIES = {
    "dummy-like-its-config": Case(stored("awq"), 4, engine=_DUMMY),
    "dummy-in-a-format": Case(dense("mixtral"), 8, {"format": "Q8_0"}, _DUMMY),
}
REFUSALS = {
    "unknown-option": Case(dense(), 0, {"fromat": "nf4"}, refusal="fromat: expected no such option"),
    "unknown-layer": Case(dense(), 0, {"format": "nf4", "skip": "dwn_proj"}, refusal="none matches 'dwn_proj'"),
    "packed-already": Case(stored("awq"), 0, {"format": "nf4"}, refusal="_proj is awq already"),
    "unknown-scheme": Case(changed(stored("awq"), quantization={"quant_method": "hqq"}), refusal="quant_method.*hqq"),
    "offloading": Case(stored("awq"), engine={"cpu_offload_gb": 1}, refusal="cpu_offload_gb: expected 0"),
    "missing-part": Case(
        changed(dense(), tensors={f"{Q_PROJ}.weight": None}), refusal="0.self_attn.qkv_proj: expected all of its"
    ),
    "missing-norm": Case(changed(dense(), tensors={"model.norm.weight": None}), refusal="model.norm.weight: expected"),
    "stray-bias": Case(
        changed(models.fp8, tensors={f"{Q_PROJ}.bias": torch.ones(256)}), refusal="qkv_proj: expected no bias"
    ),
    "too-large": Case(changed(models.fp8, intermediate_size=256), refusal="_proj: expected weights of the config's"),
    "adapter-on-experts": Case(W4A16_MIXTURE, engine={"enable_lora": True}, refusal="experts take no adapter"),
}
ON_TWO_RANKS = {
    "tensor": Case(MIXED, 11, engine=TWO_RANKS),
    "tensor-ends": Case(NF4_WITH_ENDS, 10, engine=TWO_RANKS),
    "tensor-shared-kv": Case(compressed("W4A16", num_key_value_heads=1, attention_bias=True), 8, engine=TWO_RANKS),
    "tensor-dense": Case(dense(), 8, {"format": "nf4"}, TWO_RANKS),
    "tensor-experts": Case(W4A16_MIXTURE, 12, engine=TWO_RANKS),
    "tensor-interleaved-experts": Case(models.gpt_oss_in_mxfp4, 4, engine=TWO_RANKS),
    "expert-parallel": Case(W4A16_MIXTURE, 12, engine={**TWO_RANKS, "enable_expert_parallel": True}),
    "cut-act-order": Case(stored("gptq-act-order"), engine=TWO_RANKS, refusal="_proj: columns: expected cuts"),
    "cut-block": Case(
        saved(dense(), "w4a16", group_size=256), engine=TWO_RANKS, refusal="o_proj: columns: .* multiples of 256"
    ),
}
IN_TWO_STAGES = {
    "pipeline": Case(MIXED, 6, engine=TWO_STAGES, start_method="spawn"),
    "pipeline-experts": Case(W4A16_MIXTURE, 6, engine=TWO_STAGES),
}
_ITS_OWN = {"quantization": "compressed-tensors"}
ON_ITS_OWN_KERNELS = {
    f"export-{format}": Case(exported(dense(), format), engine=_ITS_OWN, rounds_inputs=format in ("w8a8", "fp8"))
    for format in ("w4a16", "w8a16", "w8a8", "fp8", "nvfp4")
} | {"export-calibrated": Case(models.calibrated, engine=_ITS_OWN)}
CASES = SCHEMES | VARIANTS | DUMMIES | REFUSALS | ON_TWO_RANKS | IN_TWO_STAGES | ON_ITS_OWN_KERNELS
