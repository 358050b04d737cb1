"""A command replaces only a directory that it wrote, and an interrupted run leaves nothing."""

import errno
import os
import signal
import subprocess
import sys
import tempfile

import pytest

from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.storage.staging import (
    require_replaceable,
    stage_directory,
    write_atomically,
)

# Says when it has reached the step that it is given, and then waits for a line of input.
WRITER = """
import pathlib, signal, sys
from prob_sparse_conformer.storage.staging import stage_directory

def pause(step):
    if step == sys.argv[2]:
        print(flush=True)
        input()

def rename(path, target, rename=pathlib.Path.rename):
    pause(f"before renaming {path.name}")
    rename(path, target)
    pause(f"after renaming {path.name}")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
pathlib.Path.rename = rename
with stage_directory(pathlib.Path(sys.argv[1]), "convert", overwrite=True) as directory:
    (directory / "second").touch()
    pause("writing")
"""


def write(destination, name, command="convert", **options):
    with stage_directory(destination, command, **options) as directory:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("ours")


def list_paths(directory):
    paths = (path for path in directory.rglob("*") if path.name != "prob_sparse.json")
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def start_paused_writer(step, out):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writer = subprocess.Popen([sys.executable, "-c", WRITER, out, step], **pipes)
    assert writer.stdout.readline()
    return writer


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", "first")
    return tmp_path / "out"


def test_directory_is_replaced_only_on_request(tmp_path, out):
    with pytest.raises(ProbSparseError, match="--overwrite"):
        write(out, "second")
    assert list_paths(tmp_path) == ["out", "out/first"]
    write(out, "samples/second", overwrite=True)
    write(out, "third", overwrite=True)
    assert list_paths(tmp_path) == ["out", "out/third"]


def replace_file_with_link(out):
    (out / "first").symlink_to((out / "first").rename(out.parent / "kept"))


@pytest.mark.parametrize(
    "change",
    [
        lambda out: (out / "notes.txt").touch(),
        lambda out: (out / "mine").mkdir(),
        lambda out: (out / "link").symlink_to("nowhere"),
        lambda out: (out / "first").write_text("fine-tuned"),
        lambda out: (out / "prob_sparse.json").unlink(),
        lambda out: (out / "prob_sparse.json").write_text("{}"),
        replace_file_with_link,
    ],
)
def test_overwrite_never_deletes_foreign_files(tmp_path, out, change):
    change(out)
    before = list_paths(tmp_path)
    with pytest.raises(ProbSparseError, match="which convert did not write"):
        write(out, "second", overwrite=True)
    assert list_paths(tmp_path) == before


@pytest.mark.parametrize("command", ["export", "evaluate"])
def test_another_commands_directory_is_not_replaced(out, command):
    with pytest.raises(ProbSparseError, match=f"which {command} did not write"):
        write(out, "first", command, overwrite=True)


def test_file_that_is_added_during_the_work_is_kept(tmp_path, out):
    refusal = pytest.raises(ProbSparseError, match=r"notes\.txt")
    with refusal, stage_directory(out, "convert", overwrite=True):
        (out / "notes.txt").touch()
    assert list_paths(tmp_path) == ["out", "out/first", "out/notes.txt"]


def test_source_and_the_working_directory_are_never_replaced(tmp_path, out, monkeypatch):
    (link := tmp_path / "link").symlink_to(out / "first")
    with pytest.raises(ProbSparseError, match=f"would delete {link}"):
        write(out, "second", overwrite=True, sources=[link])
    monkeypatch.chdir(out)
    with pytest.raises(ProbSparseError, match="would delete"):
        write(out, "second", overwrite=True)
    assert list_paths(out) == ["first"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", ["writing", "after renaming out"])
def test_interrupted_run_changes_nothing(tmp_path, out, step, number):
    with start_paused_writer(step, out) as writer:
        writer.send_signal(number)
        assert writer.wait()
    assert list_paths(tmp_path) == ["out", "out/first"]


@pytest.mark.parametrize(
    ("step", "kept"),
    [("writing", "first"), ("after renaming out", "first"), ("after renaming new", "second")],
)
def test_next_run_cleans_up_after_a_killed_one(tmp_path, out, step, kept):
    with start_paused_writer(step, out) as writer:
        writer.kill()
    assert list(tmp_path.glob(".out.partial-*"))
    write(tmp_path / "other", "file")
    assert list_paths(tmp_path) == ["other", "other/file", "out", f"out/{kept}"]


def test_cleanup_skips_the_scratch_directory_of_a_running_process(tmp_path, out):
    with start_paused_writer("writing", out) as writer:
        write(out, "meanwhile", overwrite=True)
        writer.communicate(b"\n")
    assert writer.returncode == 0 and list_paths(tmp_path) == ["out", "out/second"]


def test_destination_that_cannot_be_written_is_refused_before_the_work(out, monkeypatch):
    with pytest.raises(ProbSparseError, match=r"cannot write .*first/below: Not a directory"):
        require_replaceable(out / "first/below", "convert")
    with pytest.raises(ProbSparseError, match=r"cannot write .*out: it needs"):
        write(out, "second", overwrite=True, size=2**60)

    def refuse(**_):  # permissions would not stop a test that runs as root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(ProbSparseError, match=r"cannot write .*new: Read-only"):
        require_replaceable(out / "new", "convert")


def test_disk_that_fills_up_is_reported_with_the_path(tmp_path, out):
    for writing in (
        stage_directory(out, "convert", overwrite=True),
        write_atomically(out / "first"),
    ):
        with pytest.raises(ProbSparseError, match=f"cannot write {out}.*No space"), writing as path:
            path.touch()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list_paths(tmp_path) == ["out", "out/first"]
