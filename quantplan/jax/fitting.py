"""From what a function's caller gives to what a plan takes, and the errors that a plan would raise."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import PartitionSpec

from quantplan.core.binding import number_word
from quantplan.core.op import Function, Op
from quantplan.core.operands import Operand, check
from quantplan.core.shortcut import WORKSPACE_ALIGNMENT
from quantplan.functional.fitting import converts, in_range
from quantplan.interop.allocation import saturated
from quantplan.interop.arrays import HOST, Form, framework_of
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

Arrays: TypeAlias = dict[str, jax.Array]


def arrays_among(function: Function, given: Mapping[str, Any]) -> Arrays:
    """The others are numbers, `None`, or mistakes that `number_words` names."""
    arrays = {}
    for name in function.inputs:
        value = given.get(name)
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            raise UnsupportedError(f"{name}: a mask would be ignored: call filled(), or pass the array's data")
        if name == "seed" and isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            arrays[name] = jax.random.bits(value, (), jnp.uint32)
        elif isinstance(value, jax.Array | np.ndarray):
            arrays[name] = jnp.asarray(_as_jax_holds_it(name, value))
        elif name == function.inputs[0] or framework_of(type(value)):
            raise InvalidProblemError(f"{name}: expected a JAX or NumPy array, got {type(value).__name__}")
    return arrays


def _as_jax_holds_it(name: str, array: Any) -> Any:
    """Unless it is asked for 64 bits, JAX would keep just the low half of NumPy's integers."""
    if array.dtype.kind not in "iu" or (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    if name == "seed" and array.astype(dtype).tolist() != array.tolist():
        raise UnsupportedError(f"seed: JAX has {array.dtype} only with jax_enable_x64: pass a Python integer")
    return array if name == "seed" else saturated(array, ElementKind.I32)


def whole(arrays: Arrays) -> Arrays:
    """A kernel sees all of each array, or under `shard_map` a shard of each. Their types must say so alike."""
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    varying = frozenset().union(*(one.manual_axis_type.varying for one in types.values()))

    def gathered(array: jax.Array, kind: Any) -> Any:
        if any(kind.sharding.spec):
            array = jax.sharding.reshard(array, kind.sharding.update(spec=PartitionSpec()))
        missing = tuple(varying - kind.manual_axis_type.varying)
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return {name: gathered(array, types[name]) for name, array in arrays.items()}


def number_words(op: Op, operands: Mapping[str, Operand], given: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    """The bits of each input that is given as a number."""
    words = []
    for name, value in given.items():
        if name not in operands or operands[name].role == "output":
            if value is not None and name not in op.spare:
                raise InvalidProblemError(f"{name}: expected None, as this plan has no such operand")
        elif not isinstance(value, jax.Array) and (value is not None or not operands[name].optional):
            words.append((name, number_word(name, operands[name], value)))
    return (*words,)


def fitted(name: str, array: jax.Array, operand: Operand) -> jax.Array:
    """In just the operand's shape. An i64 is two u32, since JAX has none unless it is asked to."""
    dtype, rules = TRAITS[operand.element].dtype, operand._rules
    narrower = rules.narrower and array.dtype == TRAITS[rules.narrower].dtype
    converted = narrower or converts(array.dtype, operand)
    _check(name, operand, array.shape, dtype if converted else array.dtype)
    array = jnp.reshape(in_range(name, array, operand), operand.shape)
    if operand.element is ElementKind.I64:
        low, high = array, array >> 32 if array.dtype.itemsize == 8 else -(array < 0).astype(jnp.int32)
        return jnp.stack([low.astype(jnp.uint32), high.astype(jnp.uint32)], -1)
    return array.astype(dtype) if converted else array


def _check(name: str, operand: Operand, shape: tuple[int, ...], dtype: Any) -> None:
    """XLA will give dense, aligned memory on the right device."""
    check(name, operand, HOST, WORKSPACE_ALIGNMENT, Form(shape, str(dtype), HOST, None, True), None)
