"""Every op in plain NumPy, sharing no code with the kernels. It is what they are tested against, and it is slow."""

from quantplan.reference import affine, dynamic, gated, gemm, gguf, microscaling, nf4, unary
from quantplan.reference.dispatch import evaluate

__all__ = ["affine", "dynamic", "evaluate", "gated", "gemm", "gguf", "microscaling", "nf4", "unary"]
