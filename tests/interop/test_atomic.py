"""A write is stopped at each of its file operations in turn, in a process of its own."""

import errno
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import quantplan as qp
from quantplan.interop.atomic import replacing_file, replacing_model
from tests.support.stopping import INDEX, OTHERS, model_files, write_files


def opened(folder):
    """The config and the weights as transformers finds them, which must be as vLLM does."""
    if not (folder / "config.json").is_file():
        return None
    globbed = {Path(one).name for one in glob.glob(f"{folder}/*.safetensors")}
    indexed = (folder / INDEX).is_file() and {*json.loads((folder / INDEX).read_text())["weight_map"].values()}
    names = {"model.safetensors"} if (folder / "model.safetensors").is_file() else indexed
    assert names == (globbed & indexed if indexed else globbed)
    return {name: (folder / name).read_text() for name in ("config.json", "generation_config.json", *names)}


def without_index(files):
    return {name: text for name, text in files.items() if name != INDEX} or None


def contents(folder):
    return {one.name: one.read_text() for one in folder.iterdir()}


@pytest.mark.parametrize(
    ("old", "new", "setting"),
    [
        (1, 2, "plain"),
        (2, 1, "symlinks"),
        (2, 2, "hard_links"),
        (0, 1, "plain"),
        (2, 1, "no_links"),
    ],
)
def test_stopped_at_any_operation_a_folder_has_one_whole_model(tmp_path, old, new, setting):
    command = [sys.executable, "-m", "tests.support.stopping", tmp_path, str(old), str(new), setting]
    stops = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    before, after, outcomes = model_files("old", old), model_files("new", new), set()
    for name, (how, status) in stops.items():
        folder = tmp_path / name / "model"
        found, may_be_gone = opened(folder), setting == "no_links" and how == "SIGKILL"
        assert found in (without_index(before), without_index(after), *[None] * may_be_gone), name
        outcomes.add((how, found == without_index(after)))
        if how.startswith("SIG"):
            assert status == -signal.Signals[how], name
        if how == "SIGKILL":
            with replacing_model(folder):
                pass
            assert found in (opened(folder), None), name
        assert contents(folder) in (before | OTHERS, after | OTHERS), name
        if setting in ("symlinks", "hard_links"):
            assert contents(tmp_path / name / "blobs") == before | OTHERS, name
        if setting == "symlinks" and found == without_index(before):
            assert all(os.readlink(one) == f"../blobs/{one.name}" for one in folder.iterdir()), name
    assert len(outcomes) == 8  # each way to stop came both before and after the switch


def save(folder, files):
    with replacing_model(folder) as draft:
        write_files(draft, files)


def test_what_goes_with_the_old_model_and_what_stays(tmp_path):
    going = ["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    going += ["quantize_config.json", "gptq_model-4bit-128g.safetensors", "odd.safetensors"]
    staying = dict.fromkeys(["model.fp16.safetensors", "training_args.bin", "model.gguf", "tokenizer.model"], "kept")
    index = json.dumps({"weight_map": {"a": "odd.safetensors", "b": "tokenizer.model"}})
    write_files(tmp_path, dict.fromkeys(going, "old") | staying | {INDEX: index})
    save(tmp_path, new := model_files("new", 1))
    assert contents(tmp_path) == new | staying
    save(tmp_path, adapter := {"adapter_config.json": "{}", "adapter_model.safetensors": "adapter"})
    save(tmp_path, variant := {"model.fp16-00001-of-00001.safetensors": "", "model.safetensors.index.fp16.json": ""})
    del staying["model.fp16.safetensors"]
    assert contents(tmp_path) == new | staying | adapter | variant


def test_the_folder_itself_is_never_replaced(tmp_path, monkeypatch):
    """So it can be the current directory, a mount point or a link, and its parent is not written to."""
    write_files(folder := tmp_path / "model", model_files("old", 2))
    (folder / "config.json").chmod(0o600)
    (tmp_path / "link").symlink_to("model")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = folder.stat().st_ino, tmp_path.stat().st_mtime_ns
    for name in ".", "../link", "~/model":
        save(name, files := model_files(name, 1))
        assert contents(Path()) == files
    assert (folder.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600


def test_subfolders_are_merged(tmp_path):
    write_files(tmp_path / "templates", {"a": "old", "b": "old"})
    with replacing_model(tmp_path) as draft:
        write_files(draft / "templates", {"b": "new"})
    assert (os.listdir(tmp_path), contents(tmp_path / "templates")) == (["templates"], {"a": "old", "b": "new"})


def test_an_old_file_may_vanish_while_its_mode_is_being_copied(tmp_path, monkeypatch):
    def copy_after_another_writer(target, file, copy=shutil.copymode):
        target.unlink()
        copy(target, file)

    save(tmp_path, model_files("old", 1))
    monkeypatch.setattr(shutil, "copymode", copy_after_another_writer)
    save(tmp_path, new := model_files("new", 1))
    assert {name: (tmp_path / name).read_text() for name in new} == new


def test_a_draft_in_use_is_not_swept_and_threads_may_write(tmp_path):
    with replacing_model(tmp_path) as draft, ThreadPoolExecutor(2) as pool:
        write_files(draft, last := model_files("last", 2))
        [*pool.map(save, [tmp_path] * 8, [model_files(str(one), one % 3 + 1) for one in range(8)])]
        assert len({*opened(tmp_path).values()}) == 1
    assert contents(tmp_path) == last


@pytest.mark.parametrize("replacing", [replacing_file, replacing_model])
def test_a_full_disk_names_the_target_and_leaves_nothing(tmp_path, replacing):
    target = tmp_path / ("out" if replacing is replacing_file else "new/out")
    with pytest.raises(qp.QuantPlanError, match=f"^{target}: .*No space left") as caught, replacing(target):
        Path("/dev/full").write_text("weights")
    assert (caught.value.errno, os.listdir(tmp_path)) == (errno.ENOSPC, [])


def test_a_folder_is_never_taken_for_a_file_nor_the_reverse(tmp_path):
    write_files(tmp_path / "config.json", {"notes": "mine"})
    with pytest.raises(qp.InvalidProblemError, match=r"config\.json: expected a file"):
        save(tmp_path, model_files("new", 1))
    with pytest.raises(qp.InvalidProblemError, match="notes: expected a folder"):
        save(tmp_path / "config.json/notes", model_files("new", 1))
    assert (os.listdir(tmp_path), contents(tmp_path / "config.json")) == (["config.json"], {"notes": "mine"})
