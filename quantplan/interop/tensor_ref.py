"""An operand described by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import TYPE_CHECKING, Any

from quantplan.interop.devices import device_name
from quantplan.interop.elements import ElementKind, ElementLike
from quantplan.runtime.errors import InvalidProblemError


@dataclass(frozen=True, slots=True)
class TensorRef:
    """Memory that no supported framework owns. The caller vouches for it, and keeps it alive."""

    pointer: int
    """The address of the first element."""
    byte_length: int
    """How many bytes from `pointer` on belong to the tensor's buffer."""
    shape: tuple[int, ...]
    """In elements."""
    strides: tuple[int, ...] | None
    """In elements; `None` for dense row-major."""
    element: ElementKind
    """As stored, so `u8` for packed data."""
    device: Any
    """Whatever `select` takes as a device."""

    if TYPE_CHECKING:  # it takes more than it stores

        def __init__(
            self,
            pointer: int,
            byte_length: int,
            shape: Sequence[int],
            strides: Sequence[int] | None,
            element: ElementLike,
            device: Any,
        ) -> None: ...

    def __post_init__(self) -> None:
        readers = {
            "pointer": _natural,
            "byte_length": _natural,
            "shape": lambda shape: tuple(map(_natural, shape)),
            "strides": lambda strides: None if strides is None else tuple(map(index, strides)),
            "element": ElementKind,
            "device": device_name,
        }
        for name, read in readers.items():
            try:
                object.__setattr__(self, name, read(getattr(self, name)))
            except (TypeError, ValueError) as error:
                raise InvalidProblemError(f"TensorRef.{name}: {error}") from None
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise InvalidProblemError(
                f"TensorRef.strides: expected one for each axis of {self.shape}, got {self.strides}"
            )


def _natural(value: Any) -> int:
    if not 0 <= index(value) < 2**63:
        raise ValueError(f"expected an integer from 0 to 2^63, got {value}")
    return index(value)
