"""Every weight format that a module of this package holds, alone or in a tuple, by name."""

from importlib import import_module
from pkgutil import iter_modules

from quantplan_kernels.formats import weights
from quantplan_kernels.formats.weights.format import WeightFormat

WEIGHT_FORMATS = {
    format.name: format
    for module in iter_modules(weights.__path__, f"{weights.__name__}.")
    for value in vars(import_module(module.name)).values()
    for format in (value if isinstance(value, tuple) else [value])
    if isinstance(format, WeightFormat)
}
