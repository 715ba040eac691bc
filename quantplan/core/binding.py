"""The one validation path: from a call's arguments to the words that kernels take, or to an error."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from math import prod
from typing import Any

from quantplan.core.operands import Operand, check, span
from quantplan.core.scalars import is_number
from quantplan.core.shortcut import WORKSPACE_ALIGNMENT as WORKSPACE_ALIGNMENT
from quantplan.core.shortcut import WORKSPACE_WORD, Allocators, BoundCall, Distances, Shortcut, SoundCall, keep, learn
from quantplan.interop.arrays import HOST, Form, View, framework_of, is_torch_tensor, refusal
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.interop.streams import stream_handle
from quantplan.runtime.errors import InvalidProblemError, WorkspaceTooSmallError

_UNASKED = object()


def aligned(size: int) -> int:
    """Rounded up, so that what follows it in a workspace is as aligned as the start."""
    return size + -size % WORKSPACE_ALIGNMENT


def word_names(operands: Mapping[str, Operand]) -> tuple[str, ...]:
    """Name the words of a call: each operand's address, then its padding or a number's bits, and the workspace."""
    second = [f"{name}_padding" if one._rules.padded_rows else f"{name}_value" for name, one in operands.items()]
    return *operands, *second, "workspace"


class Binder:
    """Checks calls against a plan's operands."""

    def __init__(
        self,
        args_type: type,
        spare: Collection[str],
        operands: Mapping[str, Operand],
        gpu: int | None,
        workspace_size: int,
    ) -> None:
        self._args_type, self._gpu, self._workspace_size = args_type, gpu, workspace_size
        self._place = HOST if gpu is None else gpu
        self._names, self._operands = list(operands), list(operands.values())
        self._word_of = {name: word for word, name in enumerate(operands)}
        self._written = [name for name, operand in operands.items() if operand.role == "output"]
        self._written += ["workspace"] * bool(workspace_size)
        self._unused = [field.name for field in fields(args_type) if field.name not in (*operands, *spare)]
        self._readers = {name: partial(number_word, name, operand) for name, operand in operands.items()}
        self._usual_forms = [(o.shape, TRAITS[o.element].dtype.name, self._place, None, True) for o in self._operands]
        self._address_masks = [TRAITS[operand.element].dtype.itemsize - 1 for operand in self._operands]
        rules = enumerate((operand._rules for operand in self._operands), len(operands))
        self._padding_words = [word for word, one in rules if one.padded_rows or one.narrower]
        self._with_padding = lru_cache(maxsize=8)(self._spans_and_distances)
        self._shortcuts: list[Shortcut] = []
        self.latest: Shortcut = lambda args, workspace=None: None

    def bind(self, args: Any, stream: Any, workspace: Any = _UNASKED) -> BoundCall:
        if not isinstance(args, self._args_type):
            raise InvalidProblemError(f"args: expected {self._args_type.__name__}, got {type(args).__name__}")
        shortcut: Shortcut | None
        for shortcut in self._shortcuts:
            if bound := shortcut(args, workspace):
                words, handle, owners = bound
                handle = handle if stream is None else self._stream((), stream)
                break
        else:
            arguments = {name: getattr(args, name) for name in (*self._names, *self._unused)}
            arguments["workspace"] = workspace if self._workspace_size and is_torch_tensor(workspace) else None
            (words, handle, owners), shortcut = self.check(arguments, stream)
            if shortcut:
                keep(self._shortcuts, shortcut)
        if self._workspace_size and not words[WORKSPACE_WORD]:
            if workspace is not _UNASKED:
                owners = owners, self._bind_workspace(workspace, words, handle)
        elif shortcut:
            self.latest = shortcut
        return words, handle, owners

    def check(
        self, arguments: Mapping[str, Any], stream: Any, allocators: Allocators | None = None
    ) -> tuple[BoundCall, Shortcut | None]:
        """The full check, and a shortcut for calls like this one if there can be any. A workspace may be among them."""
        named = {name: arguments.get(name) for name in (*self._names, *self._unused)}
        values = [*named.values()]
        handle = self._stream(values, stream)
        words, owners = self._check_each(values, handle)
        spans, too_close = self._reach(words)
        word_of = self._word_of
        for a, b, least, most in too_close:
            if a != "workspace" and least < words[word_of[a]] - words[word_of[b]] < most:
                self._check_overlap(a, b, words)
        if self._workspace_size:
            named["workspace"] = workspace = arguments.get("workspace")
            if workspace is not None:
                owners += (self._bind_workspace(workspace, words, handle),)
        if not any(map(is_torch_tensor, owners)):
            return (words, handle, owners), None
        call = SoundCall(named, words, self._readers, spans, self._written, too_close, self._gpu)
        return (words, handle, owners), learn(call, allocators)

    def _bind_workspace(self, workspace: Any, words: list[int], stream: int) -> object:
        """Add the workspace to a call's words, and return what keeps it alive."""
        needed = self._workspace_size
        if workspace is None:
            raise WorkspaceTooSmallError("workspace", needed, 0)
        if not (view := _view("workspace", workspace, stream)):
            raise InvalidProblemError(f"workspace: expected a u8 array, got {type(workspace).__name__}")
        address, form, owner = view
        if form[1:] != ("uint8", self._place, None, True) or not address:
            check("workspace", Operand(form[0], ElementKind.U8, "output"), self._place, address, Form(*form), owner)
        if prod(form[0]) < needed:
            raise WorkspaceTooSmallError("workspace", needed, prod(form[0]))
        for name, size, start in zip(self._names, self._reach(words)[0].values(), words, strict=False):
            if -needed < address - start < size and start and size:
                raise InvalidProblemError(f"workspace: expected to lie apart from {name}, got an overlap")
        words[WORKSPACE_WORD] = address + -address % WORKSPACE_ALIGNMENT
        return owner

    def _check_each(self, values: Sequence[Any], stream: int) -> tuple[list[int], tuple[object, ...]]:
        count = len(self._names)
        words, owners = [0] * count + [operand._rules.absent for operand in self._operands] + [0, 0], []
        for position, name in enumerate(self._names):
            value = values[position]
            if view := _view(name, value, stream):
                address, form, owner = view
                if form != self._usual_forms[position] or address & self._address_masks[position] or not address:
                    operand = self._operands[position]
                    words[count + position] = check(name, operand, self._place, address, Form(*form), owner)
                words[position] = address
                owners.append(owner)
            elif value is not None or not self._operands[position].optional:
                words[count + position] = self._readers[name](value)
        for name, value in zip(self._unused, values[count:], strict=True):
            if value is not None:
                raise InvalidProblemError(f"{name}: expected None, as this plan has no such operand")
        return words, tuple(owners)

    def _stream(self, values: Sequence[Any], stream: Any) -> int:
        if self._gpu is None:
            if stream is not None:
                raise InvalidProblemError(f"stream: expected None for a plan on the CPU, got {stream!r}")
            return 0
        if stream is not None:
            return stream_handle(stream)
        for value in values:
            framework = framework_of(type(value))
            if framework and framework.current_stream:
                return framework.current_stream(value)
        return 0

    def _reach(self, words: list[int]) -> tuple[dict[str, int], list[Distances]]:
        """The bytes that each array of a call spans, and the distances at which two of them overlap."""
        return self._with_padding(*[words[word] for word in self._padding_words])

    def _spans_and_distances(self, *paddings: int) -> tuple[dict[str, int], list[Distances]]:
        padding_of, operands = (
            dict(zip(self._padding_words, paddings, strict=True)),
            dict(zip(self._names, self._operands, strict=True)),
        )
        spans = {
            name: span(operands[name], padding_of.get(word, 0)) for word, name in enumerate(operands, len(operands))
        }
        if self._workspace_size:
            spans["workspace"] = self._workspace_size
        pairs = [(a, b) for at, a in enumerate(self._written) for b in spans if b not in self._written[at:]]
        return spans, [(a, b, -spans[a], spans[b]) for a, b in pairs if spans[a] and spans[b]]

    def _check_overlap(self, a: str, b: str, words: list[int]) -> None:
        first, second = self._word_of[a], self._word_of[b]
        output, other, at, other_at = self._operands[first], self._operands[second], words[first], words[second]
        allowed = other.role == "input" and output._rules.in_place and other._rules.in_place
        same_padding = words[len(self._names) + first] == words[len(self._names) + second]
        if at and other_at and not (allowed and at == other_at and output.nbytes == other.nbytes and same_padding):
            place = b + " or exactly in its place" * allowed
            raise InvalidProblemError(f"{a}: expected to lie apart from {place}, got an overlap")


def _view(name: str, value: object, stream: int) -> View | None:
    """`None` if the value is no array."""
    framework = framework_of(type(value))
    try:
        return framework.view(value, stream) if framework else None
    except Exception as error:
        raise refusal(name, value, error) from error


def number_word(name: str, operand: Operand, value: object) -> int:
    read = operand._rules.number
    if read is None or not (type(value) in (float, int) or is_number(value)):
        expected = f"an array of shape {operand.shape}" if read is None else "a number or a one-element array"
        raise InvalidProblemError(f"{name}: expected {expected}, got {None if value is None else type(value).__name__}")
    try:
        return read(value)
    except (ValueError, OverflowError) as error:
        raise InvalidProblemError(f"{name}: {error}") from None
