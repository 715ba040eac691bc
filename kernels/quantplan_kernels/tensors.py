"""A kernel's operands: a launch argument that holds an address, and the format of what lies there."""

from dataclasses import dataclass

from quantplan_kernels import memory
from quantplan_kernels.formats import Format
from quantplan_kernels.lanes import Lanes, broadcast
from quantplan_kernels.primitives import branch
from quantplan_kernels.tracing import Arguments


@dataclass(frozen=True)
class Tensor:
    """A dense operand, indexed by element."""

    name: str
    format: Format

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        bits = self.format.bits
        offset = index >> 1 if bits == 4 else index * (bits // 8)
        return self.base(p) + offset

    def base(self, p: Arguments) -> Lanes:
        address: Lanes = getattr(p, self.name)
        return address

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        """Zero if `lanes` elements can be moved at once, from any index that is a multiple of `lanes`."""
        return memory.misalignment(self.base(p), lanes * self.format.bits // 8)

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        """The stored bits of `lanes` elements from each index."""
        address, storage = self.address(p, index), self.format.storage
        if len(index) > 1:
            return memory.gather(address, storage)
        return memory.load(address, storage, lanes // self.format.per_byte)

    def store(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        memory.store(self.address(p, index), raw)


class OptionalTensor(Tensor):
    """An operand that may have no address. Then `<name>_value` holds the number given in its place, or 0."""

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        load = super().load
        value = broadcast(memory.from_word(getattr(p, f"{self.name}_value"), self.format.storage), len(index) * lanes)
        return branch(self.base(p) != 0, lambda: load(p, index, lanes), lambda: value)
