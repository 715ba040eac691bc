"""Shared memory: a kernel's own arrays, what a launch asks for, by byte offset, and asynchronous copies into that."""

from typing import Any

from llvmlite import ir

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.lanes import DType, Lanes, builder, constant, i32, i64, llvm_type, u8
from quantplan_kernels.dsl.primitives import branch, loop

_SHARED = 3  # NVVM's address space
_NAME = "launch_shared_memory"


class SharedArray:
    """Shared memory for `count` items of `lanes` each."""

    def __init__(self, dtype: DType, count: int, lanes: int = 1) -> None:
        module, kind = builder().module, ir.ArrayType(llvm_type(dtype, lanes), count)
        self.dtype, self._memory = dtype, ir.GlobalVariable(module, kind, module.get_unique_name("shared"), _SHARED)
        self._memory.linkage, self._memory.initializer = "internal", kind(ir.Undefined)

    def __getitem__(self, index: Lanes) -> Lanes:
        return Lanes(builder().load(self._pointer(index)), self.dtype)

    def __setitem__(self, index: Lanes, x: Lanes) -> None:
        builder().store(x.ir, self._pointer(index))

    def address(self, index: Lanes) -> Lanes:
        return _address(self._pointer(index))

    def _pointer(self, index: Lanes) -> ir.Value:
        return builder().gep(self._memory, [constant(0, i32).ir, index.to(i32).ir], inbounds=True)


def _pointer(offset: Lanes, dtype: DType = u8, count: int = 1) -> Any:
    module = builder().module
    if _NAME not in module.globals:
        ir.GlobalVariable(module, ir.ArrayType(llvm_type(u8), 0), _NAME, _SHARED).align = 1024  # as swizzling needs
    byte = builder().gep(module.globals[_NAME], [constant(0, i32).ir, offset.ir], inbounds=True)
    return builder().bitcast(byte, llvm_type(dtype, count).as_pointer(_SHARED))


def _address(pointer: ir.Value) -> Lanes:
    return Lanes(builder().ptrtoint(pointer, llvm_type(i32)), i32)


def load(offset: Lanes, dtype: DType, count: int = 1) -> Lanes:
    return Lanes(builder().load(_pointer(offset, dtype, count), align=count * dtype.itemsize), dtype)


def store(offset: Lanes, x: Lanes) -> None:
    builder().store(x.ir, _pointer(offset, x.dtype, len(x)), align=len(x) * x.dtype.itemsize)


def address_of(offset: Lanes) -> Lanes:
    """How asynchronous copies and other CTAs name a place."""
    return _address(_pointer(offset))


def start_copy(destination: Lanes, source: Lanes, size: int, present: Lanes | None = None) -> None:
    """Begin to copy `size` aligned bytes from device memory, unless the destination is negative.

    Past the first `present` bytes, zeros are written, at three times the instructions. Unless none is present, all must
    lie within the operand: compute-sanitizer counts them as read.
    """
    counted = [] if present is None else [present]
    copy = f"cp.async.{'cg' if size == memory.WIDEST else 'ca'}.shared.global [$0], [$1], {size}{', $2' * len(counted)}"
    statement(f"{{.reg .pred wanted; setp.ge.s32 wanted, $0, 0; @wanted {copy};}}", destination, source, *counted)


def copy_bytes(offset: Lanes, address: Lanes, size: int, present: Lanes) -> None:
    """Like `start_copy`, but to an offset, from any address, at once and slowly."""

    def one(byte: Lanes, _: None) -> None:
        value = branch(byte < present, lambda: memory.load(address + byte.to(i64), u8), lambda: constant(0, u8))
        store(offset + byte, value)

    loop(constant(0, i32), size, 1, one, None)


def finish_copies() -> None:
    statement("cp.async.wait_all;")
