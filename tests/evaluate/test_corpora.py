import math
from pathlib import Path

import pytest

from prob_sparse_conformer.audio.corpora import AISHELL_TRANSCRIPT, Utterance, read_corpus
from prob_sparse_conformer.errors import InputError


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text, encoding="utf-8")
        return Path()

    return write


@pytest.mark.parametrize(
    ("directory", "utterances", "speakers"),
    [
        ("LibriSpeech", 12, 3),
        ("LibriSpeech/dev-clean", 8, 2),
        ("data_aishell", 8, 2),
        ("data_aishell/wav/train", 16, 4),
    ],
)
def test_read_corpus_detects_each_layout(
    librispeech_corpus, aishell_corpus, directory, utterances, speakers
):
    root = librispeech_corpus if directory.startswith("LibriSpeech") else aishell_corpus
    corpus = read_corpus(root.parent / directory)
    assert corpus.skip_reasons == {}
    assert len({item.speaker for item in corpus.utterances}) == speakers
    assert len(corpus.utterances) == utterances
    assert all(item.audio.stem == item.id and item.text for item in corpus.utterances)


def test_librispeech_reports_excluded_utterances(write):
    table = "1-2-0 A\n1-2-1 B\n1-2-3 C\n"
    names = ["1/2/1-2-0.MP3", "1/2/1-2-0.wav", "1/2/1-2-2.flac", "1/2/1-2-3.flac", "x/1-2-3.flac"]
    corpus = read_corpus(write({"1/2/1-2.trans.txt": table} | dict.fromkeys(names, "")))
    assert corpus.utterances == [Utterance("1-2-0", Path("1/2/1-2-0.wav"), "1", "A")]
    assert corpus.skip_reasons == {
        "1-2-1": "it has no audio",
        "1-2-2": "it has no transcript",
        "1-2-3": "several files have this id: 1/2/1-2-3.flac, x/1-2-3.flac",
    }


def test_aishell_loses_its_spaces_and_ignores_other_splits(write):
    files = {
        AISHELL_TRANSCRIPT: "a 你 好\nc 别的\n",
        "wav/test/S1/a.wav": "",
        "wav/test/S1/b.wav": "",
    }
    corpus = read_corpus(write(files))
    assert corpus.utterances == [Utterance("a", Path("wav/test/S1/a.wav"), "S1", "你好")]
    assert corpus.skip_reasons == {"b": "it has no transcript"}


def test_segments_name_the_utterances(write):
    files = {
        "wav.scp": "r r.wav\ns s.wav\np cat p.wav |\n",
        "segments": "a r 0 1.5\nb s 1 2\nc r 2 -1\nd r 3 3\ne p 0 1\n",
        "text": "a A\nb B\nc C\nd D\ne E\n",
        "utt2spk": "a ann\n",
    }
    corpus = read_corpus(write(files))
    assert corpus.utterances == [
        Utterance("a", Path("r.wav"), "ann", "A", (0, 1.5)),
        Utterance("c", Path("r.wav"), "c", "C", (2, math.inf)),
        Utterance("b", Path("s.wav"), "b", "B", (1, 2)),
    ]
    assert "from 3 to 3" in corpus.skip_reasons["d"] and "--allow-pipes" in corpus.skip_reasons["e"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.wav": ""}, "no wav.scp and text"),
        ({"wav.scp": "a a.wav"}, "no file named text"),
        ({"wav.scp": "a a.wav", "text": "b B"}, "a: it has no transcript; b: it has no audio"),
        ({"wav.scp": "r r.wav", "text": "a A", "segments": "a r 0 1 1"}, "no channel"),
        ({"wav.scp": "r r.wav", "text": "a A", "segments": "a r 0 1,5"}, "in seconds"),
        ({"wav.scp": "r r.wav", "text": "a A", "segments": "a q 0 1"}, "does not list"),
        ({"wav.scp": "r r.wav", "text": "a A", "segments": "\n"}, "lists no segments"),
    ],
)
def test_invalid_corpus_directory_is_reported(write, files, message):
    with pytest.raises(InputError, match=message):
        read_corpus(write(files))
