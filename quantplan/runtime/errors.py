"""What `select`, `can_implement` and `run` raise, always before a byte is written."""


class QuantPlanError(Exception):
    """The base of every error that is not a descriptor's `pydantic.ValidationError`."""


class InvalidProblemError(QuantPlanError, ValueError):
    """An argument does not fit the plan: its shape, element, device, value or overlap is wrong, or it is missing."""


class UnsupportedError(QuantPlanError):
    """The problem is sound, but no kernel serves it on this device, in this layout or with this preference."""


class MisalignedOperandError(QuantPlanError):
    """An operand's address is not a multiple of the size of its own element."""


class _TooSmallError(QuantPlanError):
    def __init__(self, name: str, needed: int, got: int) -> None:
        super().__init__(name, needed, got)
        self.needed = needed
        self.got = got

    def __str__(self) -> str:
        return f"{self.args[0]}: expected at least {self.needed} bytes, got {self.got}"


class BufferTooSmallError(_TooSmallError):
    """A `TensorRef` has `got` bytes where its shape needs `needed`."""


class WorkspaceTooSmallError(_TooSmallError):
    """The workspace has `got` bytes (0 if there is none) where the plan needs `needed`."""


class DriverError(QuantPlanError):
    """A CUDA call failed. The message has CUDA's name for the error."""
