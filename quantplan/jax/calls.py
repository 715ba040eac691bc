"""One call of an op, with its `Gradient` in JAX's terms."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from quantplan.core.op import Backward, Fields, Gradient, Like, Op
from quantplan.core.operands import Operand
from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import frugal
from quantplan.interop.allocation import saturated
from quantplan.interop.elements import FLOATS, ElementKind
from quantplan.jax import primitive
from quantplan.jax.fitting import Arrays, arrays_among, fitted, number_words, whole
from quantplan.jax.handler import Problem

_ALL_CONSTANTS = Gradient(lambda backward: {})


def call(op: Op, given: Mapping[str, Any], fields: Fields, preference: PlanPreference | None = None) -> Arrays:
    """The results by name. Whatever is wrong with the operands is raised here, and so while JAX traces."""
    assert op.function
    arrays, preference = whole(arrays_among(op.function, given)), frugal(preference)
    given = {name: arrays.get(name, given.get(name)) for name in op.function.inputs}
    likes: Any = [*map(Like.of, given.values())]
    desc = op.descriptor(**op.function.infer(fields, *likes))
    operands = op.operands(desc)
    results = op.results(operands, likes[0])
    numbers = {name: value for name, value in given.items() if name not in arrays}
    problem = Problem(
        desc, preference, (*(name for name in operands if name in arrays),), number_words(op, operands, given)
    )

    def forward(arrays: Arrays) -> Arrays:
        done = primitive.run(problem, {name: fitted(name, arrays[name], operands[name]) for name in problem.arrays})
        return {name: done[name].reshape(result.shape) for name, result in results.items()}

    gradient, first = op.function.gradient or _ALL_CONSTANTS, op.function.inputs[0]
    if (result := gradient.result or op.function.results[0]) not in results:
        return forward(jax.lax.stop_gradient(arrays))
    if not op.function.gradient:  # but a scale's is missed where the result may well be on the way to a loss
        decodes = any(one.element in FLOATS and one._rules.holds == "data" for one in results.values())
        watched = [name for name in arrays if decodes and _is_scale(operands.get(name))]
        arrays = {name: one if name in watched else jax.lax.stop_gradient(one) for name, one in arrays.items()}
    differentiable = jax.custom_vjp(forward)

    def save(primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, Any]:
        values = {name: one.value for name, one in primals.items()}
        done = differentiable(values)
        saved = {name: one for name, one in (values | done).items() if name in gradient.saves(fields, given)}
        return done, (saved, {name: None for name, one in primals.items() if one.perturbed})

    def derive(kept: Any, cotangents: Arrays) -> tuple[dict[str, Any]]:
        (saved, wanted), dy = kept, cotangents[result]
        if isinstance(dy, SymbolicZero):
            return (dict.fromkeys(types),)
        saved = {name: numbers[name] for name in gradient.saves(fields, given) if name in numbers} | saved
        shapes = {first: types[first].shape}
        found = gradient.of(Backward(dy, saved, fields, shapes, wanted, inner, *_HELPERS))
        for name in wanted:
            if name not in found and not gradient.result and _is_scale(operands.get(name)):
                _warn_of_constant(name)
        return (
            {name: _as(one, found[name]) if name in wanted and name in found else None for name, one in types.items()},
        )

    def inner(other: Op, given: Mapping[str, Any], fields: Fields) -> Any:
        assert other.function
        done = [*call(other, given, fields, preference.model_copy(update={"variant": None})).values()]
        return done if len(other.function.results) > 1 else done[0]

    types = {name: jax.typeof(one) for name, one in arrays.items()}
    differentiable.defvjp(save, derive, symbolic_zeros=True)
    done = differentiable(arrays)
    return {name: done[name] for name in results}


def _as(primal: Any, cotangent: jax.Array) -> jax.Array:
    if cotangent.dtype != primal.dtype:  # XLA would otherwise skip the rounding that it has had
        cotangent = jax.lax.optimization_barrier(cotangent).astype(primal.dtype)
    return cotangent.reshape(primal.shape)


def _is_scale(operand: Operand | None) -> bool:
    return operand is not None and operand._rules.holds == "scale"


def _warn_of_constant(name: str) -> None:
    warnings.warn(
        f"{name} is differentiated, but is a constant here and its gradient is 0. fake_quantize(learnable=True) "
        "trains its scale. To keep it as it is, pass it through jax.lax.stop_gradient",
        stacklevel=2,
    )


def _scatter_add(x: jax.Array, index: jax.Array) -> Any:
    def row(x: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.zeros_like(x).at[index].add(x, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(row, signature="(k),(k)->(k)")(x, saturated(index, ElementKind.I32))


def _sum_rows(x: jax.Array, ids: jax.Array | None = None, count: int = 0) -> jax.Array:
    """Given no `dtype`, JAX adds 16-bit floats in f32."""
    if ids is None:
        return x.sum(tuple(range(x.ndim - 1)))
    places = saturated(ids, ElementKind.I32).ravel()
    return jax.ops.segment_sum(x.reshape(ids.size, -1).astype(jnp.float32), places, count).astype(x.dtype)


_HELPERS = jnp.zeros_like, _scatter_add, _sum_rows, lambda x, like: x.astype(like.dtype)
