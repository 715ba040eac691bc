"""Stopping a write at its n-th file operation. As a program, it does so for every n, to models of a few bytes."""

import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from quantplan.interop.atomic import replacing_model

INDEX = "model.safetensors.index.json"
OTHERS = {"tokenizer.json": "kept"}
WAYS = "full disk", "Ctrl-C", "SIGTERM", "SIGKILL"

_OPERATIONS = {"open", "os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
_NOT_REACHED = 77


def stopped(write, step, how):
    """The exit status of a forked process that is stopped so in `write`, or `None` if that has fewer steps."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return None if status == _NOT_REACHED else status
    steps = count()

    def stop(event, _):
        if event in _OPERATIONS and next(steps) == step:
            if how.startswith("SIG"):
                signal.raise_signal(signal.Signals[how])
            raise KeyboardInterrupt if how == "Ctrl-C" else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        sys.addaudithook(stop)
        write()
        os._exit(0 if next(steps) > step else _NOT_REACHED)
    finally:
        os._exit(1 if next(steps) > step else _NOT_REACHED)


def model_files(text, shards):
    if not shards:
        return {}
    names = [f"model-{one + 1:05}-of-{shards:05}.safetensors" for one in range(shards)]
    index = {INDEX: json.dumps({"weight_map": dict(enumerate(names))})} if shards > 1 else {}
    weights = names if index else ["model.safetensors"]
    return dict.fromkeys(["config.json", "generation_config.json", *weights], text) | index


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def _refuse(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def _stop_everywhere(root, old, new, setting):
    def write():
        if setting == "no_links":
            os.symlink = os.link = _refuse
        with replacing_model(folder) as draft:
            write_files(draft, model_files("new", new))

    os.fsync, stops = lambda _: None, {}  # it takes most of the time, and a stopped process does not need it
    for how in WAYS:
        for step in count():
            folder, files = root / f"{how} {step}" / "model", model_files("old", old) | OTHERS
            is_linked = setting in ("symlinks", "hard_links")
            write_files(folder, {} if is_linked else files)
            write_files(folder.parent / "blobs", files if is_linked else {})
            for blob in (folder.parent / "blobs").iterdir():
                link = folder / blob.name
                link.symlink_to(f"../blobs/{blob.name}") if setting == "symlinks" else link.hardlink_to(blob)
            if (status := stopped(write, step, how)) is None:
                break
            stops[folder.parent.name] = how, status
    return stops


if __name__ == "__main__":
    print(json.dumps(_stop_everywhere(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))
