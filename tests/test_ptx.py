import re

import pytest

from tests.ptx import checked_ptx
from tests.test_affine import KERNELS, kernel_problem


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("case", KERNELS)
def test_affine_kernels(case, sm):
    (text,) = checked_ptx(*kernel_problem(**case), sm)
    converts = "fp8" in case["quantized"] and "Backward" not in case["op"]
    from_f64 = case["element"] == "f64" and case["op"] == "Quantize"
    assert bool(re.search(r"e\dm\dx2", text)) == (converts and sm == 90 and not from_f64)
    assert not re.search(r"\bmul\.f(32|64)", text), "a product without `.rn` may be fused"
