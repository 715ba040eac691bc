"""x86's instructions for registers of bytes. AVX2's work on each half of a register apart."""

from collections.abc import Sequence

from quantplan_kernels.dsl.byte_products import dot4
from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.cpu.machine import cpu_has, has_vnni
from quantplan_kernels.dsl.lanes import DType, Lanes, constant, i8, i16, i32, llvm_type, u8, u32
from quantplan_kernels.dsl.primitives import call, where


def _x86(name: str, dtype: DType, *operands: Lanes) -> Lanes:
    """One of LLVM's intrinsics, whose result fills a register like that of its first operand."""
    count = len(operands[0]) * operands[0].dtype.itemsize // dtype.itemsize
    return Lanes(call(f"llvm.x86.{name}", llvm_type(dtype, count), *(one.ir for one in operands)), dtype)


def shuffle_halves(table: Lanes, indices: Lanes) -> Lanes:
    """Look up each of 32 bytes in its own half of a table. An index whose top bit is set gives 0."""
    return _x86("avx2.pshuf.b", u8, table.view(u8), indices.view(u8))


def round_to_bytes(registers: Sequence[Lanes]) -> Lanes:
    """Round four registers of eight floats to s8. The result's halves have the first four of each, and the last four.

    It saturates, except that NaN and anything past i32 give -128.
    """
    a, b, c, d = (_x86("avx.cvt.ps2dq.256", i32, one) for one in registers)
    return _x86("avx2.packsswb", i8, _x86("avx2.packssdw", i16, a, b), _x86("avx2.packssdw", i16, c, d))


def product_bytes() -> int:
    """Return the bytes that `biased_dot4` takes at once."""
    return 64 if cpu_has("avx512bw") else 32 if cpu_has("avx2") else 16


def _multiplies_pairs() -> bool:
    return cpu_has("avx2") and not has_vnni()


def as_factor(codes: Lanes) -> Lanes:
    """Return s8 weights as the words that `biased_dot4` takes."""
    return codes.view(u32) if _multiplies_pairs() else codes.view(u32) ^ 0x80 * EACH_BYTE


def biased_dot4(activations: Lanes, factor: Lanes, sums: Lanes) -> Lanes:
    """Add to `sums` the products of two registers of s8, and a bias that depends on the activations alone.

    The bias is the result for weights of zero. It arises because x86 wants one factor unsigned. With VNNI, that is the
    weight plus 128. `pmaddubsw` would saturate on that, so it takes `|x|`, and `~w` where `x` is negative.
    """
    if not _multiplies_pairs():
        return dot4(factor, activations, sums)
    x, (family, width) = activations.view(i8), ("avx512", ".512") if len(sums) == 16 else ("avx2", "")
    bytewise, wordwise = ("pmaddubs.w", "pmaddw.d") if width else ("pmadd.ub.sw", "pmadd.wd")
    pairs = _x86(f"{family}.{bytewise}{width}", i16, where(x < 0, -x, x), factor.view(i8) ^ x >> 7)
    return sums + _x86(f"{family}.{wordwise}{width}", i32, pairs, constant([1] * len(pairs), i16))
