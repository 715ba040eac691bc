"""NumPy's arrays on a GPU, for callers that have no framework."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from quantplan.runtime import driver


@contextmanager
def copy_on(device: str, content: np.ndarray[Any, Any], read_back: bool = True) -> Iterator[int]:
    """Yields the address of a copy of a dense array, and may bring the array up to date on the way out."""
    if device == "cpu":
        yield content.ctypes.data
        return
    with driver.on_gpu(int(device.partition(":")[2] or 0)):
        address = driver.call("cuMemAlloc", max(content.nbytes, 1))  # no more, so that compute-sanitizer sees overruns
        try:
            driver.call("cuMemcpyHtoD", address, content.ctypes.data, content.nbytes)
            yield int(address)
            if read_back:
                driver.call("cuMemcpyDtoH", content.ctypes.data, address, content.nbytes)
        finally:
            driver.call("cuMemFree", address)
