"""Every weight format that a module of this package holds, by name."""

from importlib import import_module
from pkgutil import iter_modules

from quantplan_kernels.formats import weights
from quantplan_kernels.formats.weights.format import WeightFormat

WEIGHT_FORMATS = {
    value.name: value
    for module in iter_modules(weights.__path__, f"{weights.__name__}.")
    for value in vars(import_module(module.name)).values()
    if isinstance(value, WeightFormat)
}
