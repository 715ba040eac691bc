"""Which format each tensor of a model gets. The mixtures have llama.cpp's names, and make its choices."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import gguf

from quantplan.cli.quantize.exclusions import is_left_alone, is_q8_0_in_every_mixture
from quantplan.core.names import GgufBlockFormat
from quantplan.interop.gguf_files import FLOATS, GgufModel
from quantplan.runtime.errors import InvalidProblemError

FORMATS = [*(str(one) for one in GgufBlockFormat if one not in ("Q8_1", "Q8_K")), *FLOATS]  # that a file may have

_EMBEDDINGS = "token_embd.weight", "per_layer_token_embd.weight"
_NEED_IMPORTANCE = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"
_VALUE = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")
_FALLBACKS = {
    **{name: "IQ4_NL" for name in FORMATS if name.startswith("IQ")},
    **dict.fromkeys(["Q2_K", "Q3_K", "TQ1_0", "TQ2_0"], "Q4_0"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}


class _Place(NamedTuple):
    """Where a tensor stands among its like, and in what sort of model."""

    layer: int
    layers: int
    group: int  # the query heads that share a head of keys and values
    experts: int
    has_importance: bool

    def in_first(self, parts: int) -> bool:
        return self.layer < self.layers // parts

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth are, and every third between them."""
        return self.in_first(8) or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2


class _Mixture(NamedTuple):
    """What is `None` is `usual`."""

    usual: str
    value: Callable[[_Place], str | None] = lambda at: None
    down: Callable[[_Place], str | None] = lambda at: None
    attention_output: str | None = None
    embedding: str | None = None
    head: str = "Q6_K"


def _q6_k_if_favoured(at: _Place) -> str | None:
    return "Q6_K" if at.is_favoured else None


MIXTURES = {
    "Q2_K": _Mixture("Q2_K", lambda at: "Q4_K" if at.group >= 4 else "Q3_K", lambda at: "Q3_K", "Q3_K"),
    "Q3_K_M": _Mixture(
        "Q3_K", lambda at: "Q5_K" if at.layer < 2 else "Q4_K", lambda at: "Q5_K" if at.in_first(16) else "Q4_K", "Q4_K"
    ),
    "Q4_K_S": _Mixture(
        "Q4_K", lambda at: "Q5_K" if at.layer < 4 else None, lambda at: "Q5_K" if at.in_first(8) else None
    ),
    "Q4_K_M": _Mixture("Q4_K", _q6_k_if_favoured, _q6_k_if_favoured),
    "Q5_K_M": _Mixture("Q5_K", _q6_k_if_favoured, _q6_k_if_favoured),
    "Q6_K": _Mixture("Q6_K"),
    "IQ4_XS": _Mixture(
        "IQ4_XS",
        lambda at: "Q5_K" if at.group >= 4 else None,
        lambda at: "Q5_K" if at.in_first(8) and not at.has_importance else None,
    ),
    "IQ3_M": _Mixture(
        "IQ3_S",
        lambda at: "Q4_K",
        lambda at: "Q4_K" if at.in_first(8) or (at.experts == 8 and at.is_favoured) else None,
        "Q4_K",
    ),
    "IQ2_M": _Mixture(
        "IQ2_S",
        lambda at: "Q4_K" if max(at.group, at.experts) >= 4 else "IQ3_S",
        lambda at: "IQ3_S" if at.in_first(8) else None,
        attention_output="IQ3_S",
        embedding="IQ3_S",
        head="Q5_K",
    ),
}
CHOICES = [*MIXTURES, *(name for name in FORMATS if name not in MIXTURES)]


def file_type(choice: str) -> int:
    """What `general.file_type` calls it."""
    names = f"MOSTLY_{choice}", f"MOSTLY_{choice}_S", f"MOSTLY_{choice}_MOE", f"ALL_{choice}"
    return int(next(gguf.LlamaFileType[name] for name in names if name in gguf.LlamaFileType.__members__))


def choose_formats(
    model: GgufModel, choice: str, overrides: Sequence[tuple[re.Pattern[str], str]], has_importance: bool
) -> dict[str, str]:
    """For each matrix, in the order of the layers. The first override that matches a name counts."""
    names = sorted((name for name in model.tensors if _is_matrix(name, model)), key=_by_layer)
    if not names:
        raise InvalidProblemError(f"{model.paths[0]}: expected a model, got a file with no matrix of weights")
    for pattern, _ in overrides:
        if not any(map(pattern.search, names)):
            raise InvalidProblemError(f"--tensor-type: {pattern.pattern!r} matches no matrix that can be quantized")
    usual = _mixed(model, names, choice, has_importance) if choice in MIXTURES else dict.fromkeys(names, choice)
    wanted = {name: next((own for pattern, own in overrides if pattern.search(name)), usual[name]) for name in names}
    return {name: _fitting(format, model.tensors[name].shape[-1]) for name, format in wanted.items()}


def refuse_without_importance(formats: Mapping[str, str], known: Collection[str], file: object) -> None:
    """With no importance, the smallest formats give a useless model. None is gathered for the embedding or the head."""
    for name, format in formats.items():
        if format in _NEED_IMPORTANCE and name not in known and name not in (*_EMBEDDINGS, "output.weight"):
            lack = (
                f"and {file} has none for it: see --tensor-type"
                if file
                else "which --calibration or --importance gives"
            )
            raise InvalidProblemError(f"{name}: {format} needs an importance, {lack}")


def _is_matrix(name: str, model: GgufModel) -> bool:
    shape = model.tensors[name].shape
    has_rows = prod(shape[:-1]) > 1 and 0 not in shape
    return name.endswith("weight") and has_rows and not is_left_alone(name, model.architecture)


def _by_layer(name: str) -> tuple[int, str]:
    return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", name)) else -1, name


def _divides(format: str, width: int) -> bool:
    return format in FLOATS or width % GgufBlockFormat(format).block_size == 0


def _fitting(format: str, width: int) -> str:
    return next(one for one in (format, _FALLBACKS.get(format, "F16"), "F16") if _divides(one, width))


def _mixed(model: GgufModel, names: Sequence[str], choice: str, has_importance: bool) -> dict[str, str]:
    mixture, architecture = MIXTURES[choice], model.architecture

    def size(key: str, default: int = 0) -> int:
        """Where each layer has its own, the first's."""
        found = model.value(f"{architecture}.{key}", default)
        if type(first := found[0] if found and isinstance(found, list) else found) is not int:
            raise InvalidProblemError(f"{architecture}.{key}: expected a whole number, got {found!r}")
        return first

    heads, layers, experts = size("attention.head_count"), size("block_count"), size("expert_count")
    group = heads // kv_heads if (kv_heads := size("attention.head_count_kv", heads)) else 0
    is_70b = layers == 80 and (architecture in ("qwen2", "deci", "olmo") or (architecture == "llama" and group > 1))
    values, downs = [*filter(_VALUE.search, names)], [name for name in names if "ffn_down" in name]
    head = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"

    def format_of(name: str) -> str | None:
        if name == head:
            return mixture.head if _divides(mixture.usual, model.tensors[name].shape[-1]) else "Q8_0"
        if name in _EMBEDDINGS:
            return mixture.embedding
        if is_q8_0_in_every_mixture(name, architecture):
            return "Q8_0"
        if experts == 8 and (name in values or "attn_k.weight" in name):  # they are a small part of such a model
            return "Q4_K" if choice == "IQ2_M" else "Q8_0"
        if name in values:
            format = mixture.value(_Place(values.index(name), len(values), group, experts, has_importance))
            raised = is_70b and choice != "IQ2_M" and (format or mixture.usual) in ("Q3_K", "Q4_K")
            return "Q5_K" if raised else format
        if name in downs:
            layer = _by_layer(name)[0] if experts > 1 and choice != "IQ2_M" else downs.index(name)
            return mixture.down(_Place(layer, layers, group, experts, has_importance))
        if "attn_output.weight" in name:
            return "Q5_K" if experts == 8 and choice != "Q6_K" else mixture.attention_output
        return None

    return {name: format_of(name) or mixture.usual for name in names}
