"""NVIDIA's ModelOpt, in FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

import torch

from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Scheme, Settings, expect
from quantplan.checkpoints.stored import FLOATS, Stored
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import MxLinear, PackedLinear, ScaledLinear

_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
_NVFP4 = "NVFP4", "W4A16_NVFP4"


class _Algorithm(Settings):
    quant_algo: str
    group_size: int | None = None


class ModelOpt(Scheme, _Algorithm):
    method = "modelopt"
    harmless = """
        config_groups exclude_modules kv_cache_deployment_supported kv_cache_quantized_layers kv_cache_schema_version
        quant_library
    """  # its `config_groups` only spell out `quant_algo`
    kv_cache_quant_algo: str | None = None
    quantized_layers: dict[str, _Algorithm] = {}  # noqa: RUF012

    def model_post_init(self, context: Any) -> None:
        is_mixed = self.quant_algo.upper() == "MIXED_PRECISION"
        for own in self.quantized_layers.values() if is_mixed else [self]:
            expect("quant_algo", own.quant_algo.upper(), *_FP8, *_NVFP4)
            if own.quant_algo.upper() in _NVFP4:
                expect("group_size", own.group_size or 16, 16)
        self._unused.update(["kv_cache_quant_algo"] if self.kv_cache_quant_algo else [])

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        beside = (repository.json("hf_quant_config.json") or {}).get("quantization")
        own = config["quantization_config"]
        return beside if isinstance(beside, dict) and beside.get("quant_algo") else own if "quant_algo" in own else None

    def layer(self, stored: Stored, name: str) -> PackedLinear:
        algorithm = self._algorithm(stored.prefix)
        if algorithm in _NVFP4:
            codes = stored.take("weight", (None, None), torch.uint8)
            scale = stored.take("weight_scale", (len(codes), ceil_div(2 * codes.shape[1], 16)), torch.float8_e4m3fn)
            stored.leave("input_scale")
            global_scale = stored.take("weight_scale_2", (), *FLOATS).float()
            return MxLinear.from_codes(codes, scale, global_scale, stored.bias(len(codes)), format="nvfp4")
        codes, is_static = stored.take("weight", (None, None), torch.float8_e4m3fn), algorithm == "FP8"
        return ScaledLinear.from_codes(
            codes,
            stored.take("weight_scale", () if is_static else (len(codes),), *FLOATS).float(),
            stored.bias(len(codes)),
            weight_kind="per_tensor" if is_static else "per_channel",
            activation_scale=stored.take("input_scale", (), *FLOATS) if is_static else None,
        )

    def _algorithm(self, prefix: str) -> str:
        """A mixed checkpoint names a layer, or the module that holds all its experts."""
        if self.quant_algo.upper() != "MIXED_PRECISION":
            return self.quant_algo.upper()
        while prefix := prefix.rpartition(".")[0]:
            if prefix in self.quantized_layers:
                return self.quantized_layers[prefix].quant_algo.upper()
        raise InvalidProblemError("expected floats, as quantized_layers does not name it")
