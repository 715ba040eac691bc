"""`Lanes`: the values that formulas compute with.

A formula reads as scalar Python. It runs once, while a kernel compiles, on `Lanes`, whose operators write LLVM
instructions: one SIMD register on the CPU, a thread's registers on the GPU. Unlike numba's own arithmetic, nothing
is promoted: a Python number takes the type of the other operand, and mixing two types is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from quantplan_kernels.dsl.target import Primitive

DType: TypeAlias = np.dtype[Any]
Value: TypeAlias = "Lanes | float"
Arguments: TypeAlias = Any  # a kernel's launch arguments: a named tuple of 64-bit words, and of named tuples of them

boolean: DType = np.dtype(bool)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)
i8: DType = np.dtype(np.int8)
i16: DType = np.dtype(np.int16)
i32: DType = np.dtype(np.int32)
i64: DType = np.dtype(np.int64)
u8: DType = np.dtype(np.uint8)
u16: DType = np.dtype(np.uint16)
u32: DType = np.dtype(np.uint32)
u64: DType = np.dtype(np.uint64)

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


@contextmanager
def writing_to(destination: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(destination)
    try:
        yield
    finally:
        _builder.reset(token)


def llvm_type(dtype: DType, count: int = 1) -> ir.Type:
    if dtype.kind == "f":
        scalar = ir.FloatType() if dtype == f32 else ir.DoubleType()
    else:
        scalar = ir.IntType(1 if dtype == boolean else 8 * dtype.itemsize)
    return scalar if count == 1 else ir.VectorType(scalar, count)


def unsigned(dtype: DType) -> DType:
    """The unsigned integer type as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def _operator(*, reflected: bool = False, **instructions: str) -> Callable[[Lanes, Value], Lanes]:
    """A binary operator, from the builder's method for each kind of type: float, int, unsigned or boolean."""

    def operator(self: Lanes, other: Value) -> Lanes:
        a, b = unify(other, self) if reflected else unify(self, other)
        if a.dtype.kind not in instructions:
            raise TypeError(f"{a.dtype} has no {'/'.join(instructions.values())}")
        return Lanes(getattr(builder(), instructions[a.dtype.kind])(a.ir, b.ir), a.dtype)

    return operator


def _comparison(symbol: str) -> Callable[[Lanes, Value], Lanes]:
    def compare(self: Lanes, other: Value) -> Lanes:
        a, b = unify(self, other)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        instruction = {"f": floats, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Lanes(getattr(builder(), instruction)(symbol, a.ir, b.ir), boolean)

    return compare


class Lanes:
    """One or more numbers of one type. A single lane broadcasts against many."""

    __array_ufunc__ = None  # so that `numpy_scalar * lanes` comes here

    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self.ir = value
        self.dtype = dtype

    def __len__(self) -> int:
        return int(self.ir.type.count) if isinstance(self.ir.type, ir.VectorType) else 1

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value until the kernel runs: use `where` or `branch`")

    def __iter__(self) -> Iterator[Lanes]:
        return (self[lane] for lane in range(len(self)))

    def __getitem__(self, chosen: int | slice | Sequence[int]) -> Lanes:
        every = range(len(self))
        picks = every[chosen] if isinstance(chosen, slice) else [every[i] for i in np.atleast_1d(chosen)]
        if list(picks) == list(every):
            return self
        if len(picks) == 1:
            return Lanes(builder().extract_element(self.ir, llvm_type(i32)(picks[0])), self.dtype)
        source = self.ir
        if len(self) == 1:
            source = builder().insert_element(ir.VectorType(source.type, 1)(ir.Undefined), source, llvm_type(i32)(0))
        return Lanes(builder().shuffle_vector(source, source, constant(picks, i32).ir), self.dtype)

    def to(self, dtype: DType) -> Lanes:
        """The same numbers in another type. Integers wrap; a float must fit the integer that it is truncated to."""
        source, grows = self.dtype.kind, dtype.itemsize > self.dtype.itemsize
        if dtype == self.dtype:
            return self
        if source == "f":
            instruction = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            instruction = "sitofp" if source == "i" else "uitofp"
        elif grows or source == "b":
            instruction = "sext" if source == "i" else "zext"
        else:
            instruction = "trunc"
        return Lanes(getattr(builder(), instruction)(self.ir, llvm_type(dtype, len(self))), dtype)

    def view(self, dtype: DType) -> Lanes:
        """The same bytes in another type, little end first."""
        count = len(self) * self.dtype.itemsize // dtype.itemsize
        return Lanes(builder().bitcast(self.ir, llvm_type(dtype, count)), dtype)

    @property
    def bits(self) -> Lanes:
        return self.view(unsigned(self.dtype))

    def __neg__(self) -> Lanes:
        return (-0.0 if self.dtype.kind == "f" else 0) - self

    def __invert__(self) -> Lanes:
        return self ^ (1 if self.dtype == boolean else -1)

    def __mul__(self, other: Value) -> Lanes:
        return multiply(self, other)

    __rmul__ = __mul__
    __add__ = __radd__ = _operator(f="fadd", i="add", u="add")
    __and__ = __rand__ = _operator(i="and_", u="and_", b="and_")
    __or__ = __ror__ = _operator(i="or_", u="or_", b="or_")
    __xor__ = __rxor__ = _operator(i="xor", u="xor", b="xor")
    __sub__ = _operator(f="fsub", i="sub", u="sub")
    __rsub__ = _operator(f="fsub", i="sub", u="sub", reflected=True)
    __truediv__ = _operator(f="fdiv")
    __rtruediv__ = _operator(f="fdiv", reflected=True)
    __lshift__ = _operator(i="shl", u="shl")
    __rlshift__ = _operator(i="shl", u="shl", reflected=True)
    __rshift__ = _operator(i="ashr", u="lshr")
    __rrshift__ = _operator(i="ashr", u="lshr", reflected=True)
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__


multiply = Primitive(_operator(f="fmul", i="mul", u="mul"))  # the GPU needs telling not to fuse it with an addition


def constant(values: float | Sequence[float], dtype: DType) -> Lanes:
    """A number, or a number for each lane."""
    scalar = llvm_type(dtype)
    numbers = list(values) if isinstance(values, Sequence) else [values]
    if dtype.kind != "f" and any(number != int(number) for number in numbers):
        raise TypeError(f"{values} is not a {dtype}")
    items = [scalar(float(number) if dtype.kind == "f" else int(number)) for number in numbers]
    return Lanes(items[0] if len(items) == 1 else ir.Constant(llvm_type(dtype, len(items)), items), dtype)


def broadcast(x: Lanes, count: int) -> Lanes:
    if len(x) not in (1, count):
        raise TypeError(f"{len(x)} lanes do not broadcast to {count}")
    return x if len(x) == count else x[[0] * count]


def unify(*values: Value) -> list[Lanes]:
    """The values with one type and one number of lanes."""
    typed = [value for value in values if isinstance(value, Lanes)]
    dtype, count = typed[0].dtype, max(map(len, typed))
    if any(value.dtype != dtype for value in typed):
        raise TypeError(f"mixed types: {', '.join(str(value.dtype) for value in typed)}")
    return [broadcast(v, count) if isinstance(v, Lanes) else constant([v] * count, dtype) for v in values]


def join(parts: Sequence[Lanes]) -> Lanes:
    """The lanes of every part, end to end."""
    if len(parts) == 1:
        return parts[0]
    dtype, total = parts[0].dtype, sum(map(len, parts))
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    if len(parts[0]) > 1 and 2 * sum(map(len, halves[0])) == total:
        low, high = unify(*map(join, halves))
        return Lanes(builder().shuffle_vector(low.ir, high.ir, constant(range(total), i32).ir), dtype)
    vector = llvm_type(dtype, total)(ir.Undefined)
    for position, lane in enumerate(lane for part in parts for lane in part):
        vector = builder().insert_element(vector, lane.ir, llvm_type(i32)(position))
    return Lanes(vector, dtype)


def interleave(even: Lanes, odd: Lanes) -> Lanes:
    count = len(even)
    return join([even, odd])[[lane // 2 + lane % 2 * count for lane in range(2 * count)]]


def each(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` applied leaf by leaf to tuples, named or nested, of one structure. `None` stays `None`."""
    first = trees[0]
    if not isinstance(first, tuple):
        return None if first is None else function(*trees)
    items = [each(function, *children) for children in zip(*trees, strict=True)]
    return getattr(first, "_make", tuple)(items)
