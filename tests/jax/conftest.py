import os

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU


@pytest.fixture
def device(device):
    """JAX's arrays go there by default."""
    try:
        found = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs JAX's CUDA plugin")
    with jax.default_device(found):
        yield device
