"""The operations that formulas are made of, beyond the operators of `Lanes`.

Each gives the same bits on both back ends. `cuda/primitives.py` has the overloads for the GPU.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from quantplan_kernels.dsl.lanes import (
    DType,
    Lanes,
    Value,
    broadcast,
    builder,
    constant,
    each,
    llvm_type,
    u8,
    u32,
    unify,
)
from quantplan_kernels.dsl.target import Primitive, target

T = TypeVar("T")


def call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """A call to a function that LLVM or a library defines."""
    module = builder().module
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), operands)


def llvm_math(name: str, *values: Value) -> Lanes:
    """One of LLVM's float intrinsics whose operands and result share a type."""
    operands = unify(*values)
    x = operands[0]
    suffix = f"v{len(x)}" * (len(x) > 1) + f"f{8 * x.dtype.itemsize}"
    return Lanes(call(f"llvm.{name}.{suffix}", x.ir.type, *(operand.ir for operand in operands)), x.dtype)


def where(condition: Lanes, if_true: Value, if_false: Value) -> Lanes:
    a, b = unify(if_true, if_false)
    if len(condition) > 1:
        a, b = broadcast(a, len(condition)), broadcast(b, len(condition))
    return Lanes(builder().select(condition.ir, a.ir, b.ir), a.dtype)


def branch(condition: Lanes | bool, if_true: Callable[[], T], if_false: Callable[[], Any] = lambda: None) -> T:
    """Run only one of two functions, by a single lane. They return nothing, or lanes of one structure."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    code = builder()
    blocks = code.append_basic_block(), code.append_basic_block()
    after = code.append_basic_block()
    code.cbranch(condition.ir, *blocks)
    results, exits = [], []
    for block, function in zip(blocks, (if_true, if_false), strict=True):
        code.position_at_end(block)
        result = function()
        results.append(each(_in_words, result))
        exits.append(code.block)
        code.branch(after)
    code.position_at_end(after)

    def merge(*sides: Lanes) -> Lanes:
        phi = code.phi(sides[0].ir.type)
        for side, block in zip(sides, exits, strict=True):
            phi.add_incoming(side.ir, block)
        return Lanes(phi, sides[0].dtype)

    merged: T = each(lambda x, like: x if x.dtype == like.dtype else x.view(like.dtype), each(merge, *results), result)
    return merged


def _in_words(x: Lanes) -> Lanes:
    """Where two paths meet, NVVM would give each narrow lane a register of its own."""
    narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4 and len(x) * x.dtype.itemsize % 4 == 0
    return x.view(u32) if narrow and target().backend == "cuda" else x


def loop(start: Lanes, stop: Value, step: Value, body: Callable[[Lanes, T], T], state: T) -> tuple[Lanes, T]:
    """`state = body(index, state)` over a range, never unrolled. Returns the index that it ended at, and the state."""
    code = builder()
    before, test, turn, after = code.block, *(code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    index, carried = each(lambda x: Lanes(code.phi(x.ir.type), x.dtype), (start, state))
    each(lambda phi, x: phi.ir.add_incoming(x.ir, before), (index, carried), (start, state))
    code.cbranch((index < stop).ir, turn, after)
    code.position_at_end(turn)
    result = body(index, carried)
    each(lambda phi, x: phi.ir.add_incoming(x.ir, code.block), (index, carried), (index + step, result))
    hints = ir.MDValue(code.module, [], name=str(len(code.module.metadata)))
    hints.operands = hints, code.module.add_metadata(["llvm.loop.unroll.disable"])
    code.branch(test).set_metadata("llvm.loop", hints)
    code.position_at_end(after)
    return index, carried


@Primitive
def rarely(function: Callable[..., tuple[Lanes, ...]], *operands: Lanes) -> tuple[Lanes, ...]:
    """`function(*operands)` on a path that is seldom taken. It works lane by lane, and returns the operands' types."""
    return function(*operands)


def fold(combine: Callable[[Lanes, Lanes], Lanes], x: Lanes) -> Lanes:
    """A power of two of lanes reduced to one, half against half."""
    while len(x) > 1:
        x = combine(x[: len(x) // 2], x[len(x) // 2 :])
    return x


def lane_numbers(count: int, dtype: DType) -> Lanes:
    return constant(range(count), dtype)


def is_nan(x: Lanes) -> Lanes:
    return Lanes(builder().fcmp_unordered("uno", x.ir, x.ir), np.dtype(bool))


def replace_nan(x: Lanes, stand_in: "Value | None") -> Lanes:
    return x if stand_in is None else where(is_nan(x), stand_in, x)


@Primitive
def absolute(x: Lanes) -> Lanes:
    return llvm_math("fabs", x)


@Primitive
def negate(x: Lanes) -> Lanes:
    """Unlike the operator, this flips the sign of a NaN too, wherever `larger_amax` could tell."""
    return (x.bits ^ 1 << 8 * x.dtype.itemsize - 1).view(x.dtype)


@Primitive
def rint(x: Lanes) -> Lanes:
    """The nearest whole number; a tie goes to the even one."""
    return llvm_math("rint", x)


@Primitive
def floor(x: Lanes) -> Lanes:
    return llvm_math("floor", x)


@Primitive
def fma(a: Value, b: Value, c: Value) -> Lanes:
    """`a * b + c`, rounded once. The operators never fuse on their own."""
    return llvm_math("fma", a, b, c)


@Primitive
def at_least(x: Lanes, bound: Value) -> Lanes:
    """The larger of the two. NaN gives `bound`."""
    return where(x > bound, x, bound)


@Primitive
def at_most(x: Lanes, bound: Value) -> Lanes:
    """The smaller of the two. NaN gives `bound`."""
    return where(x < bound, x, bound)


def clamp(x: Lanes, low: Value, high: Value) -> Lanes:
    """NaN gives `low`."""
    return at_most(at_least(x, low), high)


@Primitive
def maximum(a: Lanes, b: Value) -> Lanes:
    """The larger float, or NaN if either is."""
    return where((a > b) | is_nan(a), a, b)


@Primitive
def minimum(a: Lanes, b: Value) -> Lanes:
    """The smaller float, or NaN if either is."""
    return where((a < b) | is_nan(a), a, b)


@Primitive
def larger_amax(a: Lanes, b: Lanes) -> Lanes:
    """The larger float, where that is positive. A NaN whose sign bit is clear wins, and any other may."""
    signed = np.dtype(f"i{a.dtype.itemsize}")
    return at_least(a.view(signed), b.view(signed)).view(a.dtype)


@Primitive
def multiply_high(a: Lanes, b: Lanes) -> Lanes:
    """The upper half of the full product of unsigned integers."""
    a, b = unify(a, b)
    code, bits = builder(), 8 * a.dtype.itemsize
    wide: Any = ir.IntType(2 * bits) if len(a) == 1 else ir.VectorType(ir.IntType(2 * bits), len(a))
    product = code.mul(code.zext(a.ir, wide), code.zext(b.ir, wide))
    return Lanes(code.trunc(code.lshr(product, wide(bits)), llvm_type(a.dtype, len(a))), a.dtype)


@Primitive
def low_bytes(x: Lanes) -> Lanes:
    """The lowest byte of each integer."""
    return x.to(u8)


@Primitive
def extend(x: Lanes, dtype: DType) -> Lanes:
    """Integers of 8 or 16 bits as 32-bit ones."""
    return x.to(dtype)


@Primitive
def quotient_inverse(scale: Lanes) -> Lanes:
    """What `quotient` needs besides the scale, worked out once for it. The CPU needs nothing."""
    return scale


@Primitive
def quotient(x: Lanes, scale: Lanes, inverse: Lanes, nan: float | None = None) -> Lanes:
    """`x / scale`, correctly rounded within 2^±40. Beyond that it is just as far out, and so has the same code."""
    return replace_nan(x / scale, nan)
