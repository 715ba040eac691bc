import os
import tempfile

import pytest

from tests.support.harness import HAS_GPU


def pytest_configure(config):
    """Keep compiled kernels out of the user's own cache. Workers inherit the folder, and so share it."""
    if "QUANTPLAN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="quantplan-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["QUANTPLAN_CACHE_DIR"] = folder.name


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    """Each back end that this machine has."""
    return request.param
