"""Inline PTX on `Lanes`."""

from llvmlite import ir

from quantplan_kernels.dsl.lanes import DType, Lanes, broadcast, builder, join, llvm_type, u32


def _register(dtype: DType) -> str:
    return {4: "f", 8: "d"}[dtype.itemsize] if dtype.kind == "f" else {2: "h", 4: "r", 8: "l"}[dtype.itemsize]


def ptx(text: str, result: DType, *operands: Lanes, volatile: bool = False) -> Lanes:
    """`text` once for each lane, with `$0` for the result and `$1` onwards for the operands."""
    count = max(map(len, operands), default=1)
    signature = ir.FunctionType(llvm_type(result), [llvm_type(operand.dtype) for operand in operands])
    constraints = ",".join(["=" + _register(result), *(_register(operand.dtype) for operand in operands)])
    columns = [list(broadcast(operand, count)) if len(operand) > 1 else [operand] * count for operand in operands]

    def one(lane: int) -> Lanes:
        values = [column[lane].ir for column in columns]
        return Lanes(builder().asm(signature, text, constraints, values, volatile), result)

    return join([one(lane) for lane in range(count)])


def statement(text: str, *operands: Lanes) -> None:
    """`text` for its effect on memory, with `$0` onwards for the operands."""
    signature = ir.FunctionType(ir.VoidType(), [operand.ir.type for operand in operands])
    constraints = ",".join([*(_register(operand.dtype) for operand in operands), "~{memory}"])
    builder().asm(signature, text, constraints, [operand.ir for operand in operands], True)


def predicated(text: str, operand: int) -> str:
    """Return the PTX that runs one instruction where the operand with this number, a u32, is not 0."""
    return f"{{.reg .pred wanted; setp.ne.u32 wanted, ${operand}, 0; @wanted {text}}}"


def statement_if(condition: Lanes, text: str, *operands: Lanes) -> None:
    """One instruction under a predicate, where a branch would cost more than it skips."""
    statement(predicated(text, len(operands)), *operands, condition.to(u32))


def keep(x: Lanes) -> Lanes:
    """`x`, worked out here and held. The compiler would rather move that, or repeat it in every turn of a loop."""
    return ptx(f"mov.b{8 * x.dtype.itemsize} $0, $1;", x.dtype, x, volatile=True)


def instruction(name: str, *operands: Lanes) -> Lanes:
    """One instruction, such as `fma.rn`, whose result has the type of its operands."""
    dtype = operands[0].dtype
    kind = "s" if dtype.kind == "i" else dtype.kind
    places = ", ".join(f"${place}" for place in range(len(operands) + 1))
    return ptx(f"{name}.{kind}{8 * dtype.itemsize} {places};", dtype, *operands)


def shift_in(words: Lanes, source: Lanes, count: int) -> Lanes:
    """`words` moved up by `count` bits, with as many from the top of `source` below them."""
    return ptx(f"shf.l.wrap.b32 $0, $1, $2, {count};", u32, source, words)
