"""sm_90a's asynchronous tensor-core instruction, which a warpgroup of four warps issues together."""

from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.lanes import DType, Lanes, builder, constant, f32, i32, llvm_type

Sums: TypeAlias = tuple[Lanes, ...]  # a thread's accumulators: for each 8 columns, two in one row and two in another

_SWIZZLED = 1 << 30 | 1024 >> 4  # a descriptor's upper word: rows of 128 bytes, eight to each 1024


def matrix(offset: Lanes) -> Lanes:
    """Names rows in shared memory, where piece `i` of row `r` lies at place `i ^ r % 8`. It counts in such pieces."""
    return (shared.address_of(constant(0, i32)) >> 4 & 0x3FFF | 1 << 16) + (offset >> 4)


def multiply(element: str, sums: Sums, a: Lanes, b: Lanes) -> Sums:
    """Begin `sums + a @ b.T` for 64 rows and 16 terms. `a` is four registers, or a `matrix` of its transpose."""
    places = [f"${place}" for place in range(2 * len(sums) + len(a) + 1)]
    d, *inputs, last = ", ".join(places[: len(sums)]), *places[2 * len(sums) :]
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k16.f32.{element}.{element}"
    text = f".reg .b64 a, b; mov.b64 b, {{{last}, {_SWIZZLED}}};"
    if len(a) > 1:
        text += f"{name} {{{d}}}, {{{', '.join(inputs)}}}, b, 1, 1, 1, 0;"
    else:
        text += f"mov.b64 a, {{{inputs[0]}, {_SWIZZLED}}}; {name} {{{d}}}, a, b, 1, 1, 1, 1, 0;"
    return _in_place(f"{{{text}}}", sums, [*a, b])


def multiply_bytes(element: str, sums: Sums, a: Lanes, b: Lanes) -> Sums:
    """Begin `sums + a @ b.T` for 64 rows and 128 terms of s8 or e4m3. Both are a `matrix`."""
    return _in_place(_of_bytes(element, len(sums), 2 * len(sums), adds=True), sums, [a, b])


def product_of_bytes(element: str, columns: int, a: Lanes, b: Lanes) -> Sums:
    """The same from nothing, and waited for."""
    count, finish = columns // 2, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    text = f"wgmma.fence.sync.aligned; {_of_bytes(element, count, count, adds=False)} {finish}"
    return _sums(text, i32 if element == "s8" else f32, count, [a, b], ["r", "r"])


def _of_bytes(element: str, count: int, first_input: int, *, adds: bool) -> str:
    total, signs = ("s32", "") if element == "s8" else ("f32", ", 1, 1")
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k32.{total}.{element}.{element}"
    d = ", ".join(f"${place}" for place in range(count))
    start = (
        f".reg .b64 a, b; mov.b64 a, {{${first_input}, {_SWIZZLED}}}; mov.b64 b, {{${first_input + 1}, {_SWIZZLED}}};"
    )
    parts = (f"{name} {{{d}}}, a, b, {int(adds or part > 0)}{signs};" for part in range(4))
    return f"{{{start} {' add.s64 a, a, 2; add.s64 b, b, 2; '.join(parts)}}}"


def begin_group() -> None:
    statement("wgmma.fence.sync.aligned;")


def end_group() -> None:
    """Then wait for the group before it, whose operands are free again."""
    statement("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")


def finished(sums: Sums) -> Sums:
    return _in_place("wgmma.wait_group.sync.aligned 0;", sums, [])


def settled(sums: Sums) -> Sums:
    """Each in a register of its own before the first `multiply`. ptxas would otherwise run those one at a time."""
    return _in_place("", sums, [])


def set_registers(count: int, *, more: bool) -> None:
    """Warpgroups trade registers, within what their CTA was launched with."""
    statement(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


def _in_place(text: str, sums: Sums, others: Sequence[Lanes]) -> Sums:
    return _sums(text, sums[0].dtype, len(sums), [*sums, *others], [*map(str, range(len(sums)))] + ["r"] * len(others))


def _sums(text: str, dtype: DType, count: int, inputs: Sequence[Lanes], kinds: Sequence[str]) -> Sums:
    operands = [one.ir for one in inputs]
    signature = ir.FunctionType(ir.LiteralStructType([llvm_type(dtype)] * count), [one.type for one in operands])
    constraints = ",".join([*["=f" if dtype == f32 else "=r"] * count, *kinds, "~{memory}"])
    result = builder().asm(signature, text, constraints, operands, True)
    return tuple(Lanes(builder().extract_value(result, place), dtype) for place in range(count))
