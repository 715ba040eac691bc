"""With `division="reciprocal"`, fake quantize and its gradient are torch's."""

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from tests.support.harness import assert_same_bits, run

TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.parametrize(("quantized", "q_min", "q_max"), [("s8", -128, 127), ("u8", 0, 15), ("i32", -1000, 40_000)])
@pytest.mark.parametrize("element", TORCH_TYPES)
def test_values_and_gradients(device, element, quantized, q_min, q_max, axis):
    rng, shape = np.random.default_rng(0), (12, 33, 48)
    x, dy = (samples.floats(rng, shape, element, specials=0) for _ in range(2))
    scale = samples.scales(rng, () if axis is None else shape[axis], "f32")
    zero_point = np.asarray(rng.integers(q_min, min(q_max, 127), scale.shape), np.int32)

    def to_torch(array):
        return torch.from_numpy(array.astype(np.float32)).to(TORCH_TYPES[element])

    leaf = to_torch(x).requires_grad_()
    if axis is None:
        y = torch.fake_quantize_per_tensor_affine(leaf, scale.item(), zero_point.item(), q_min, q_max)
    else:
        y = torch.fake_quantize_per_channel_affine(
            leaf, *map(torch.from_numpy, (scale, zero_point)), axis, q_min, q_max
        )
    y.backward(to_torch(dy))

    fields = {"kind": "per_tensor" if axis is None else "per_channel", "axis": axis, "element": element, "shape": shape}
    fields |= {"quantized": quantized, "q_min": q_min, "q_max": q_max, "division": "reciprocal"}
    inputs = {"input": x, "scale": scale, "zero_point": zero_point}
    forward = run(qp.FakeQuantizeDescriptor(**fields), device, **inputs)["output"]
    backward = run(qp.FakeQuantizeBackwardDescriptor(**fields), device, d_output=dy, **inputs)["d_input"]
    assert_same_bits(forward, y.detach().float().numpy().astype(dtype_of(element)))
    np.testing.assert_array_equal(backward.astype(np.float32), leaf.grad.float().numpy())  # torch's dy * 0 may be -0
