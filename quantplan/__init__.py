"""Quantization kernels behind a plan API: describe a problem, `select` a plan, `run` it on your own memory."""

from quantplan.elements import ElementKind
from quantplan.errors import (
    BufferTooSmallError,
    DriverError,
    InvalidProblemError,
    MisalignedOperandError,
    QuantPlanError,
    UnsupportedError,
    WorkspaceTooSmallError,
)
from quantplan.operands import Operand
from quantplan.ops.affine import (
    DequantizeArgs,
    DequantizeBackwardArgs,
    DequantizeBackwardDescriptor,
    DequantizeBackwardPlan,
    DequantizeDescriptor,
    DequantizePlan,
    FakeQuantizeArgs,
    FakeQuantizeBackwardArgs,
    FakeQuantizeBackwardDescriptor,
    FakeQuantizeBackwardPlan,
    FakeQuantizeDescriptor,
    FakeQuantizePlan,
    QuantizeArgs,
    QuantizeBackwardArgs,
    QuantizeBackwardDescriptor,
    QuantizeBackwardPlan,
    QuantizeDescriptor,
    QuantizePlan,
)
from quantplan.plan import Plan, select
from quantplan.selection import Cost
from quantplan.sku import KernelSku, PlanPreference, PrecisionGuarantee
from quantplan.tensor_ref import TensorRef
from quantplan.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory, QuantizeKind

__version__ = "0.1.0"

__all__ = [
    "ArchSku",
    "BackendKind",
    "BufferTooSmallError",
    "Cost",
    "DequantizeArgs",
    "DequantizeBackwardArgs",
    "DequantizeBackwardDescriptor",
    "DequantizeBackwardPlan",
    "DequantizeDescriptor",
    "DequantizePlan",
    "DriverError",
    "ElementKind",
    "FakeQuantizeArgs",
    "FakeQuantizeBackwardArgs",
    "FakeQuantizeBackwardDescriptor",
    "FakeQuantizeBackwardPlan",
    "FakeQuantizeDescriptor",
    "FakeQuantizePlan",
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
    "QuantizeArgs",
    "QuantizeBackwardArgs",
    "QuantizeBackwardDescriptor",
    "QuantizeBackwardPlan",
    "QuantizeDescriptor",
    "QuantizeKind",
    "QuantizePlan",
    "TensorRef",
    "UnsupportedError",
    "WorkspaceTooSmallError",
    "select",
]
