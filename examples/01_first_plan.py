"""Describe a problem, select a plan, and run it on your own arrays: here, a matrix to int8 and back."""

import numpy as np

import quantplan as qp


def allocate(plan: qp.Plan, name: str, dtype: type) -> np.ndarray:
    return np.empty(plan.operands[name].shape, dtype)


weight = np.random.default_rng(0).normal(size=(1024, 4096)).astype(np.float32)
rows = {"kind": "per_channel", "axis": 0, "element": weight.dtype, "shape": weight.shape, "quantized": "s8"}

encoder = qp.select(qp.DynamicQuantizeDescriptor(**rows), device=weight.device)
codes, scale = allocate(encoder, "output", np.int8), allocate(encoder, "scale", np.float32)
encoder.run(qp.DynamicQuantizeArgs(input=weight, scale=scale, output=codes))

decoder = qp.select(qp.DequantizeDescriptor(**rows), device=weight.device)
restored = allocate(decoder, "output", np.float32)
decoder.run(qp.DequantizeArgs(input=codes, scale=scale, output=restored))

print(encoder.explain())
print(f"\nThe same bits on every back end: {encoder.precision_guarantee.bit_exact_across_backends}")
print(f"{weight.nbytes:,} bytes became {codes.nbytes + scale.nbytes:,}.")
print(f"The largest error is {np.abs((restored - weight) / scale[:, None]).max():.3f} of a step.")

try:
    decoder.can_implement(qp.DequantizeArgs(input=codes, scale=scale[:10], output=restored))
except qp.InvalidProblemError as error:
    print(f"A wrong argument is refused before anything is written: {error}")

try:
    on_gpu = qp.select(encoder.descriptor, device="cuda")
except qp.UnsupportedError as error:
    print(f"\nNot run on a GPU: {error}\nOn an H100 the choice would be:")
    print(qp.select(encoder.descriptor, device="sm_90").explain())
else:
    from numba import cuda

    gpu_codes, gpu_scale = cuda.device_array_like(codes), cuda.device_array_like(scale)
    gpu_weight = cuda.to_device(weight)
    on_gpu.run(qp.DynamicQuantizeArgs(input=gpu_weight, scale=gpu_scale, output=gpu_codes))
    print(f"\n{on_gpu.explain()}")
    print(f"The GPU's codes equal the CPU's: {np.array_equal(gpu_codes.copy_to_host(), codes)}")
