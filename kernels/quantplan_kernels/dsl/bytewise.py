"""Arithmetic on codes that lie a byte each in u32 words, four to an instruction, and constant tables."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from llvmlite import ir

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, Value, builder, constant, f32, i32, i64, join, llvm_type, u8, u16, u32
from quantplan_kernels.dsl.primitives import call, fma, llvm_math
from quantplan_kernels.dsl.target import Primitive, target

EACH_BYTE = 0x01010101
_GLOBAL, _CONSTANT = 1, 4  # address spaces on a GPU


def look_up(table: np.ndarray[Any, Any], row: Lanes) -> Lanes:
    """A row of a constant table, which becomes part of the kernel; or a row for each lane, end to end."""
    if len(row) > 1:
        return join([look_up(table, one) for one in row])
    start = Lanes(builder().ptrtoint(_embedded(table, _GLOBAL * (target().backend == "cuda")), llvm_type(i64)), i64)
    return memory.load(_row_address(start, row, table[0].nbytes), table.dtype, table[0].size)


@Primitive
def look_up_uniform(table: np.ndarray[Any, Any], row: Lanes) -> Lanes:
    """The same, of one row that a whole warp wants. A kernel's tables of this kind hold 64 KiB in all."""
    return look_up(table, row)


@look_up_uniform.overload("cuda")
def _look_up_in_constant_memory(table: np.ndarray[Any, Any], row: Lanes) -> Lanes:
    code, kind = builder(), llvm_type(table.dtype, table[0].size).as_pointer(_CONSTANT)
    pointer = code.gep(code.bitcast(_embedded(table, _CONSTANT), kind), [row.ir])
    return Lanes(code.load(pointer, align=min(memory.WIDEST, table[0].nbytes)), table.dtype)


def _embedded(table: np.ndarray[Any, Any], address_space: int) -> ir.GlobalVariable:
    module, content = builder().module, table.tobytes()
    name = f"table_{address_space}_{sha256(content).hexdigest()[:16]}"
    if name not in module.globals:
        array = ir.ArrayType(llvm_type(u8), len(content))
        variable = ir.GlobalVariable(module, array, name, address_space)
        variable.initializer, variable.global_constant = array(bytearray(content)), True
        variable.linkage, variable.align = "internal", 128
    return module.globals[name]


@Primitive
def _row_address(start: Lanes, row: Lanes, size: int) -> Lanes:
    return start + (row * size).to(i64)


@_row_address.overload("cuda")
def _row_address_in_one_step(start: Lanes, row: Lanes, size: int) -> Lanes:
    return ptx(f"mad.wide.u32 $0, $1, {size}, $2;", i64, row, start)


def spread_bits(bits: Lanes, count: int) -> Lanes:
    """The lowest `count` bits of each word, as bytes that are 0 or 1."""
    words = count // 4
    shifts = constant([*range(words)] * len(bits), u32) * 4
    return (bits[[lane // words for lane in range(len(shifts))]] >> shifts & 15) * 0x00204081 & EACH_BYTE


@Primitive
def spread_nibbles(words: Lanes) -> Lanes:
    """Each nibble in a byte of its own, the low one first."""
    halves = words.view(u8).to(u16)
    return ((halves | halves << 4) & 0x0F0F).view(u32)


@spread_nibbles.overload("cuda")
def _spread_nibbles_by_permuting(words: Lanes) -> Lanes:
    low, high = words & 15 * EACH_BYTE, words >> 4 & 15 * EACH_BYTE
    return join([permute(*word, selector) for word in zip(low, high, strict=True) for selector in (0x5140, 0x7362)])


def parity(words: Lanes) -> Lanes:
    suffix = f"v{len(words)}" * (len(words) > 1) + "i32"
    return Lanes(call(f"llvm.ctpop.{suffix}", words.ir.type, words.ir), u32) & 1


@Primitive
def multiply_add(a: Value, b: Value, c: Value) -> Lanes:
    """`a * b + c`, fused where the machine can. For exact products, and for sums that have a tolerance."""
    return llvm_math("fmuladd", a, b, c)


multiply_add.overload("cuda")(fma)


@Primitive
def to_floats(codes: Lanes, zero: Lanes | int) -> Lanes:
    """Each byte less `zero`, which is an i32."""
    return (codes.view(u8).to(i32) - zero).to(f32)


@to_floats.overload("cuda")
def _to_floats(codes: Lanes, zero: Lanes | int) -> Lanes:
    """A byte under the exponent of 2^23 is that much more than 2^23. A conversion runs at a fraction of the rate."""
    exponent = constant(0x4B000000, u32)
    counted = join([permute(word, exponent, 0x7440 + byte) for word in codes for byte in range(4)]).view(f32)
    return counted - (2.0**23 + zero if isinstance(zero, int) else zero.to(f32) + 2.0**23)


@Primitive
def translate(codes: Lanes, table: Sequence[int]) -> Lanes:
    """Each byte, which is below 16, replaced by its entry in a table of bytes."""
    return join([look_up(np.array(table, u8), code.to(u32)) for code in codes.view(u8)]).view(u32)


@translate.overload("cuda")
def _translate_by_permuting(codes: Lanes, table: Sequence[int]) -> Lanes:
    """`prmt` picks among eight bytes by the nibbles of a selector. Bit 3 of each code then picks between two picks."""
    a, b, c, d = constant(np.array(table, u8).view(u32).tolist(), u32)
    nibbles = permute(codes | codes >> 4, codes, 0x20)
    return permute(permute(a, b, nibbles & 0x7777), permute(c, d, nibbles & 0x7777), nibbles >> 1 & 0x4444 | 0x3210)


@translate.overload("cpu")
def _translate_by_shuffling(codes: Lanes, table: Sequence[int]) -> Lanes | None:
    if not cpu_has("avx2"):
        return None
    entries, padded = constant([*table] * 2, u8), join([codes] * (8 // len(codes))).view(u8)
    return Lanes(call("llvm.x86.avx2.pshuf.b", entries.ir.type, entries.ir, padded.ir), u8).view(u32)[: len(codes)]
