"""What `layer.weight` gives: a read-only tensor of a packed weight's values, decoded for each computation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from quantplan.interop import torch_private
from quantplan.runtime.errors import UnsupportedError


class Decoded(Tensor):
    """It has the shape and the float type of the values, and no memory. So have its views, which are as read-only."""

    _decode: Callable[[], Tensor]
    _layer: str
    _codes: Tensor | None  # which a loader may replace, unless this is a view of a part

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: Any, decode: Any, layer: str, codes: Tensor | None = None) -> Any:
        with torch.inference_mode(False):
            self = torch_private.without_memory(cls, like, device)
        # Loaders leave marks on the tensors that they have set, and initialise any other.
        vars(self).update({} if codes is None else vars(codes), _decode=decode, _layer=layer, _codes=codes)
        return self

    def __init__(self, *arguments: Any) -> None: ...

    __torch_function__ = torch_private.no_torch_function()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for target in torch_private.written_by(func, args, kwargs or {}):
            if isinstance(target, cls):
                target._refuse()
        if not func.is_view:
            args, kwargs = torch_private.map_tensors(cls, lambda one: one._decode(), (args, kwargs or {}))
            return func(*args, **kwargs)
        if (composed := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return composed  # under inference mode `to` and `reshape` come here whole, and they may copy
        base, view = args[0], partial(_view, func, args[1:], kwargs or {})
        like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        if isinstance(likes := view(like), Tensor):
            codes = base._codes if func.overloadpacket is torch.ops.aten.detach else None
            return cls(likes, base.device, lambda: view(base._decode()), base._layer, codes)
        parts = enumerate(likes)
        return [cls(one, base.device, lambda at=at: view(base._decode())[at], base._layer) for at, one in parts]

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self._layer}: its weight is packed, so its values can only be read: "
            "layer.to_linear() gives a dense layer to change or train, and layer.packed has the codes"
        )

    def copy_(self, other: Any, non_blocking: bool = False) -> Any:
        """A loader may copy codes in, but nothing may copy values."""
        source, codes = stored(other), self._codes
        if (
            codes is None
            or not isinstance(source, Tensor)
            or (source.dtype, source.shape) != (codes.dtype, codes.shape)
        ):
            self._refuse()
        codes.copy_(source, non_blocking)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return self._refuse() if requires_grad else self

    data: Any = property(Tensor.detach, copy_)
    requires_grad: Any = property(lambda self: False, requires_grad_)
    untyped_storage: Any = _refuse
    __dlpack__: Any = _refuse

    def data_ptr(self) -> int:
        """It tells tied weights from others, but is no address: a kernel that read the codes would give garbage."""
        return self._refuse() if self._codes is None else self._codes.data_ptr() | 1 << 62

    def numpy(self, *, force: bool = False) -> Any:
        values = self._decode().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self._decode().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._decode()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Decoded({self._decode()!r})"


def _view(op: Any, args: Any, kwargs: Any, base: Tensor) -> Any:
    return op(base, *args, **kwargs)


def stored(value: Any) -> Any:
    """Return the codes behind a layer's `weight`, and anything else as it is."""
    return value._codes if isinstance(value, Decoded) and value._codes is not None else value
