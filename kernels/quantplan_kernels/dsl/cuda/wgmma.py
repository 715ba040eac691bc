"""sm_90a's asynchronous tensor-core instruction, which a warpgroup of four warps issues together."""

from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.lanes import DType, Lanes, builder, constant, f32, i32, llvm_type

Accumulators: TypeAlias = tuple[
    Lanes, ...
]  # a thread's accumulators: for each 8 columns, two in one row and two in another

_SWIZZLED = 1 << 30 | 1024 >> 4  # a descriptor's upper word: rows of 128 bytes, eight to each 1024


def matrix(offset: Lanes) -> Lanes:
    """Return the descriptor of rows in shared memory under the 128-byte swizzle. It counts in 16 bytes."""
    return (shared.address_of(constant(0, i32)) >> 4 & 0x3FFF | 1 << 16) + (offset >> 4)


def multiply(element: str, acc: Accumulators, a: Lanes, b: Lanes) -> Accumulators:
    """Issue `acc + a @ b.T` for 64 rows and 32 bytes of K. `a` is four registers, or a `matrix` of its transpose."""
    places = [f"${place}" for place in range(2 * len(acc) + len(a) + 1)]
    d, *inputs, last = ", ".join(places[: len(acc)]), *places[2 * len(acc) :]
    text = f".reg .b64 a, b; mov.b64 b, {{{last}, {_SWIZZLED}}};"
    if len(a) > 1:
        flags = {"s8": "", "e4m3": ", 1, 1"}.get(element, ", 1, 1, 0")
        text += f"{_name(element, len(acc))} {{{d}}}, {{{', '.join(inputs)}}}, b, 1{flags};"
    else:
        text += f"mov.b64 a, {{{inputs[0]}, {_SWIZZLED}}}; {_name(element, len(acc))} {{{d}}}, a, b, 1, 1, 1, 1, 0;"
    return _in_place(f"{{{text}}}", acc, [*a, b])


def _name(element: str, count: int) -> str:
    k, total = 16 if element.endswith("16") else 32, "s32" if element == "s8" else "f32"
    return f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{k}.{total}.{element}.{element}"


def multiply_bytes(element: str, acc: Accumulators, a: Lanes, b: Lanes) -> Accumulators:
    """Issue `acc + a @ b.T` for 64 rows and a K of 128, in s8 or e4m3. Both are a `matrix`."""
    return _in_place(_of_bytes(element, len(acc), 2 * len(acc), adds=True), acc, [a, b])


def product_of_bytes(element: str, columns: int, a: Lanes, b: Lanes) -> Accumulators:
    """Do the same with no accumulator to add to, and wait for the result."""
    count, finish = columns // 2, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    text = f"wgmma.fence.sync.aligned; {_of_bytes(element, count, count, adds=False)} {finish}"
    return _asm(text, i32 if element == "s8" else f32, count, [a, b], ["r", "r"])


def _of_bytes(element: str, count: int, first_input: int, *, adds: bool) -> str:
    name, signs = _name(element, count), "" if element == "s8" else ", 1, 1"
    d = ", ".join(f"${place}" for place in range(count))
    start = (
        f".reg .b64 a, b; mov.b64 a, {{${first_input}, {_SWIZZLED}}}; mov.b64 b, {{${first_input + 1}, {_SWIZZLED}}};"
    )
    parts = (f"{name} {{{d}}}, a, b, {int(adds or part > 0)}{signs};" for part in range(4))
    return f"{{{start} {' add.s64 a, a, 2; add.s64 b, b, 2; '.join(parts)}}}"


def begin_group() -> None:
    statement("wgmma.fence.sync.aligned;")


def end_group() -> None:
    """Commit the group, and wait for the one before it, whose operands are then free."""
    statement("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")


def wait_for_all(acc: Accumulators) -> Accumulators:
    return _in_place("wgmma.wait_group.sync.aligned 0;", acc, [])


def in_registers(acc: Accumulators) -> Accumulators:
    """Put each in a register of its own before the first `multiply`, or ptxas would serialise those."""
    return _in_place("", acc, [])


def set_registers(count: int, *, more: bool) -> None:
    """Warpgroups trade registers, within what their CTA was launched with."""
    statement(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


def _in_place(text: str, acc: Accumulators, others: Sequence[Lanes]) -> Accumulators:
    return _asm(text, acc[0].dtype, len(acc), [*acc, *others], [*map(str, range(len(acc)))] + ["r"] * len(others))


def _asm(text: str, dtype: DType, count: int, inputs: Sequence[Lanes], kinds: Sequence[str]) -> Accumulators:
    operands = [one.ir for one in inputs]
    signature = ir.FunctionType(ir.LiteralStructType([llvm_type(dtype)] * count), [one.type for one in operands])
    constraints = ",".join([*["=f" if dtype == f32 else "=r"] * count, *kinds, "~{memory}"])
    result = builder().asm(signature, text, constraints, operands, True)
    return tuple(Lanes(builder().extract_value(result, place), dtype) for place in range(count))
