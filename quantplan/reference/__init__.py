"""Every op in plain NumPy, sharing no code with the kernels. It is what they are tested against, and it is slow."""

from quantplan.reference import affine, gated, gguf, nf4, unary
from quantplan.reference.dispatch import evaluate

__all__ = ["affine", "evaluate", "gated", "gguf", "nf4", "unary"]
