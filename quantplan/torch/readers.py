"""From one layer's tensors in another tool's checkpoint to a packed layer. Only bits move: no weight is decoded.

A reader takes a mapping of tensors, reads those that start with `prefix`, and gives a layer on their device.
"""

from quantplan.checkpoints.awq import read_awq
from quantplan.checkpoints.bitsandbytes import read_bitsandbytes
from quantplan.checkpoints.compressed_tensors import read_compressed_tensors
from quantplan.checkpoints.fp8 import read_fp8
from quantplan.checkpoints.gguf.reader import read_gguf
from quantplan.checkpoints.gptq import read_gptq

__all__ = ["read_awq", "read_bitsandbytes", "read_compressed_tensors", "read_fp8", "read_gguf", "read_gptq"]
