"""The bridge from numba functions, which hold the loops and the threads, to functions of `Lanes`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model
from numba.np.numpy_support import as_dtype, from_dtype

from quantplan_kernels.dsl.lanes import DType, Lanes, builder, llvm_type, writing_to


class LanesType(types.Type):  # type: ignore[misc]
    """Several lanes, which a numba function can hold and pass on but not look into."""

    def __init__(self, dtype: DType, count: int) -> None:
        self.lane_dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, llvm_type(lanes.lane_dtype, lanes.count))


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of `Lanes`, and of tuples of them, callable from numba. Its code is written in line."""

    def typer(_: Any, *argument_types: Any) -> Any:
        return result_type(argument_types)(types.StarArgTuple.from_types(argument_types)), lower

    def result_type(argument_types: Any) -> Any:
        """numba wants it before it has anywhere to put code. So there is a dry run, unless there is no result."""
        if getattr(function, "__annotations__", {}).get("return", ...) is None:
            return types.none
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        with writing_to(ir.IRBuilder(scratch.append_basic_block())):
            return _type_of(function(*(_from_numba(type_, None) for type_ in argument_types)))

    def lower(context: Any, destination: ir.IRBuilder, signature: Any, values: Any) -> Any:
        with writing_to(destination):
            return _to_numba(context, function(*_from_numba(signature.args[0], values[0])))

    return intrinsic(typer)  # type: ignore[no-any-return]


def _from_numba(type_: Any, value: ir.Value | None) -> Any:
    """`value` as lanes and tuples of them; undefined ones if there is no value."""
    if isinstance(type_, types.BaseTuple):
        items = [_from_numba(item, value and builder().extract_value(value, i)) for i, item in enumerate(type_)]
        return type_.instance_class(*items) if isinstance(type_, types.BaseNamedTuple) else tuple(items)
    if type_ == types.none:
        return None
    dtype, count = (type_.lane_dtype, type_.count) if isinstance(type_, LanesType) else (as_dtype(type_), 1)
    return Lanes(value or llvm_type(dtype, count)(ir.Undefined), dtype)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in value], type(value))
    if value is None:
        return types.none
    return from_dtype(value.dtype) if len(value) == 1 else LanesType(value.dtype, len(value))


def _to_numba(context: Any, value: Any) -> ir.Value:
    if isinstance(value, tuple):
        return context.make_tuple(builder(), _type_of(value), [_to_numba(context, item) for item in value])
    return context.get_dummy_value() if value is None else value.ir
