import re

import pytest

from tests.ops import test_dynamic, test_gated_quantize, test_microscaling
from tests.ops.test_affine import KERNELS, kernel_problem
from tests.support.ptx import checked_ptx, on_alternate_architectures


@pytest.mark.parametrize(("case", "sm"), on_alternate_architectures(KERNELS))
def test_affine_kernels(case, sm):
    (text,) = checked_ptx(*kernel_problem(**case), sm)
    converts = "fp8" in case["quantized"] and "Backward" not in case["op"]
    from_f64 = case["element"] == "f64" and case["op"] == "Quantize"
    assert bool(re.search(r"e\dm\dx2", text)) == (converts and sm == 90 and not from_f64)
    assert not re.search(r"\bmul\.f(32|64)", text), "a product without `.rn` may be fused"


@pytest.mark.parametrize(("case", "sm"), on_alternate_architectures(test_dynamic.KERNELS))
def test_kernels_that_compute_scales(case, sm):
    texts = checked_ptx(*test_dynamic.kernel_problem("cuda", **case), sm)
    assert len(texts) == (2 + (case["op"] == "DynamicQuantize") if "split" in case["problem"] else 1)


@pytest.mark.parametrize("problem", ["columns", "sweep"])
def test_a_vector_that_makes_one_byte_of_codes_is_still_loaded_whole(problem):
    checked_ptx(*test_gated_quantize.kernel_problem("cuda", problem, **test_gated_quantize.ONE_BYTE_VECTORS), 80)


@pytest.mark.parametrize(("case", "sm"), on_alternate_architectures(test_gated_quantize.KERNELS))
def test_gated_quantize_kernels(case, sm):
    checked_ptx(*test_gated_quantize.kernel_problem("cuda", **case), sm)


@pytest.mark.parametrize(("case", "sm"), on_alternate_architectures(test_microscaling.KERNELS))
def test_microscaling_kernels(case, sm):
    for op in ("Quantize", "Dequantize"):
        checked_ptx(test_microscaling.describe(op, case["format"], case["element"], (99, case["width"])), None, sm)
