# Written by `make api`, from the source.
# fmt: off

from quantplan import (
    functional,
)
from quantplan.core.catalogue import (
    list_skus,
)
from quantplan.core.names import (
    GgufBlockFormat, UnaryKind,
)
from quantplan.core.operands import (
    Operand,
)
from quantplan.core.plan import (
    Plan, read_descriptor, select,
)
from quantplan.core.selection import (
    Cost,
)
from quantplan.core.sku import (
    KernelSku, PlanPreference, PrecisionGuarantee,
)
from quantplan.core.vocabulary import (
    ArchSku, BackendKind, MathPrecision, OpCategory, QuantizeKind,
)
from quantplan.interop.elements import (
    ElementKind,
)
from quantplan.interop.tensor_ref import (
    TensorRef,
)
from quantplan.ops.affine import (
    DequantizeArgs, DequantizeBackwardArgs, DequantizeBackwardDescriptor, DequantizeBackwardPlan, DequantizeDescriptor,
    DequantizePlan, FakeQuantizeArgs, FakeQuantizeBackwardArgs, FakeQuantizeBackwardDescriptor,
    FakeQuantizeBackwardPlan, FakeQuantizeDescriptor, FakeQuantizePlan, QuantizeArgs, QuantizeBackwardArgs,
    QuantizeBackwardDescriptor, QuantizeBackwardPlan, QuantizeDescriptor, QuantizePlan,
)
from quantplan.ops.dynamic import (
    ComputeScaleArgs, ComputeScaleDescriptor, ComputeScalePlan, DynamicQuantizeArgs, DynamicQuantizeDescriptor,
    DynamicQuantizePlan, GatedQuantizeArgs, GatedQuantizeDescriptor, GatedQuantizePlan,
)
from quantplan.ops.gated import (
    GatedActivationArgs, GatedActivationBackwardArgs, GatedActivationBackwardDescriptor, GatedActivationBackwardPlan,
    GatedActivationDescriptor, GatedActivationKind, GatedActivationPlan,
)
from quantplan.ops.gemm import (
    GgufGemmArgs, GgufGemmDescriptor, GgufGemmPlan, Nf4GemmArgs, Nf4GemmDescriptor, Nf4GemmPlan,
)
from quantplan.ops.gguf import (
    GgufDequantizeArgs, GgufDequantizeDescriptor, GgufDequantizePlan, GgufQuantizeArgs, GgufQuantizeDescriptor,
    GgufQuantizePlan,
)
from quantplan.ops.gptq import (
    GptqArgs, GptqDescriptor, GptqPlan,
)
from quantplan.ops.learnable import (
    LearnableFakeQuantizeBackwardArgs, LearnableFakeQuantizeBackwardDescriptor, LearnableFakeQuantizeBackwardPlan,
)
from quantplan.ops.microscaling import (
    MxDequantizeArgs, MxDequantizeDescriptor, MxDequantizePlan, MxFakeQuantizeArgs, MxFakeQuantizeDescriptor,
    MxFakeQuantizePlan, MxQuantizeArgs, MxQuantizeDescriptor, MxQuantizePlan,
)
from quantplan.ops.nf4 import (
    Nf4DequantizeArgs, Nf4DequantizeDescriptor, Nf4DequantizePlan, Nf4QuantizeArgs, Nf4QuantizeDescriptor,
    Nf4QuantizePlan,
)
from quantplan.ops.normalization import (
    RmsNormQuantizeArgs, RmsNormQuantizeDescriptor, RmsNormQuantizePlan,
)
from quantplan.ops.quantized_gemm import (
    AffineGemmArgs, AffineGemmDescriptor, AffineGemmPlan, MxGemmArgs, MxGemmDescriptor, MxGemmPlan,
)
from quantplan.ops.scaled_gemm import (
    ScaledGemmArgs, ScaledGemmDescriptor, ScaledGemmPlan,
)
from quantplan.ops.unary import (
    UnaryArgs, UnaryBackwardArgs, UnaryBackwardDescriptor, UnaryBackwardPlan, UnaryDescriptor, UnaryPlan,
)
from quantplan.runtime.errors import (
    BufferTooSmallError, DriverError, InvalidProblemError, MisalignedOperandError, QuantPlanError, UnsupportedError,
    WorkspaceTooSmallError,
)

__version__: str
__all__ = [
    "AffineGemmArgs", "AffineGemmDescriptor", "AffineGemmPlan", "ArchSku", "BackendKind", "BufferTooSmallError",
    "ComputeScaleArgs", "ComputeScaleDescriptor", "ComputeScalePlan", "Cost", "DequantizeArgs",
    "DequantizeBackwardArgs", "DequantizeBackwardDescriptor", "DequantizeBackwardPlan", "DequantizeDescriptor",
    "DequantizePlan", "DriverError", "DynamicQuantizeArgs", "DynamicQuantizeDescriptor", "DynamicQuantizePlan",
    "ElementKind", "FakeQuantizeArgs", "FakeQuantizeBackwardArgs", "FakeQuantizeBackwardDescriptor",
    "FakeQuantizeBackwardPlan", "FakeQuantizeDescriptor", "FakeQuantizePlan", "GatedActivationArgs",
    "GatedActivationBackwardArgs", "GatedActivationBackwardDescriptor", "GatedActivationBackwardPlan",
    "GatedActivationDescriptor", "GatedActivationKind", "GatedActivationPlan", "GatedQuantizeArgs",
    "GatedQuantizeDescriptor", "GatedQuantizePlan", "GgufBlockFormat", "GgufDequantizeArgs", "GgufDequantizeDescriptor",
    "GgufDequantizePlan", "GgufGemmArgs", "GgufGemmDescriptor", "GgufGemmPlan", "GgufQuantizeArgs",
    "GgufQuantizeDescriptor", "GgufQuantizePlan", "GptqArgs", "GptqDescriptor", "GptqPlan", "InvalidProblemError",
    "KernelSku", "LearnableFakeQuantizeBackwardArgs", "LearnableFakeQuantizeBackwardDescriptor",
    "LearnableFakeQuantizeBackwardPlan", "MathPrecision", "MisalignedOperandError", "MxDequantizeArgs",
    "MxDequantizeDescriptor", "MxDequantizePlan", "MxFakeQuantizeArgs", "MxFakeQuantizeDescriptor",
    "MxFakeQuantizePlan", "MxGemmArgs", "MxGemmDescriptor", "MxGemmPlan", "MxQuantizeArgs", "MxQuantizeDescriptor",
    "MxQuantizePlan", "Nf4DequantizeArgs", "Nf4DequantizeDescriptor", "Nf4DequantizePlan", "Nf4GemmArgs",
    "Nf4GemmDescriptor", "Nf4GemmPlan", "Nf4QuantizeArgs", "Nf4QuantizeDescriptor", "Nf4QuantizePlan", "OpCategory",
    "Operand", "Plan", "PlanPreference", "PrecisionGuarantee", "QuantPlanError", "QuantizeArgs", "QuantizeBackwardArgs",
    "QuantizeBackwardDescriptor", "QuantizeBackwardPlan", "QuantizeDescriptor", "QuantizeKind", "QuantizePlan",
    "RmsNormQuantizeArgs", "RmsNormQuantizeDescriptor", "RmsNormQuantizePlan", "ScaledGemmArgs", "ScaledGemmDescriptor",
    "ScaledGemmPlan", "TensorRef", "UnaryArgs", "UnaryBackwardArgs", "UnaryBackwardDescriptor", "UnaryBackwardPlan",
    "UnaryDescriptor", "UnaryKind", "UnaryPlan", "UnsupportedError", "WorkspaceTooSmallError", "functional",
    "list_skus", "read_descriptor", "select",
]
