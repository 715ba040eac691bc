"""Loads and stores at integer addresses."""

from typing import Any

from quantplan_kernels.dsl.lanes import DType, Lanes, builder, constant, each, join, llvm_type, u32, unsigned
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.dsl.target import Primitive, target

WIDEST = 16  # bytes in a GPU thread's widest access
LINE = 128  # and in a line of its caches
_GLOBAL = 1  # NVVM's address space for device memory


def load(address: Lanes, dtype: DType, count: int = 1) -> Lanes:
    """`count` neighbours. On the GPU, `address` is a multiple of their size, or of `WIDEST` if that is less."""
    size = count * dtype.itemsize
    unit, piece = _access(dtype, size)
    alignment = _alignment(piece)
    pieces = [
        Lanes(builder().load(_pointer(address + offset, unit, piece), align=alignment), unit)
        for offset in range(0, size, piece)
    ]
    return join(pieces).view(dtype)


@Primitive
def gather(addresses: Lanes, dtype: DType) -> Lanes:
    """One value from each address."""
    return join([load(address, dtype) for address in addresses])


@Primitive
def gather_ahead(addresses: Lanes, dtype: DType) -> Lanes:
    """The same, of unsigned integers and as u32, where what follows each will soon be wanted too."""
    return gather(addresses, dtype).to(u32)


@Primitive
def gather_ahead_if(condition: Lanes, addresses: Lanes, dtype: DType, otherwise: Lanes) -> Lanes:
    """Unless the condition holds, nothing is read."""
    return branch(condition, lambda: gather_ahead(addresses, dtype), lambda: otherwise)


def store(address: Lanes, x: Lanes, *, streaming: bool = False) -> None:
    """Write neighbours, aligned as for `load`. Streaming ones skip the CPU's caches, and are aligned as on the GPU."""
    size = len(x) * x.dtype.itemsize
    unit, piece = _access(x.dtype, size)
    units = x.view(unit)
    for offset in range(0, size, piece):
        part = units[offset // unit.itemsize : (offset + piece) // unit.itemsize]
        written = builder().store(part.ir, _pointer(address + offset, unit, piece), align=_alignment(piece))
        if streaming:
            written.align = min(piece, WIDEST)
            written.set_metadata("nontemporal", builder().module.add_metadata([constant(1, u32).ir]))


def misalignment(address: Lanes, size: int) -> Lanes:
    """Zero where an access of `size` bytes may start."""
    return address & (_alignment(min(size, WIDEST)) - 1)


def from_word(word: Any, dtype: DType) -> Any:
    """The value whose bits the host put in the low end of a launch argument, or of each of a tuple of them."""
    return each(lambda one: one.to(unsigned(dtype)).view(dtype), word)


def _access(dtype: DType, size: int) -> tuple[DType, int]:
    """The type to move `size` bytes as, and the bytes in one instruction. A GPU keeps narrow values packed in words."""
    if target().backend == "cpu":
        return dtype, size
    return (u32 if size >= 4 > dtype.itemsize else dtype), min(size, WIDEST)


def _alignment(size: int) -> int:
    return 1 if target().backend == "cpu" else size


def _pointer(address: Lanes, unit: DType, size: int) -> Any:
    space = _GLOBAL if target().backend == "cuda" else 0
    return builder().inttoptr(address.ir, llvm_type(unit, size // unit.itemsize).as_pointer(space))
