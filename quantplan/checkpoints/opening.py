"""From what a user names to a `Checkpoint`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.folder import Folder
from quantplan.checkpoints.gguf.files import GgufFiles
from quantplan.checkpoints.repository import Repository
from quantplan.runtime.errors import InvalidProblemError

_NO_MODEL = re.compile(r"mmproj|imatrix|^\.|-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)  # or a later part of one


def locate(
    name_or_path: str | os.PathLike[str], gguf_file: str | os.PathLike[str] | None, hub: Mapping[str, Any]
) -> tuple[Repository, str | None]:
    """Return where its files are, and the name of the GGUF file there if it is one. `hub` has `HUB_OPTIONS`."""
    name = os.path.expanduser(name_or_path)
    if gguf_file is not None:
        return Repository(name, hub), os.fspath(gguf_file)
    if os.path.isdir(name):
        return Repository(name, hub), _only_gguf(Path(name, hub.get("subfolder") or ""))
    if os.path.isfile(name):
        return Repository(str(Path(name).parent), hub), Path(name).name
    if name.lower().endswith((".gguf", ".safetensors")):
        raise InvalidProblemError(f"{name}: expected this file, got none")
    return Repository(name, hub), None


def open_checkpoint(repository: Repository, gguf_file: str | None, device: torch.device, **options: Any) -> Checkpoint:
    """`options` are those of `Folder`."""
    if gguf_file is None:
        return Folder(repository, device, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise InvalidProblemError(f"{given[0]}: expected none, as {gguf_file} is a GGUF file")
    return GgufFiles(repository, gguf_file, device)


def _only_gguf(folder: Path) -> str | None:
    if any(folder.glob("*.safetensors")):
        return None
    names = sorted(path.name for path in folder.glob("*.[gG][gG][uU][fF]") if not _NO_MODEL.search(path.name))
    if len(names) > 1:
        raise InvalidProblemError(f"gguf_file: expected one of those in {folder}: {', '.join(names)}")
    return next(iter(names), None)
