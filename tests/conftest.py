import os
import tempfile

import pytest

from tests.support.harness import DEVICES


def pytest_configure(config):
    """Keep compiled kernels out of the user's own cache. Workers inherit the folder, and so share it."""
    if "QUANTPLAN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="quantplan-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["QUANTPLAN_CACHE_DIR"] = folder.name


@pytest.fixture(params=DEVICES)
def device(request):
    """Each back end. One that this machine lacks is reported as skipped."""
    return request.param
