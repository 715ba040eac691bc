"""Random weights, for `--load-format dummy`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from quantplan.checkpoints.scheme import expect
from quantplan.runtime.errors import UnsupportedError
from quantplan.vllm.layers import Pending

Fields = Mapping[str, Any]
_RANGE = 1e-3  # as vLLM's own have


def fill(layers: Sequence[Pending], device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    for layer in layers:
        for shard in layer.shards.values():
            shard.dense().uniform_(-_RANGE, _RANGE, generator=generator)
            shard.mark(shard.like)
        layer.finish()


def options_like(config: Fields) -> Fields:
    """Return options that pack a model in the main format of a `quantization_config`, whatever layers it names."""
    expect("quant_method, with dummy weights and no format", method := config.get("quant_method"), *_LIKE)
    try:
        return _LIKE[str(method)](config)
    except (KeyError, StopIteration, TypeError) as error:
        raise UnsupportedError(f"quantization_config: with dummy weights, expected a format too: {error!r}") from None


def _integers(bits: int, group_size: int | None, symmetric: bool) -> Fields:
    granularity = {"group_size": group_size} if group_size and group_size > 0 else {"axis": 0}
    return {"format": f"w{bits}a16", "mode": "symmetric" if symmetric else "asymmetric", **granularity}


def _compressed_tensors(config: Fields) -> Fields:
    group = next(iter(config["config_groups"].values()))
    weights, blocks = group["weights"], {"weight_kind": "per_block"} if group["weights"].get("block_structure") else {}
    if weights["type"] == "float":
        formats = {(4, 16): "nvfp4", (4, 32): "mxfp4"}
        return (
            {"format": formats[4, weights["group_size"]]} if weights["num_bits"] == 4 else {"format": "fp8", **blocks}
        )
    if group.get("input_activations") and weights["num_bits"] == 8:
        return {"format": "w8a8"}
    return _integers(weights["num_bits"], weights.get("group_size"), weights.get("symmetric", True))


_LIKE: dict[str, Callable[[Fields], Fields]] = {
    "awq": lambda config: _integers(config["bits"], config.get("group_size"), not config.get("zero_point", True)),
    "bitsandbytes": lambda config: {"format": "w8a16" if config.get("load_in_8bit") else "nf4"},
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda config: {
        "format": "fp8",
        **({"weight_kind": "per_block"} if config.get("weight_block_size") else {}),
    },
    "gptq": lambda config: _integers(config["bits"], config.get("group_size"), config.get("sym", True)),
    "mxfp4": lambda config: {"format": "mxfp4", "skip": "*attn"},
    "quantplan": lambda config: {"format": config["format"], **config.get("fields", {})},
}
