"""The CPU's loops, prefetches, fences and floating-point mode."""

from collections.abc import Callable

from llvmlite import ir
from numba.core.cgutils import alloca_once_value

from quantplan_kernels.dsl.cpu.machine import host_cpu
from quantplan_kernels.dsl.lanes import Lanes, builder, constant, i64, llvm_type, u8, u32
from quantplan_kernels.dsl.primitives import call, loop

_CACHE_LINE = 64
_DEFAULT_MXCSR = 0x1F80  # round to nearest, keep subnormals, mask every exception
_DEFAULT_FPCR = 0  # the same, on Arm


def _is_x86() -> bool:
    return host_cpu().triple.startswith("x86_64")


def for_range(start: Lanes | int, stop: Lanes | int, step: int, body: Callable[[Lanes], None]) -> None:
    """A `loop` that carries nothing from one turn to the next."""
    loop(constant(0, i64) + start, stop, step, lambda index, _: body(index), None)


def prefetch(address: Lanes, size: int) -> None:
    """Ask for the cache lines of `size` bytes. An address outside every buffer does no harm."""
    read, keep, data = (constant(flag, u32).ir for flag in (0, 3, 1))
    for offset in range(0, size, _CACHE_LINE):
        pointer = builder().inttoptr((address + offset).ir, llvm_type(u8).as_pointer())
        call("llvm.prefetch.p0", ir.VoidType(), pointer, read, keep, data)


def finish_streaming() -> None:
    """Order streaming stores before whatever tells another thread that the work is done."""
    if _is_x86():
        call("llvm.x86.sse.sfence", ir.VoidType())


def swap_float_mode(mode: Lanes | None = None) -> Lanes:
    """Set the float mode, by default to IEEE's, and return the old one. Other libraries leave flush-to-zero on."""
    if host_cpu().triple.startswith(("aarch64", "arm64")):
        old = call("llvm.aarch64.get.fpcr", llvm_type(i64))
        call("llvm.aarch64.set.fpcr", ir.VoidType(), (constant(_DEFAULT_FPCR, i64) if mode is None else mode).ir)
        return Lanes(old, i64)
    new = constant(_DEFAULT_MXCSR, u32) if mode is None else mode
    if not _is_x86():
        return new
    old_slot, new_slot = (alloca_once_value(builder(), new.ir) for _ in range(2))
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), old_slot)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), new_slot)
    return Lanes(builder().load(old_slot), u32)
