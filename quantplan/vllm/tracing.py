"""Learning from a model's own `load_weights` where each packed weight goes.

Only a model's code in vLLM knows how it renames, fuses, reorders and shards its weights, and it does that by slicing
and copying tensors. So it is given a `Source` for each packed weight, and each layer's parameter is a `Destination`.
Neither has any memory. A copy from one to the other tells which rows and columns belong where in this rank's `Shard`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger

from quantplan.checkpoints.stored import blaming
from quantplan.interop import torch_private
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch import PackedWeight

logger = init_logger(f"vllm.{__name__}")
aten = torch.ops.aten
_KEEPING = aten.clone, aten._to_copy, aten.detach, aten.alias
_REARRANGING = aten.cat, aten.stack, aten.index, aten.index_select


@dataclass(frozen=True, eq=False)
class Origin:
    """A packed layer of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    has_bias: bool  # that is not all zeros


@dataclass(eq=False)
class Shard:
    """What has been loaded of one parameter: runs of packed rows, and floats for any others."""

    name: str
    like: Tensor  # on the meta device
    device: torch.device
    packed: dict[int, PackedWeight] = field(default_factory=dict)  # by their first rows
    origins: set[Origin] = field(default_factory=set)
    floats: Tensor | None = None
    is_closed: bool = False

    def __post_init__(self) -> None:
        self.loaded = torch.zeros(self.like.shape[:-1], dtype=torch.bool, device="cpu")  # for each row

    def dense(self) -> Tensor:
        """Return the floats, which are zeros wherever none were loaded."""
        if self.is_closed:
            raise UnsupportedError(f"{self.name}: the model used this weight again after it was quantized: skip it")
        if self.floats is None:
            self.floats = torch.zeros_like(self.like, device=self.device)
        return self.floats

    def unpack(self) -> None:
        """Turn the packed rows into floats, for a model that computes with them while it loads."""
        for start, weight in self.packed.items():
            _warn_of_floats(self.name)
            self.dense()[start : start + weight.shape[0]] = weight.dequantize(self.like.dtype)
        self.packed.clear()

    def mark(self, view: Tensor) -> None:
        """Count as loaded the rows that a view of `like` lies in."""
        k, first = self.like.shape[-1], int(view.storage_offset())
        axes = [(size, stride // k) for size, stride in zip(view.shape, view.stride(), strict=True) if stride >= k]
        if view.numel():
            self.loaded.as_strided([size for size, _ in axes], [stride for _, stride in axes], first // k).fill_(True)

    def close(self) -> None:
        self.packed, self.floats, self.is_closed = {}, None, True


class _Traced(Tensor):
    def __init__(self, *arguments: Any) -> None: ...

    __torch_function__ = torch_private.no_torch_function()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Follow an op that only moves elements. Do any other on real values."""
        kwargs, first = kwargs or {}, args[0][0] if isinstance(args[0], list | tuple) else args[0]
        if func.is_view and (composed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return composed
        if isinstance(first, _Traced) and (result := first._follow(func, args, kwargs)) is not NotImplemented:
            return result
        written = [one for one in torch_private.written_by(func, args, kwargs) if isinstance(one, _Traced)]
        for one in written:
            one._before_write()
        args, kwargs = torch_private.map_tensors(_Traced, lambda one: one._real(), (args, kwargs))
        result = func(*args, **kwargs)
        return written[0] if written else result

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _before_write(self) -> None:
        raise NotImplementedError

    def _real(self) -> Tensor:
        raise NotImplementedError


class Source(_Traced):
    """Elements of a packed weight. `_rows` and `_columns` have its shape, and tell where each came from."""

    _origin: Origin
    _weight: PackedWeight
    _rows: Tensor
    _columns: Tensor

    @staticmethod
    def __new__(cls: Any, origin: Origin, weight: PackedWeight, rows: Tensor, columns: Tensor) -> Any:
        self = torch_private.without_memory(
            cls, torch.empty(rows.shape, dtype=weight.dtype, device="meta"), weight.device
        )
        vars(self).update(_origin=origin, _weight=weight, _rows=rows, _columns=columns)
        return self

    @classmethod
    def whole(cls, origin: Origin, weight: PackedWeight) -> Any:
        rows, columns = (torch.arange(extent, dtype=torch.int32, device="cpu") for extent in weight.shape)
        return cls(origin, weight, rows[:, None].expand(weight.shape), columns.expand(weight.shape))

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        kind = func.overloadpacket
        if kind in _KEEPING:
            return Source(self._origin, self._weight, self._rows, self._columns)
        joined = args[0] if isinstance(args[0], list | tuple) else ()
        is_one_weight = all(isinstance(one, Source) and one._origin is self._origin for one in joined)
        if not (func.is_view or kind is aten._unsafe_view or (kind in _REARRANGING and is_one_weight)):
            return NotImplemented
        func = aten.reshape if kind in (aten.view, aten._unsafe_view) else func

        def moved(name: str) -> Any:
            own = torch_private.map_tensors(
                Tensor, lambda one: vars(one)[name] if isinstance(one, Source) else one.cpu(), args
            )
            return func(*own, **kwargs)

        rows, columns = moved("_rows"), moved("_columns")
        if isinstance(rows, Tensor):
            return Source(self._origin, self._weight, rows, columns)
        return [Source(self._origin, self._weight, *each) for each in zip(rows, columns, strict=True)]

    def _before_write(self) -> None:
        raise UnsupportedError(f"{self._origin.name}: expected floats, as the model changes this weight while it loads")

    def _real(self) -> Tensor:
        _warn_of_floats(self._origin.name)
        return self._weight.dequantize()[self._rows.to(self.device), self._columns.to(self.device)]

    def cut(self) -> PackedWeight:
        """Return these elements of the weight, on memory that keeps no others alive."""
        rows, columns, weight = self._rows[:, 0], self._columns[0], self._weight
        if not (_is_constant(self._rows, 1) and _is_constant(self._columns, 0) and _is_run(columns)):
            raise UnsupportedError("expected floats, as the model transposes this weight or reorders its columns")
        if len(columns) < weight.shape[1]:
            weight = weight.columns(int(columns[0]), int(columns[-1]) + 1)
        if not _is_run(rows):
            return weight.gather(rows.contiguous().to(weight.device))
        weight = weight.rows(int(rows[0]), int(rows[-1]) + 1)
        return weight.to(weight.device, copy=weight.shape != self._weight.shape)


class Destination(_Traced):
    """The elements of a `Shard` that `_view` has of its `like`."""

    _shard: Shard
    _view: Tensor

    @staticmethod
    def __new__(cls: Any, shard: Shard, view: Tensor) -> Any:
        self = torch_private.without_memory(cls, view, shard.device)
        vars(self).update(_shard=shard, _view=view)
        return self

    def _assign(self, values: Tensor) -> None:
        self.copy_(values)

    data: Any = property(Tensor.detach, _assign)

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        shard, view = self._shard, self._view
        if func.is_view:
            return torch_private.map_tensors(
                Tensor, lambda one: Destination(shard, one), func(view, *args[1:], **kwargs)
            )
        zeroes = func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)
        if func is aten.copy_.default and isinstance(source := args[1], Source) and self._is_whole_rows(source):
            if view.numel():
                with blaming(source._origin.name):
                    shard.packed[int(view.storage_offset()) // view.shape[1]] = source.cut()
                shard.origins.add(source._origin)
        elif not (zeroes and shard.floats is None and not self._covers_packed()):  # padding needs no memory
            return NotImplemented
        shard.mark(view)
        return self

    def _is_whole_rows(self, source: Source) -> bool:
        view = self._view
        is_matrix = self._shard.like.dim() == view.dim() == 2 and view.shape == source.shape
        return is_matrix and view.is_contiguous() and view.shape[1] == self._shard.like.shape[1]

    def _covers_packed(self) -> bool:
        view, k = self._view, self._shard.like.shape[-1]
        first = int(view.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        runs = self._shard.packed.items()
        return bool(view.numel()) and any(first < (at + one.shape[0]) * k and at * k <= last for at, one in runs)

    def _before_write(self) -> None:
        self._shard.mark(self._view)

    def _real(self) -> Tensor:
        if self._covers_packed():
            self._shard.unpack()
        return self._shard.dense().as_strided(self._view.shape, self._view.stride(), self._view.storage_offset())


def _is_constant(indices: Tensor, axis: int) -> bool:
    return not indices.stride(axis) or bool((indices == indices.narrow(axis, 0, 1)).all())


def _is_run(indices: Tensor) -> bool:
    return bool((indices.diff() == 1).all())


def _warn_of_floats(name: str) -> None:
    logger.warning_once("%s is held as floats: the model's code in vLLM does not let it stay packed", name)
