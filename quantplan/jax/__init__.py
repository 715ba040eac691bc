"""The functions of `quantplan.functional` on JAX arrays, for `jit`, `grad` and `vmap`. They take no `out`."""

from quantplan import functional
from quantplan.functional import *  # noqa: F403  # the types of the results, and the signatures that editors show
from quantplan.jax.functions import adapted

__all__ = functional.__all__

globals().update({name: adapted(getattr(functional, name)) for name in __all__ if name.islower()})
