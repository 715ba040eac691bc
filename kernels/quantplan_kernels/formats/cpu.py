"""The CPU's instructions for the 16-bit floats, where it has them."""

from llvmlite import ir

from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.lanes import DType, Lanes, boolean, builder, f32, join, llvm_type, u16
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.formats import minifloat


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
