"""Exact sums of products of bytes, four to an instruction."""

from quantplan_kernels.dsl.cpu.machine import has_vnni
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, i8, i16, i32, u8
from quantplan_kernels.dsl.primitives import call
from quantplan_kernels.dsl.target import Primitive


@Primitive
def dot4(unsigned: Lanes, signed: Lanes, sums: Lanes) -> Lanes:
    """`sums` plus products of the bytes of two sets of words. Only the total of its lanes is defined."""
    products = unsigned.view(u8).to(i16).to(i32) * signed.view(i8).to(i32)
    pairs = products[0::2] + products[1::2]  # LLVM knows this for one instruction
    return sums + pairs[: len(sums)] + pairs[len(sums) :]


@dot4.overload("cuda")
def _dp4a(unsigned: Lanes, signed: Lanes, sums: Lanes) -> Lanes:
    return ptx("dp4a.u32.s32 $0, $1, $2, $3;", i32, unsigned, signed, sums)


@dot4.overload("cpu")
def _vnni(unsigned: Lanes, signed: Lanes, sums: Lanes) -> Lanes | None:
    if not has_vnni():
        return None
    return Lanes(call(f"llvm.x86.avx512.vpdpbusd.{32 * len(sums)}", sums.ir.type, sums.ir, unsigned.ir, signed.ir), i32)
