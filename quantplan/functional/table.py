"""Each plan as a `Function`."""

from quantplan.functional import fields
from quantplan.functional.calls import Function
from quantplan.ops import affine, dynamic, gated, gemm, gguf, microscaling, nf4, unary

QUANTIZE = Function(affine.QuantizeDescriptor, fields.of_scaled_floats)
DEQUANTIZE = Function(affine.DequantizeDescriptor, fields.of_codes)
FAKE_QUANTIZE = Function(affine.FakeQuantizeDescriptor, fields.of_scaled_floats)
FAKE_QUANTIZE_BACKWARD = Function(affine.FakeQuantizeBackwardDescriptor, fields.of_scaled_floats)
COMPUTE_SCALE = Function(dynamic.ComputeScaleDescriptor, fields.of_scaled_floats)
DYNAMIC_QUANTIZE = Function(dynamic.DynamicQuantizeDescriptor, fields.of_scaled_floats)
GATED_QUANTIZE = Function(dynamic.GatedQuantizeDescriptor, fields.of_scaled_floats)
MX_QUANTIZE = Function(microscaling.MxQuantizeDescriptor, fields.of_floats)
MX_DEQUANTIZE = Function(microscaling.MxDequantizeDescriptor, fields.of_mx_codes)
UNARY = Function(unary.UnaryDescriptor, fields.of_floats)
UNARY_BACKWARD = Function(unary.UnaryBackwardDescriptor, fields.of_floats)
GATED_ACTIVATION = Function(gated.GatedActivationDescriptor, fields.of_floats)
GATED_ACTIVATION_BACKWARD = Function(gated.GatedActivationBackwardDescriptor, fields.of_floats)
NF4_QUANTIZE = Function(nf4.Nf4QuantizeDescriptor, fields.of_floats)
NF4_DEQUANTIZE = Function(nf4.Nf4DequantizeDescriptor, fields.of_nf4_codes)
NF4_GEMM = Function(gemm.Nf4GemmDescriptor, fields.of_activation)
GGUF_DEQUANTIZE = Function(gguf.GgufDequantizeDescriptor, fields.of_gguf_blocks)
GGUF_GEMM = Function(gemm.GgufGemmDescriptor, fields.of_activation)
