"""The op families, a module each: descriptors, Args, plans, and the definition of each op."""

from importlib import import_module
from pkgutil import iter_modules

from quantplan.core.op import OPS


def load_families() -> dict[str, type]:
    """Import each module here, which defines its ops, and return their public classes by name."""
    for family in iter_modules(__path__, f"{__name__}."):
        import_module(family.name)
    return {kind.__name__: kind for op in OPS.values() for kind in (op.descriptor, op.args, op.plan)}
