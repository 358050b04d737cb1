import json
import os
import shutil
from pathlib import Path

import pytest

from prob_sparse_conformer.pipeline.output_directory import INDEX_NAME
from speech import SAMPLE, SAMPLE_TEXT

WHOLE = SAMPLE.read_bytes()
FIRST_HALF = WHOLE[:4] + b"\xff" * 4 + WHOLE[8:40] + b"\xff" * 4 + WHOLE[44 : len(WHOLE) // 4 * 2]


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in paths
        if path.name != INDEX_NAME
    }


def write_file(name, content=WHOLE):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def write_later_than(earlier, name, content=WHOLE):
    """File times advance in ticks of a few milliseconds, or more."""
    write_file(name, content)
    while Path(name).stat().st_ctime <= Path(earlier).stat().st_ctime:
        os.utime(name)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("form", "suffix"), [("text", "txt"), ("srt", "srt"), ("vtt", "vtt")])
def test_output_file_holds_what_the_recording_alone_prints(transcribe, form, suffix):
    names = ["r/mon/call.wav", "r/tue/call.wav", "r/tue/call.bwf"]
    for name in names:
        write_file(name)
    assert transcribe("r", "--format", form, "--output-dir", "new/out") == (0, "", "")
    expected = transcribe(SAMPLE, "--format", form)[1]
    assert read_files("new/out") == {f"{name}.{suffix}": expected for name in names}


@pytest.mark.parametrize("pattern", ["r", "r/*", "r/*/call.wav"])
def test_output_name_does_not_depend_on_other_inputs(transcribe, pattern):
    def run():
        status, _, err = transcribe(*sorted(Path().glob(pattern)), "--output-dir", "out")
        assert status == 0
        return err

    write_file("r/mon/call.wav", FIRST_HALF)
    run()
    write_file("r/tue/call.wav")
    assert "Skipping 1 of 2" in run()
    shutil.rmtree("r/mon")
    assert "Skipping 1 of 1" in run()
    outputs = read_files("out")
    assert outputs.pop("r/tue/call.wav.txt") == f"{SAMPLE_TEXT}\n"
    assert list(outputs) == ["r/mon/call.wav.txt"] and "GLAD" not in outputs["r/mon/call.wav.txt"]


@pytest.mark.parametrize("source", ["call.wav", "wav.scp"])
def test_output_of_other_audio_is_neither_accepted_nor_replaced(transcribe, source):
    write_file("call.wav")
    Path("wav.scp").write_text("id call.wav")
    transcribe(source, "--output-dir", "out")
    before = read_files("out")
    write_file("call.wav")  # a copy is the same audio
    assert transcribe(source, "--output-dir", "out")[0] == 0
    write_file("call.wav", WHOLE[:44] + WHOLE[:43:-1])
    status, _, err = transcribe(source, "--output-dir", "out")
    assert status == 1 and "was not made from the audio that is now in" in err
    assert read_files("out") == before


def test_rerun_retries_only_failures_and_then_loads_no_model(transcribe):
    write_file("r/good.wav")
    write_file("r/bad.wav", b"not audio")
    arguments = ["r", "--format", "jsonl", "--output-dir", "out"]
    status, printed, err = transcribe(*arguments)
    assert (status, printed) == (1, "") and "bad.wav" in err and len(read_files("out")) == 1

    Path("out/r/good.wav.jsonl").write_text("corrected")
    write_file("r/bad.wav")
    status, _, err = transcribe(*arguments)
    assert status == 0 and "Skipping 1 of 2" in err
    row = json.loads(read_files("out")["r/bad.wav.jsonl"])
    assert (row["key"], row["text"]) == ("r/bad.wav", SAMPLE_TEXT)
    assert read_files("out")["r/good.wav.jsonl"] == "corrected"
    assert transcribe(*arguments, "--model", "./nowhere")[0] == 0


def test_interrupted_run_without_an_index_resumes(transcribe):
    for name in ("a.wav", "mon/call.wav", "tue/call.wav", "z.wav"):
        write_file(f"r/{name}")
    Path("r/wav.scp").write_text("id r/z.wav")
    done = ["a.txt", "mon/call.wav.txt", "id.txt"]  # as the earlier releases name them
    for name in done:
        write_file(f"out/{name}", b"done")
    status, _, err = transcribe("r", "r/wav.scp", "--output-dir", "out")
    assert status == 0 and "Skipping 3 of 5" in err and "3 files have no record" in err
    remaining = dict.fromkeys(["r/tue/call.wav.txt", "r/z.wav.txt"], f"{SAMPLE_TEXT}\n")
    assert read_files("out") == dict.fromkeys(done, "done") | remaining


def test_unindexed_output_is_not_credited_to_a_later_recording(transcribe):
    write_file("out/call.txt", b"Monday")
    write_later_than("out/call.txt", "r/tue/call.wav")
    assert transcribe("r", "--output-dir", "out") == (0, "", "")
    assert read_files("out") == {"call.txt": "Monday", "r/tue/call.wav.txt": f"{SAMPLE_TEXT}\n"}


@pytest.mark.parametrize("form", ["text", "jsonl"])
def test_file_names_of_250_bytes_get_outputs(transcribe, form):
    names = [f"{'会' * 81}00{digit}.wav" for digit in "12"]
    for name in names:
        write_file(name)
    assert transcribe(*names, "--format", form, "--output-dir", "out") == (0, "", "")
    assert [SAMPLE_TEXT in text for text in read_files("out").values()] == [True, True]
    assert "Skipping 2 of 2" in transcribe(*names, "--format", form, "--output-dir", "out")[2]


def test_key_cannot_name_a_path_outside_the_directory(tmp_path, transcribe):
    (out := tmp_path / "deep/out").mkdir(parents=True)
    (out / "link").symlink_to(tmp_path)
    keys = ["../up", f"{tmp_path}/root", "a/../../b", "link/c", "..\\d", "./good"]
    (list_paths := tmp_path / "wav.scp").write_text(
        "".join(f"{k} {SAMPLE}\n" for k in [*keys, "good"])
    )
    status, _, err = transcribe(list_paths, "--output-dir", out)
    (out / "link").unlink()
    assert status == 1 and err.count("error:") == len(keys)
    assert set(read_files(tmp_path)) == {"wav.scp", "deep/out/good.txt"}


def test_interrupted_write_leaves_no_file(tmp_path, transcribe, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text[:5].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_half)
    assert transcribe(SAMPLE, "--output-dir", tmp_path)[0] == 130
    assert not read_files(tmp_path)
