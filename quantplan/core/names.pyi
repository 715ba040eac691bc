# Written by `make api`, from the source.
# fmt: off

from enum import Enum
from typing import Literal, Self, TypeAlias

from quantplan.core.vocabulary import Term

class UnaryKind(Term):
    """The elementwise functions, which `specs/unary.md` defines."""
    NEG = "neg"
    ABS = "abs"
    SIGN = "sign"
    STEP = "step"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    TRUNC = "trunc"
    FRAC = "frac"
    SQUARE = "square"
    CUBE = "cube"
    RECIPROCAL = "reciprocal"
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    CBRT = "cbrt"
    POWI = "powi"
    EXP = "exp"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG2 = "log2"
    LOG10 = "log10"
    LOG1P = "log1p"
    LOGIT = "logit"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ASINH = "asinh"
    ACOSH = "acosh"
    ATANH = "atanh"
    ERF = "erf"
    ERFC = "erfc"
    LGAMMA = "lgamma"
    RELU = "relu"
    RELU6 = "relu6"
    HARDTANH = "hardtanh"
    THRESHOLD = "threshold"
    LEAKY_RELU = "leaky_relu"
    HARDSHRINK = "hardshrink"
    SOFTSHRINK = "softshrink"
    HARDSIGMOID = "hardsigmoid"
    HARDSWISH = "hardswish"
    SIGMOID = "sigmoid"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    MISH = "mish"
    ELU = "elu"
    SELU = "selu"
    SOFTPLUS = "softplus"
    SOFTSIGN = "softsign"
    TANHSHRINK = "tanhshrink"
    def __new__(cls, value: str | Enum) -> Self: ...

UnaryKindLike: TypeAlias = UnaryKind | Literal[
    "neg", "abs", "sign", "step", "floor", "ceil", "round", "trunc", "frac", "square", "cube", "reciprocal", "sqrt",
    "rsqrt", "cbrt", "powi", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logit", "sin", "cos", "tan",
    "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "relu", "relu6",
    "hardtanh", "threshold", "leaky_relu", "hardshrink", "softshrink", "hardsigmoid", "hardswish", "sigmoid", "silu",
    "gelu", "gelu_tanh", "mish", "elu", "selu", "softplus", "softsign", "tanhshrink",
]

class GgufBlockFormat(Term):
    """llama.cpp's quantized types. `GgufBlockFormat(x)` also takes a `gguf.GGMLQuantizationType`."""
    IQ2_XXS = "IQ2_XXS"
    IQ2_XS = "IQ2_XS"
    IQ2_S = "IQ2_S"
    IQ3_XXS = "IQ3_XXS"
    IQ3_S = "IQ3_S"
    IQ1_S = "IQ1_S"
    IQ1_M = "IQ1_M"
    IQ4_NL = "IQ4_NL"
    IQ4_XS = "IQ4_XS"
    MXFP4 = "MXFP4"
    NVFP4 = "NVFP4"
    Q1_0 = "Q1_0"
    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q8_0 = "Q8_0"
    Q8_1 = "Q8_1"
    Q8_K = "Q8_K"
    Q2_K = "Q2_K"
    Q3_K = "Q3_K"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    TQ1_0 = "TQ1_0"
    TQ2_0 = "TQ2_0"
    def __new__(cls, value: str | Enum) -> Self: ...
    @property
    def block_size(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...

GgufFormatLike: TypeAlias = GgufBlockFormat | Enum | Literal[
    "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "Q1_0",
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q8_K", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0",
]
