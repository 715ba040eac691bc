"""NumPy arrays into each framework that this machine has, and back."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support.harness import HAS_GPU


def to_torch(array, device="cpu"):
    integers = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return integers.to(device).view(getattr(torch, array.dtype.name))


def to_numpy(array):
    if not isinstance(array, torch.Tensor):
        return array if isinstance(array, np.ndarray) else array.get()
    dtype = np.dtype(str(array.dtype).removeprefix("torch."))
    return array.detach().cpu().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


class OnlyDlpack:
    """An array of a library that is known only by DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def _on_gpu(convert):
    return convert if HAS_GPU else pytest.skip("needs a GPU")


FRAMEWORKS = {
    "numpy": lambda: np.asarray,
    "torch-cpu": lambda: to_torch,
    "torch-cuda": lambda: _on_gpu(partial(to_torch, device="cuda")),
    "cupy-cuda": lambda: _on_gpu(pytest.importorskip("cupy").asarray),
}
