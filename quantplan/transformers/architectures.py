"""What we know about the architectures of transformers. Each fact is a row of a table."""

from collections.abc import Callable
from typing import Any

from quantplan.runtime.errors import UnsupportedError

# By `model_type`, the ends of the names of layers that stay dense, as the model's own code writes to their weights.
WRITTEN_TO = {"rwkv": (".attention.output", ".feed_forward.value")}

# Subclasses of `nn.Linear` that compute just what it does.
PLAIN_LINEARS = "EsmFoldLinear", "FalconLinear"

_KINDS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh", "relu": "reglu"}
_PLAINLY_GATED = """
    Afmoe Aria AXK1 AXK2 Beam Cohere2Moe DeepseekOcr2Text DeepseekV2 DeepseekV3 DeepseekV32 Dots1 Dots3Note Ernie4_5_Moe
    Ernie4_5_VLMoeMoe ExaoneMoe FlexOlmo Flint Glm4Moe Glm4MoeLite Glm4vMoeText GlmMoeDsa GraniteMoe GraniteMoeHybrid
    GraniteMoeShared GraniteMoeSWA HunYuanMoEV1 HYV3 Inkling Jamba KimiLinear Kolibri1 Kolibri1_1 Laguna LaraMini
    LongcatFlash Mellum MiMoV2Flash MiniCPM5Moe MiniMax MiniMaxM2 Mistral4 MistralLarge4Text Mixtral Olmoe Phimoe
    Qwen2Moe Qwen3_5Moe Qwen3Moe Qwen3Next Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen4ExpText
    Qwen4MoeText SolarOpen UnlimitedOcrText Zaya
"""


def _plainly_gated(experts: Any, field: str = "hidden_act") -> dict[str, Any]:
    if (name := getattr(experts.config, field)) not in _KINDS:
        raise UnsupportedError(f"{field}: expected one of {', '.join(_KINDS)} for packed experts, got {name!r}")
    return {"kind": _KINDS[name], "gate": "first"}


def _llama_4(experts: Any) -> dict[str, Any]:
    if (name := type(experts.act_fn).__name__) not in ("SiLU", "SiLUActivation"):  # it keeps no config
        raise UnsupportedError(f"hidden_act: expected silu for packed experts, got {name}")
    return {"kind": "swiglu", "gate": "first"}


def _nemotron_h(experts: Any) -> dict[str, Any]:
    if (name := experts.config.mlp_hidden_act) != "relu2":
        raise UnsupportedError(f"mlp_hidden_act: expected relu2 for packed experts, got {name!r}")
    return {"kind": name}


# By the class that holds a layer's experts, the keywords of the `PackedExperts` that computes what it does.
GATING: dict[str, Callable[[Any], dict[str, Any]]] = {
    **{f"{stem}Experts": _plainly_gated for stem in _PLAINLY_GATED.split()},
    "Gemma4TextExperts": lambda dense: (
        _plainly_gated(dense, "hidden_activation") | {"top_k": dense.config.top_k_experts}
    ),
    "DeepseekV4Experts": lambda dense: _plainly_gated(dense) | {"limit": dense.limit},
    **dict.fromkeys(
        ["Glm5NextTextExperts", "HYV4Experts", "HYV4VLExperts"],
        lambda dense: {"kind": "swiglu", "gate": "first", "limit": dense.swiglu_limit},
    ),
    "Lfm2MoeExperts": lambda dense: {"kind": "swiglu", "gate": "first"},
    "Llama4TextExperts": _llama_4,
    "MiniMaxM3VLExperts": lambda dense: {
        "kind": "swiglu_clamped",
        "gate": "first",
        "alpha": dense.swiglu_alpha,
        "limit": dense.swiglu_limit,
    },
    "NemotronHExperts": _nemotron_h,
    "GptOssExperts": lambda dense: {
        "kind": "swiglu_clamped",
        "gate": "even",
        "alpha": dense.alpha,
        "limit": dense.limit,
    },
}

# The classes of experts that are given every token for every expert, times its routing weight. Their weights have a
# column for each output feature.
PREROUTED = ("Llama4TextExperts",)

# The `model_type`s whose experts transformers replaces by linear layers when it opens compressed-tensors.
SPLIT_FOR_COMPRESSED_TENSORS = ("llama4_text",)
