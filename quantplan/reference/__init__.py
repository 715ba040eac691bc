"""Every op in plain NumPy, sharing no code with the kernels. It is what they are tested against, and it is slow."""

from importlib import import_module
from pkgutil import iter_modules

from quantplan.reference.dispatch import evaluate

__all__ = ["evaluate"]

for _module in iter_modules(__path__):  # each registers its family's rules
    import_module(f"{__name__}.{_module.name}")
