"""Quantization kernels behind a plan API: describe a problem, `select` a plan, `run` it on your own memory."""

from quantplan import functional
from quantplan.core.catalogue import list_skus
from quantplan.core.moved import keep_old_names
from quantplan.core.operands import Operand
from quantplan.core.plan import Plan, read_descriptor, select
from quantplan.core.selection import Cost
from quantplan.core.sku import KernelSku, PlanPreference, PrecisionGuarantee
from quantplan.core.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory, QuantizeKind
from quantplan.interop.elements import ElementKind
from quantplan.interop.tensor_ref import TensorRef
from quantplan.ops import affine, dynamic, gated, gemm, gguf, microscaling, nf4, unary
from quantplan.ops.affine import *
from quantplan.ops.dynamic import *
from quantplan.ops.gated import *
from quantplan.ops.gemm import *
from quantplan.ops.gguf import *
from quantplan.ops.microscaling import *
from quantplan.ops.nf4 import *
from quantplan.ops.unary import *
from quantplan.runtime.errors import (
    BufferTooSmallError,
    DriverError,
    InvalidProblemError,
    MisalignedOperandError,
    QuantPlanError,
    UnsupportedError,
    WorkspaceTooSmallError,
)

keep_old_names()

__version__ = "0.1.0"

__all__ = [
    "ArchSku",
    "BackendKind",
    "BufferTooSmallError",
    "Cost",
    "DriverError",
    "ElementKind",
    "InvalidProblemError",
    "KernelSku",
    "MathPrecision",
    "MisalignedOperandError",
    "OpCategory",
    "Operand",
    "Plan",
    "PlanPreference",
    "PrecisionGuarantee",
    "QuantPlanError",
    "QuantizeKind",
    "TensorRef",
    "UnsupportedError",
    "WorkspaceTooSmallError",
    "functional",
    "list_skus",
    "read_descriptor",
    "select",
]
__all__ += affine.__all__
__all__ += dynamic.__all__
__all__ += gated.__all__
__all__ += gemm.__all__
__all__ += gguf.__all__
__all__ += microscaling.__all__
__all__ += nf4.__all__
__all__ += unary.__all__
