"""A function for JAX, from the signature of its namesake in `quantplan.functional` and from its op."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from quantplan.core.op import OPS
from quantplan.jax.calls import call
from quantplan.runtime.errors import InvalidProblemError


def adapted(original: Callable[..., Any]) -> Callable[..., Any]:
    """A named tuple holds the op's results in their order, as `out` does."""
    op = next(one for one in OPS.values() if one.name == original.__name__)
    assert op.function
    parameters, inputs, results = signature(original), op.function.inputs, op.function.results

    @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*positional: Any, **keywords: Any) -> Any:
        given = parameters.bind(*positional, **keywords).arguments
        if given.pop("out", None) is not None:
            raise InvalidProblemError("out: expected None, as JAX's arrays cannot be written to")
        operands, preference = {name: given.pop(name, None) for name in inputs}, given.pop("preference", None)
        done = operands | call(op, operands, given.pop("fields", {}) | given, preference)
        return parameters.return_annotation(*map(done.get, results)) if len(results) > 1 else done[results[0]]

    function.__module__ = "quantplan.jax"  # where pickle looks for it
    return function
