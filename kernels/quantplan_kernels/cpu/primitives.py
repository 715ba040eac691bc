"""The CPU's own instructions, where it has them, and its floating-point mode."""

from llvmlite import ir
from numba.core.cgutils import alloca_once_value

from quantplan_kernels import minifloat
from quantplan_kernels.cpu.machine import cpu_has, host_cpu
from quantplan_kernels.lanes import DType, Lanes, boolean, builder, constant, f32, join, llvm_type, u8, u16, u32
from quantplan_kernels.primitives import branch, call

_CACHE_LINE = 64
_DEFAULT_MXCSR = 0x1F80  # round to nearest, keep subnormals, mask every exception


def _is_x86() -> bool:
    return host_cpu().triple.startswith("x86_64")


def _half_type(count: int) -> ir.Type | None:
    """Without these features LLVM would call helper functions that a Python process does not have."""
    if not cpu_has("f16c", "fp-armv8"):
        return None
    return ir.HalfType() if count == 1 else ir.VectorType(ir.HalfType(), count)


@minifloat.to_f16.overload("cpu")
def _to_f16(x: Lanes) -> Lanes | None:
    half = _half_type(len(x))
    return half and Lanes(builder().bitcast(builder().fptrunc(x.ir, half), llvm_type(u16, len(x))), u16)


@minifloat.from_f16.overload("cpu")
def _from_f16(raw: Lanes) -> Lanes | None:
    half = _half_type(len(raw))
    return half and Lanes(builder().fpext(builder().bitcast(raw.ir, half), llvm_type(f32, len(raw))), f32)


@minifloat.to_bf16.overload("cpu")
def _to_bf16(x: Lanes) -> Lanes | None:
    """AVX-512's conversion is right for all but subnormals, which it flushes."""
    if len(x) % 16 or not cpu_has("avx512bf16"):
        return None

    def for_each_register(text: str, constraints: str, dtype: DType) -> Lanes:
        signature = ir.FunctionType(llvm_type(dtype, 16), [llvm_type(f32, 16)])
        registers = (x[start : start + 16].ir for start in range(0, len(x), 16))
        return join([Lanes(builder().asm(signature, text, constraints, [one], False), dtype) for one in registers])

    subnormal = for_each_register("vfpclassps $$32, $1, $0", "=k,v", boolean)
    flags = builder().bitcast(subnormal.ir, ir.IntType(len(x)))
    return branch(
        Lanes(builder().icmp_unsigned("==", flags, flags.type(0)), boolean),
        lambda: for_each_register("vcvtneps2bf16 $1, $0", "=v,v", u16),
        lambda: minifloat.to_bf16.portable(x),
    )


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
    """Set x86's float mode, by default to IEEE's, and return the old one. Other libraries leave flush-to-zero on."""
    new = constant(_DEFAULT_MXCSR, u32) if mode is None else mode
    if not _is_x86():
        return new
    old_slot, new_slot = (alloca_once_value(builder(), new.ir) for _ in range(2))
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), old_slot)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), new_slot)
    return Lanes(builder().load(old_slot), u32)
