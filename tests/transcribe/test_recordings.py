import gzip
import os
import tempfile
from pathlib import Path

import pytest

from prob_sparse_conformer.audio.corpora import read_corpus, read_untranscribed
from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.audio.recordings import list_recordings, read_list
from prob_sparse_conformer.errors import InputError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["a/x.wav", "a/y.WAV", "a/notes.txt", "a/._y.wav", "b/x.wav", "b/z.mp3", "b/z.ogg"]:
        Path("audio", name).parent.mkdir(parents=True, exist_ok=True)
        Path("audio", name).touch()


@pytest.mark.parametrize(
    ("sources", "keys"),
    [
        (["audio"], ["a/x.wav", "y", "b/x.wav", "b/z.mp3", "b/z.ogg"]),
        (["audio/b/x.wav", "audio/a/x.wav"], ["b/x.wav", "a/x.wav"]),
        (["audio/a/y.WAV", "audio/b/../a"], ["y", "x"]),
        (["absent.wav"], ["absent"]),
    ],
)
def test_keys_are_stems_unless_they_clash(sources, keys):
    assert [item.key for item in list_recordings([Path(name) for name in sources])] == keys


@pytest.mark.parametrize(
    "text",
    [
        "one my file.wav\n二 b.wav\nthree\n",
        "\ufeffone my file.wav\r\n二 b.wav\r\nthree\r\n",
        "\ufeffone my file.wav\n\ufeff二 b.wav\nthree\n",
        "\n  one\tmy file.wav \n\n二 \t b.wav\rthree ",
    ],
)
def test_read_table_ignores_bom_line_endings_and_spacing(text):
    Path("text").write_bytes(text.encode())
    assert read_table(Path("text")) == {"one": "my file.wav", "二": "b.wav", "three": ""}


def test_wav_scp_paths_start_here_or_at_the_list():
    Path("audio/wav.scp").write_text("here audio/a/x.wav\nbeside b/x.wav\n")
    assert [(item.key, item.path) for item in list_recordings([Path("audio/wav.scp")])] == [
        ("here", Path("audio/a/x.wav")),
        ("beside", Path("audio/b/x.wav")),
    ]


def test_wav_scp_paths_may_be_quoted_or_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "audio")
    Path("wav.scp").write_text(f'quoted "audio/a/x.wav"\nhome ~/a/x.wav\nlong {"x" * 300}\n')
    paths = [item.path for item in list_recordings([Path("wav.scp")])]
    assert paths == [Path("audio/a/x.wav"), Path("audio/a/x.wav"), Path("x" * 300)]


def test_stem_may_not_take_another_files_key():
    Path("audio/b/z.mp3.MTS").touch()
    keys = [item.key for item in list_recordings([Path("audio/b")])]
    assert keys == ["x", "z.mp3", "z.mp3.MTS", "z.ogg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1.wav\n\na 2.wav\n", "line 3: the id a is used twice"),
        ("a 1.wav\n".encode("utf-16"), "not UTF-8"),
        ("a 1.wav\nb 2.wav\n".encode("utf-16-le"), "not UTF-8"),
        (b"\n", "lists no recordings"),
    ],
)
def test_invalid_list_is_reported(content, message):
    Path("wav.scp").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list_recordings([Path("wav.scp")])


def test_two_lists_may_not_share_an_id():
    Path("1.scp").write_text("a 1.wav")
    Path("2.scp").write_text("a 2.wav")
    with pytest.raises(InputError, match="2 recordings have the key a"):
        list_recordings([Path("1.scp"), Path("2.scp")])


def test_kaldi_directory_points_to_its_list():
    Path("data").mkdir()
    Path("data/wav.scp").touch()
    with pytest.raises(InputError, match=r"no audio.*data/wav\.scp"):
        list_recordings([Path("data")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "one audio/a/x.wav\naudio/b/z.mp3\nhttp://localhost/far.wav\n"),
        (
            "list.JSONL",
            '\ufeff{"key": "one", "source": "audio/a/x.wav"}\n\n{"source": "audio/b/z.mp3"}\r\n'
            '{"source": "http://localhost/far.wav"}',
        ),
    ],
)
def test_read_list_accepts_funasr_formats(name, text):
    Path(name).write_bytes(text.encode())
    assert [(item.key, item.url or item.path) for item in read_list(Path(name))] == [
        ("one", Path("audio/a/x.wav")),
        ("z", Path("audio/b/z.mp3")),
        ("far", "http://localhost/far.wav"),
    ]


def test_plain_list_may_repeat_a_file():
    Path("list.txt").write_text(2 * "audio/a/x.wav\n")
    assert [item.key for item in read_list(Path("list.txt"))] == ["x", "x"]


@pytest.mark.parametrize("line", ["a.wav", "[]", '{"key": "a"}', '{"source": 1}'])
def test_bad_jsonl_line_is_named(line):
    Path("list.jsonl").write_text(f'{{"source": "a.wav"}}\n{line}\n')
    with pytest.raises(InputError, match=r"line 2: (expected an object|invalid JSON)"):
        read_list(Path("list.jsonl"))


def test_directory_that_cannot_be_read_is_not_skipped():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # only its owner may enter `tmp_path`
        (top := Path(name)).chmod(0o755)
        (top / "a.wav").touch()
        (top / "locked").mkdir(mode=0)
        os.seteuid(user or 65534)  # nothing is closed to root
        try:
            readable, directory, named = list_recordings([top, top / "locked/b.wav"])
        finally:
            os.seteuid(user)
    assert (readable.key, readable.problem) == ("a", None)
    assert directory.key == "locked" and directory.problem.endswith("locked: Permission denied")
    assert named.key == "b" and named.problem.endswith("b.wav: Permission denied")


def test_linked_directories_are_searched_once_and_never_upwards():
    for name, target in {"disk": "b", "same disk": "b", "loop": "a", "up": "."}.items():
        Path("audio/a", name).symlink_to(Path("audio", target).resolve())
    Path("audio/above.wav").touch()
    keys = [item.key for item in list_recordings([Path("audio/a")])]
    assert keys == ["disk/x.wav", "disk/z.mp3", "disk/z.ogg", "x.wav", "y"]


def test_path_with_spaces_needs_no_id_in_a_plain_list():
    for name in ("my call.wav", "call.wav"):
        Path(name).touch()
    Path("list.txt").write_text("my call.wav\nother call.wav\n")
    assert [(item.key, item.path.name) for item in read_list(Path("list.txt"))] == [
        ("my call", "my call.wav"),
        ("other", "call.wav"),
    ]


def test_any_space_in_a_transcript_is_a_plain_one():
    Path("wav.scp").write_text("x audio/a/x.wav\n")
    Path("text").write_bytes("x\u3000café\xa0au \tlait\n".encode())
    assert [item.text for item in read_corpus(Path()).utterances] == ["café au lait"]


MANIFESTS = {
    "nemo.json": '{"audio_filepath": "a/x.wav", "duration": 2, "text": "One"}\n'
    '{"audio_filepath": "b/x.wav", "duration": 3, "text": "Two"}\n',
    "funasr.jsonl": '{"source": "a/x.wav", "target": "One"}\n'
    '{"source": "b/x.wav", "target": "Two"}',
    "array.json": '[\n {"source": "a/x.wav", "text": "One"},\n'
    ' {"path": "b/x.wav", "text": "Two"}\n]',
    "table.tsv": "client_id\tpath\tsentence\n\ta/x.wav\tOne\n\t\t\nbob\tb/x.wav\tTwo\n",
    "spreadsheet.csv": '\ufeffMy calls\r\nPath;Sentence\r\n"a/x.wav";"One"\r\nb/x.wav; Two\r\n',
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifest_gives_recordings_and_transcripts(name):
    (manifest := Path("audio", name)).write_bytes(MANIFESTS[name].encode())
    assert [item.key for item in list_recordings([manifest])] == ["a/x.wav", "b/x.wav"]
    assert [(item.audio, item.text) for item in read_corpus(manifest).utterances] == [
        (Path("audio/a/x.wav"), "One"),
        (Path("audio/b/x.wav"), "Two"),
    ]


def test_common_voice_paths_are_in_clips_and_quotes_are_text():
    Path("audio/b").rename("audio/clips")
    Path("audio/test.tsv").write_text('path\tsentence\tage\nz.mp3\t"Go, he said\t\nx.wav\tNo."\t\n')
    assert [(u.id, u.audio, u.text) for u in read_corpus(Path("audio/test.tsv")).utterances] == [
        ("z", Path("audio/clips/z.mp3"), '"Go, he said'),
        ("x", Path("audio/clips/x.wav"), 'No."'),
    ]


def test_nemo_offsets_select_segments():
    row = '{"audio_filepath": "audio/a/x.wav", "offset": %s, "duration": 1.5}\n'
    Path("manifest.json").write_text(row % 0 + row % 2)
    assert [(item.key, item.span) for item in list_recordings([Path("manifest.json")])] == [
        ("x@0.000-1.500", (0, 1.5)),
        ("x@2.000-3.500", (2, 3.5)),
    ]
    Path("manifest.json").write_text(row % '"1,5"')
    with pytest.raises(InputError, match="line 1: offset and duration must be"):
        list_recordings([Path("manifest.json")])


def test_list_of_paths_is_an_untranscribed_corpus():
    Path("files.lst").write_text("# calls\naudio/a/y.WAV\naudio/absent.wav\n")
    utterances = read_corpus(Path("files.lst")).utterances
    assert [(u.id, u.is_transcribed) for u in utterances] == [("y", False), ("absent", False)]


@pytest.mark.parametrize("field", ["sources", "recording_id", "supervisions"])
def test_lhotse_manifest_gets_the_export_command(field):
    Path("cuts.jsonl.gz").write_bytes(gzip.compress(b'{"id": "a", "%s": []}' % field.encode()))
    with pytest.raises(InputError, match="lhotse kaldi export"):
        read_corpus(Path("cuts.jsonl.gz"))


def test_invalid_list_among_other_sources_fails_alone():
    notes, audio = list_recordings([Path("audio/a/notes.txt"), Path("audio/a/x.wav")])
    assert "lists no recordings" in notes.problem and audio.problem is None


def test_recording_without_a_segment_stays_whole_except_in_training_data():
    Path("wav.scp").write_text("cut audio/a/x.wav\nwhole audio/b/x.wav\n")
    Path("segments").write_text("part cut 0 1\n")
    recordings = list_recordings([Path("wav.scp")])
    assert [(item.key, item.span) for item in recordings] == [("part", (0, 1)), ("whole", None)]
    assert read_untranscribed(Path()).skip_reasons == {"whole": "it has no line in segments"}


def test_directory_search_includes_raw_and_broadcast_wave_files():
    for name in ("r.raw", "s.BWF"):
        Path("audio/a", name).touch()
    assert [item.key for item in list_recordings([Path("audio/a")])] == ["r", "s", "x", "y"]
