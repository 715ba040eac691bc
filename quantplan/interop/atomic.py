"""Writing a file, or the files of a model, all or nothing.

Everything is written to a hidden draft in the folder that it is meant for, so the folder may be a mount point or the
current directory, and its parent may be read-only. Names are replaced and never written through, so the targets of
links stay as they were.

One rename cannot replace several files. So each name first becomes a symbolic link through one switch, which changes
nothing that a reader sees. One rename turns the switch, and then the files take the links' places:

    config.json -> .quantplan-1f2e3d4c/current/config.json
    .quantplan-1f2e3d4c/current -> old, and then new
    .quantplan-1f2e3d4c/old/config.json, a hard link to the old file
    .quantplan-1f2e3d4c/new/config.json

A draft is cleared away after an exception, SIGTERM or SIGHUP. One that SIGKILL leaves is cleared by the next write to
that folder, and until then the model's files may be links into it. So is one that a signal leaves in a thread other
than the main one, where Python cannot set a handler.

The limits, which all concern a kill in the instant in which the files are swapped:

- A file system without links, such as exFAT or a mounted bucket, has no switch. There the old files are moved aside and
  the new ones in. The folder may be left with no config, though never with a mixture, until the next write mends it.
- vLLM takes any `*.safetensors` for weights. It may fail to open the folder if the old weights were not in
  `model.safetensors` or its shards alone.
"""

import errno
import json
import os
import re
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantplan.runtime.errors import InvalidProblemError, QuantPlanError

_PREFIX = ".quantplan-"
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_TRANSFORMERS_WEIGHTS = re.compile(  # either group is the `variant` of `save_pretrained`
    r"(?:pytorch_)?model(?:\.(.+?))?(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)(?:\.index(?:\.(.+))?\.json)?"
)
_OF_A_MODEL = re.compile(  # Mistral's and AutoGPTQ's weights, and what would describe new weights wrongly
    r"(consolidated|gptq_model-).*\.safetensors(\.index\.json)?|(generation|quantize|quant|hf_quant)_config\.json"
)
_NO_LINKS = errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]
_TO_FOLDER = "../../"  # from a side of the switch


class _WriteError(QuantPlanError, OSError):
    def __str__(self) -> str:
        return f"{self.filename}: cannot write it: {self.strerror}"


@contextmanager
def replacing_file(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write. If the block ends with no exception, that file takes the place of `target`."""
    target = Path(os.path.expanduser(target))
    if not target.parent.is_dir():
        raise InvalidProblemError(f"{target}: expected it in a folder that exists")
    if target.exists() and not target.is_file():
        raise InvalidProblemError(f"{target}: expected the name of a plain file")
    with _unwinding_on_signals(), _blaming(target), _draft_in(target.parent.resolve()) as draft:
        yield (file := draft / "new" / target.name)
        _make_ready(file, target)
        file.replace(draft.parent / target.name)


@contextmanager
def replacing_model(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder to write a model into. If the block ends with no exception, that replaces `folder`'s.

    Wherever this is stopped, `folder` opens as the old model or the new one. If weights were written, the old ones of
    the same `variant` go, with their index and their generation and quantization configs. Other files stay, unless one
    of the same name was written. A subfolder is put in place in the same way, ahead of the model and apart from it.

    `folder` is made if need be, and may start with `~`. A full disk or a lack of permission raises a `QuantPlanError`
    that is also an `OSError`, and names `folder`.
    """
    folder = Path(os.path.expanduser(folder))
    if folder.exists() and not folder.is_dir():
        raise InvalidProblemError(f"{folder}: expected a folder, got a file")
    with _unwinding_on_signals(), _blaming(folder), _made(folder.resolve()) as place, _draft_in(place) as draft:
        yield draft / "new"
        for subfolder in filter(Path.is_dir, _entries(draft / "new")):
            with replacing_model(place / subfolder.name) as inner:
                for entry in _entries(subfolder):
                    shutil.move(entry, inner)
            subfolder.rmdir()
        if written := {file.name for file in _entries(draft / "new")}:
            for name in written:
                _make_ready(draft / "new" / name, place / name)
            with _taking_turns(place):
                _commit(draft, written | _outdated(place, written))
                _settle(draft)


def _outdated(folder: Path, written: set[str]) -> set[str]:
    """The files of the old model that must not outlive it."""

    def variant(name: str) -> str | None:
        match = _TRANSFORMERS_WEIGHTS.fullmatch(name)
        return match and (match[1] or match[2] or "")

    variants = {*map(variant, written)} - {None}
    names = {entry.name for entry in _entries(folder) if not entry.is_dir()}
    outdated = {name for name in names if variant(name) in variants}
    if "" in variants:
        outdated |= {*filter(_OF_A_MODEL.fullmatch, names)}
        with suppress(FileNotFoundError, AttributeError, LookupError, TypeError, ValueError):  # no index, or a bad one
            shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
            outdated |= {name for name in names.intersection(shards) if name.endswith(".safetensors")}
    return outdated


def _make_ready(file: Path, target: Path) -> None:
    """Flush it to the disk, which may only now say that it is full, and keep it as private as `target` is."""
    if target.is_dir():
        raise InvalidProblemError(f"{target}: expected a file or nothing, got a folder")
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
    if target.is_file() and not target.is_symlink():
        with suppress(PermissionError, FileNotFoundError):  # it has no modes, or another writer has just removed it
            shutil.copymode(target, file)


def _commit(draft: Path, names: set[str]) -> None:
    """Make the new files the ones that count. `_settle` then moves them to their places."""
    folder = draft.parent
    present = [name for name in sorted(names) if os.path.lexists(folder / name)]
    try:
        (draft / "current").symlink_to("old")
        (draft / "old").mkdir()
        for name in present:
            if (folder / name).is_symlink():
                (draft / "old" / name).symlink_to(os.path.join(_TO_FOLDER, os.readlink(folder / name)))
            else:
                os.link(folder / name, draft / "old" / name)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        (draft / "aside").mkdir()
        for name in sorted(present, key=lambda name: name != _CONFIG):
            (folder / name).replace(draft / "aside" / name)
        (draft / "new").replace(draft / "ready")
        return
    if _WEIGHTS in names and sum(name.endswith(".safetensors") for name in names) > 1:
        names = names | {_INDEX}
        _hide_other_shards(draft)
    for name in sorted(names, key=lambda name: name != _INDEX):
        _link(folder / name, _through_switch(draft, name), draft)
    _link(draft / "current", "new", draft)


def _hide_other_shards(draft: Path) -> None:
    """Give a single file an index for the time being, or vLLM would try the links that lead to the other side's."""
    (draft / "index").write_text(json.dumps({"metadata": {}, "weight_map": {"": _WEIGHTS}}))
    for side in draft / "old", draft / "new":
        if (side / _WEIGHTS).exists() and not os.path.lexists(side / _INDEX):
            (side / _INDEX).symlink_to("../index")


def _settle(draft: Path) -> None:
    """Give the folder the files that count, the old or the new, and remove the draft. Any step may be the last."""
    if draft.is_symlink() or not draft.exists():
        return
    folder, side = draft.parent, draft / ("new" if _link_text(draft / "current") == "new" else "old")
    files = {entry.name for entry in _entries(side)}
    for entry in sorted(_entries(folder), key=lambda entry: entry.name == _INDEX):
        if _link_text(entry) == _through_switch(draft, entry.name):
            text = _link_text(side / entry.name)
            if entry.name not in files or text == "../index":
                entry.unlink()
            elif text and side.name == "old":
                _link(entry, text.removeprefix(_TO_FOLDER), draft)
            else:
                (side / entry.name).replace(entry)
    if (draft / "ready").exists() and (draft / "aside").exists():
        shutil.rmtree(draft / "aside")
    for entry in sorted(_entries(draft / "aside") + _entries(draft / "ready"), key=lambda entry: entry.name == _CONFIG):
        if not os.path.lexists(folder / entry.name):
            entry.replace(folder / entry.name)
    shutil.rmtree(draft)


def _through_switch(draft: Path, name: str) -> str:
    return f"{draft.name}/current/{name}"


def _link(path: Path, text: str, draft: Path) -> None:
    """Replace `path` by a symbolic link, in one step."""
    (draft / "link").unlink(missing_ok=True)
    (draft / "link").symlink_to(text)
    (draft / "link").replace(path)


def _link_text(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else []


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """A draft has a lock file beside it, which is locked for as long as its writer lives."""
    with _taking_turns(folder):
        for abandoned in folder.glob(f"{_PREFIX}{'[0-9a-f]' * 8}.lock"):
            with suppress(OSError), abandoned.open("r+") as file:  # it may be another user's
                if _lock(file.fileno(), wait=False):
                    _clear(abandoned.with_suffix(""))
    draft = folder / (_PREFIX + secrets.token_hex(4))
    try:
        with draft.with_suffix(".lock").open("x") as lock:
            _lock(lock.fileno(), wait=True)
            try:
                (draft / "new").mkdir(parents=True)
                yield draft
            finally:
                _settle(draft)
    finally:
        try:
            _clear(draft)
        except BaseException:  # such as a second Ctrl-C
            _clear(draft)
            raise


def _clear(draft: Path) -> None:
    _settle(draft)
    draft.with_suffix(".lock").unlink(missing_ok=True)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Two writers on one machine do not swap a folder's files at once."""
    with ExitStack() as stack:
        with suppress(PermissionError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            _lock(descriptor, wait=True)
        yield


def _lock(descriptor: int, wait: bool) -> bool:
    """Whether it is now ours, until it is closed. Where there are no locks, no draft is taken for abandoned."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


@contextmanager
def _made(folder: Path) -> Iterator[Path]:
    """Folders that are made here go again if the block fails."""
    missing = [one for one in (folder, *folder.parents) if not one.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except BaseException:
        for one in missing:
            with suppress(OSError):
                one.rmdir()
        raise


@contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """The system's errors name a file of the draft, or none. The user knows only `target`."""
    try:
        yield
    except OSError as error:
        path = Path(str(error.filename))
        if error.errno in _NO_ROOM or _PREFIX in str(path) or target.resolve().is_relative_to(path):
            raise _WriteError(error.errno, error.strerror, str(target)) from error
        raise


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once still ends it, but after the block has cleared up."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    endings = _ENDINGS if threading.current_thread() is threading.main_thread() else []
    fatal = [number for number in endings if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
