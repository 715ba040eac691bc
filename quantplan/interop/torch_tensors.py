"""The many things that are a `torch.Tensor`, and yet have no elements at the address that they give."""

import sys
from operator import mul
from typing import Any

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError


def vet_memory(tensor: Any) -> None:
    """Raise unless each of the tensor's elements lies where its address and strides say."""
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        layout = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise UnsupportedError(f"expected a dense tensor, got a {layout} one")
    if not (count := tensor.numel()) or not (tensor.is_cpu or tensor.is_cuda):
        return
    if not (storage := _storage(tensor)):
        raise InvalidProblemError(
            f"expected a tensor with memory of its own, got a {type(tensor).__name__} whose storage is "
            "freed, or only stands for another's"
        )
    if not tensor.is_contiguous():
        count = 1 + sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    if (needed := (tensor.storage_offset() + count) * tensor.element_size()) > storage:
        raise InvalidProblemError(f"expected a storage of at least {needed} bytes, got one shrunk to {storage}")


def _storage(tensor: Any) -> int:
    """The bytes that are really there."""
    try:
        storage = tensor.untyped_storage()
        return int(storage.nbytes()) if storage.device.type != "meta" and storage.data_ptr() else 0
    except RuntimeError:  # as for a wrapper, whose storage only has a size
        return 0


def is_traced() -> bool:
    """Whether `jit.trace` or `make_fx` is recording what is done to tensors."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(sys.modules["torch"].jit.is_tracing() or (proxies and proxies.get_proxy_mode()))
