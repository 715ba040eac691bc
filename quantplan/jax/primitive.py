"""The one JAX primitive, which is any plan: its types, its lowering to a call of the handler, and its batches."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec
from pydantic import ValidationError

from quantplan.core.op import op_of
from quantplan.core.operands import Operand
from quantplan.interop.elements import TRAITS
from quantplan.jax import handler
from quantplan.jax.fitting import Arrays, whole
from quantplan.jax.handler import Problem
from quantplan.runtime.errors import UnsupportedError

_plan = Primitive("quantplan")
_plan.multiple_results = True


def run(problem: Problem, arrays: Arrays) -> Arrays:
    """Arrays and results have their operands' shapes."""
    return dict(zip(problem.outputs(), _plan.bind(*arrays.values(), problem=problem), strict=True))


@partial(jax.jit, static_argnames="problem")
def _compiled(*arrays: jax.Array, problem: Problem) -> Any:
    return _plan.bind(*arrays, problem=problem)


def _at_once(*arrays: jax.Array, problem: Problem) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, problem=problem)


def _types(first: Any, *others: Any, problem: Problem) -> list[Any]:
    types, everywhere = [], first.sharding.update(spec=PartitionSpec())
    for name, operand in problem.outputs().items():
        dtype = TRAITS[operand.element].dtype
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise UnsupportedError(f"{name}: JAX has {dtype} only with jax_enable_x64")
        types.append(first.update(shape=operand.shape, dtype=dtype, weak_type=False, sharding=everywhere))
    return types


def _lower(platform: str, context: mlir.LoweringRuleContext, *values: Any, problem: Problem) -> Any:
    """Kernels are compiled and loaded here, with the program. The workspace is one more result, which XLA owns."""
    gpus = [f"cuda:{device.local_hardware_id}" for device in jax.local_devices() if device.platform == "gpu"]
    devices = ["cpu"] if platform == "cpu" else gpus or ["cuda"]
    size = max(problem.plan(device).workspace_size for device in devices)
    results = [*context.avals_out, *[jax.core.ShapedArray((size,), np.uint8)] * bool(size)]
    lower = jax.ffi.ffi_lowering(handler.TARGET)
    return lower(context.replace(avals_out=results), *values, call=problem.text(size))[: len(context.avals_out)]


def _refuse(context: mlir.LoweringRuleContext, *values: Any, problem: Problem) -> NoReturn:
    raise UnsupportedError(f"kernels run on the CPU and on CUDA, not on {', '.join(context.module_context.platforms)}")


def _batched(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, problem: Problem) -> tuple[Any, list[int]]:
    given = dict(zip(problem.arrays, arrays, strict=True))
    stacks = {
        name: jnp.moveaxis(given[name], axis, 0) for name, axis in zip(given, axes, strict=True) if axis is not None
    }
    sharding = jax.typeof(next(iter(stacks.values()))).sharding
    results = _run_stacks(problem, given, whole(stacks))
    if any(sharding.spec):  # `vmap` wants the batch's axis sharded as it came
        results = jax.sharding.reshard(results, sharding.update(spec=PartitionSpec(sharding.spec[0])))
    return results, [0] * len(results)


def _run_stacks(problem: Problem, given: Arrays, stacks: Arrays) -> list[jax.Array]:
    """One plan for the whole batch where there is one, and else a loop over the samples."""
    size, outputs = len(next(iter(stacks.values()))), problem.outputs()
    larger, grown = _for_a_batch(problem, size)
    if not grown.keys() >= {*stacks, *outputs}:
        done = jax.lax.map(lambda sample: run(problem, given | sample), stacks)
        return [done[name] for name in outputs]
    shared = {
        name: jnp.broadcast_to(one, (size, *one.shape)) for name, one in given.items() if name in grown.keys() - stacks
    }
    done = run(larger, given | {name: one.reshape(grown[name].shape) for name, one in (shared | stacks).items()})
    return [done[name].reshape(size, *one.shape) for name, one in outputs.items()]


def _for_a_batch(problem: Problem, size: int) -> tuple[Problem, dict[str, Operand]]:
    """The batch as more rows or as a leading axis, and the operands that are then a stack of the samples' own.

    There are none if that would be another sum: if some operand changes in another way, or counts elements.
    """
    desc, op = problem.descriptor, op_of(problem.descriptor)
    assert op.function
    if op.function.linear:
        update = {"m": size * desc.m}
    else:
        axis = getattr(desc, "axis", None)
        update = {"shape": (size, *desc.shape), **({} if axis is None or axis < 0 else {"axis": axis + 1})}
    try:
        larger = desc.model_copy(update=update)
    except ValidationError:  # too many axes
        return problem, {}
    before, after, grown = op.operands(desc), op.operands(larger), {}
    for name in (*problem.arrays, *dict(problem.numbers), *problem.outputs()):
        old, new = before[name].shape, after[name].shape
        if before[name]._rules.holds == "count":
            return problem, {}
        if new == ((size * old[0], *old[1:]) if op.function.linear and old else (size, *old)):
            grown[name] = after[name]
        elif new != old:
            return problem, {}
    return problem._replace(descriptor=larger), {} if grown.keys() & dict(problem.numbers) else grown


_plan.def_impl(_at_once)
_plan.def_abstract_eval(_types)
mlir.register_lowering(_plan, _refuse)
mlir.register_lowering(_plan, partial(_lower, "cpu"), "cpu")
mlir.register_lowering(_plan, partial(_lower, "cuda"), "cuda")
batching.primitive_batchers[_plan] = _batched
