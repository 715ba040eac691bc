"""The tensor-core instruction of one warp, which every card from sm_80 on has."""

from llvmlite import ir

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.lanes import Lanes, builder, f32, join, llvm_type, u32


def multiply(element: str, a: Lanes, b: Lanes, acc: Lanes) -> Lanes:
    """`acc + a @ b.T` for 16 rows, 8 columns and 32 bytes of K. The accumulators are f32, or i32 for s8."""
    operands = [lane.ir for lanes in (a, b, acc) for lane in lanes]
    signature = ir.FunctionType(ir.LiteralStructType([operands[-1].type] * 4), [lane.type for lane in operands])
    total, kinds = (
        ("f32", "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f") if acc.dtype == f32 else ("s32", "=r," * 4 + "r," * 9 + "r")
    )
    name = f"mma.sync.aligned.m16n8k{16 if element.endswith('16') else 32}.row.col.{total}.{element}.{element}.{total}"
    text = name + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    result = builder().asm(signature, text, kinds, operands, True)
    return join([Lanes(builder().extract_value(result, lane), acc.dtype) for lane in range(4)])


def load_matrices(offset: Lanes, *, transposed: bool = False) -> Lanes:
    """A thread's share of four 8 × 8 matrices in shared memory. Each thread names one of their rows."""
    signature = ir.FunctionType(ir.LiteralStructType([llvm_type(u32)] * 4), [offset.ir.type])
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    result = builder().asm(signature, text, "=r,=r,=r,=r,r,~{memory}", [shared.address_of(offset).ir], True)
    return join([Lanes(builder().extract_value(result, lane), u32) for lane in range(4)])
