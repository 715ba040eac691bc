"""Every GGUF block format, by the name that llama.cpp gives it."""

from quantplan_kernels.weights import code_books, linear
from quantplan_kernels.weights.blocks import BlockFormat

GGUF_FORMATS = {
    name.upper(): value
    for module in (linear, code_books)
    for name, value in vars(module).items()
    if isinstance(value, BlockFormat)
}
