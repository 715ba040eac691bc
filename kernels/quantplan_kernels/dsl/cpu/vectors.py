"""The CPU's vector registers, and the stack that holds what does not fit in them."""

from collections.abc import Sequence

from llvmlite import ir

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.lanes import Lanes, boolean, builder, f32, i64, interleave, join, llvm_type, u8
from quantplan_kernels.dsl.primitives import call


def register_lanes() -> int:
    """Of f32."""
    return 16 if cpu_has("avx512f") else 8 if cpu_has("avx") else 4


def register_count() -> int:
    return 32 if cpu_has("avx512f", "neon") else 16


def stack(size: int) -> Lanes:
    """The address of `size` bytes of the thread's own. LLVM cannot see through it, and so leaves them in memory."""
    with builder().goto_entry_block():
        slot = builder().alloca(llvm_type(u8), size)
    slot.align = 64
    return Lanes(builder().asm(ir.FunctionType(llvm_type(i64), [slot.type]), "", "=r,0", [slot], False), i64)


def spill(x: Lanes) -> Lanes:
    """The address of a copy."""
    address = stack(len(x) * x.dtype.itemsize)
    memory.store(address, x)
    return address


def any_lane(flags: Lanes) -> Lanes:
    mask = builder().bitcast(flags.ir, ir.IntType(len(flags)))
    return Lanes(builder().icmp_unsigned("!=", mask, mask.type(0)), boolean)


def permute_floats(table: Lanes, index: Lanes) -> Lanes:
    """AVX-512's look-up among 16 floats, by the lowest four bits of each index."""
    return Lanes(call("llvm.x86.avx512.permvar.sf.512", table.ir.type, table.ir, index.ir), f32)


def transposed(rows: Sequence[Lanes]) -> Sequence[Lanes]:
    """The columns of a square whose side is a power of two."""
    side = len(rows)
    for _ in range(side.bit_length() - 1):
        woven = map(interleave, rows[: side // 2], rows[side // 2 :])
        rows = [half for both in woven for half in (both[:side], both[side:])]
    return rows


def totals(vectors: Sequence[Lanes]) -> Lanes:
    """The sum of each one's lanes, in a lane of its own."""
    sums = join(vectors)
    while len(sums) > len(vectors):
        sums = sums[0::2] + sums[1::2]
    return sums
