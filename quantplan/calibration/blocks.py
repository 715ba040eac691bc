"""Running a model one block at a time, so that the rest of it can stay in the host's memory.

The model's own `forward` runs for every block and batch, so masks and positions are always its own. The blocks before
the current one return what the last of them gave, and the call ends with the current one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantplan.runtime.errors import UnsupportedError


class _BlockEndedError(Exception):
    pass


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise _BlockEndedError


class BlockRunner:
    """`call` runs `model` on a batch. Enter it, `run` each block in turn, and then take the `outputs`."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        call: Callable[[Tensor], Any],
        batches: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._model, self._blocks, self._call, self._device = model, blocks, call, device
        self._batches = [batch.to(device) for batch in batches]
        self._latest: list[Any] = [None] * len(batches)  # for each batch, the result of the last block that ran

    def __enter__(self) -> "BlockRunner":
        if meta := [name for name, one in self._model.named_parameters() if one.is_meta]:
            raise UnsupportedError(f"{meta[0]}: expected its values, got none: load the model whole, on the CPU")
        within = {module for block in self._blocks for module in block.modules()}
        self._exits = ExitStack()
        self._exits.enter_context(_moved([one for one in self._model.modules() if one not in within], self._device))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def run(self, number: int) -> None:
        """Put every batch through this block, which is on the device only for so long."""
        block, forward = self._blocks[number], self._blocks[number].forward

        def recording(*args: Any, **keywords: Any) -> NoReturn:
            self._latest[index] = forward(*args, **keywords)
            raise _BlockEndedError

        later = _forwarding(self._blocks[number + 1 :], _stop)  # in case the model passes over this one
        with _moved(block.modules(), self._device), _forwarding([block], recording), later:
            for index, batch in enumerate(self._batches):
                with self._replaying(number, index), suppress(_BlockEndedError):
                    self._call(batch)

    def outputs(self) -> Iterator[Any]:
        """Yield the model's result for each batch."""
        for index, batch in enumerate(self._batches):
            with self._replaying(len(self._blocks), index):
                output = self._call(batch)
            yield output

    def _replaying(self, count: int, index: int) -> Any:
        return _forwarding(self._blocks[:count], lambda *_, **__: self._latest[index])


@contextmanager
def _forwarding(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in modules}
    try:
        for module in own:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in own.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": earlier} if earlier else {})


@contextmanager
def _moved(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """The modules have copies of their own tensors on `device`, and then the originals again, with no copy back."""
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    originals, copies = [dict(table) for table in tables], dict[Tensor, Tensor]()
    try:
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor.device != device:
                    if tensor not in copies:
                        copies[tensor] = tensor.detach().to(device)
                    table[name] = copies[tensor]
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
