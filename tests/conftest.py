import gc
import os
import tempfile

import pytest

from tests.support.harness import DEVICES


def pytest_configure(config):
    """Workers inherit the environment. So they share a cache that is not the user's, and their idle threads sleep."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if "QUANTPLAN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="quantplan-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["QUANTPLAN_CACHE_DIR"] = folder.name
    gc.set_threshold(50_000)  # compilers make so many objects that collecting them would take a sixth of the time


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(params=DEVICES)
def device(request):
    """Each back end. One that this machine lacks is reported as skipped."""
    return request.param
