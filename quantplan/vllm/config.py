"""The `QuantizationConfig` that vLLM knows us by. The loader, and not this, learns each layer's format."""

from importlib import import_module
from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from quantplan.vllm.engine import METHOD


@register_quantization_config(METHOD)
class QuantplanQuantization(QuantizationConfig):
    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """Many models make their embeddings with no config, so the loader takes all of those over itself."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from quantplan.vllm.experts import PackedMoEMethod
        from quantplan.vllm.linear import PackedLinearMethod

        if isinstance(layer, RoutedExperts):
            return PackedMoEMethod(layer.moe_config)
        return PackedLinearMethod() if isinstance(layer, LinearBase) else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A new process learns that we were asked for by being sent this, and then needs the loader registered."""
        import_module("quantplan.vllm.loader")
        self.__dict__.update(state)
