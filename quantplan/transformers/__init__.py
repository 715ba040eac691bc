"""Quantized language models for transformers, whose weights stay packed. Importing this registers `QuantplanConfig`."""

from quantplan.torch.readers import (
    read_awq,
    read_bitsandbytes,
    read_compressed_tensors,
    read_fp8,
    read_gguf,
    read_gptq,
)
from quantplan.transformers.calibrating import calibrate
from quantplan.transformers.comparing import Comparison, compare
from quantplan.transformers.config import QuantplanConfig
from quantplan.transformers.exporting import export
from quantplan.transformers.loading import load
from quantplan.transformers.merging import merge
from quantplan.transformers.quantizer import register

__all__ = [
    "Comparison",
    "QuantplanConfig",
    "calibrate",
    "compare",
    "export",
    "load",
    "merge",
    "read_awq",
    "read_bitsandbytes",
    "read_compressed_tensors",
    "read_fp8",
    "read_gguf",
    "read_gptq",
]

register()
