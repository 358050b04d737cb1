"""egs/aishell/synthesise.py. Its slow tests need the espeak-ng program."""

import math
import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile

from prob_sparse_conformer.audio.corpora import AISHELL_TRANSCRIPT, read_aishell
from prob_sparse_conformer.audio.kaldi import read_table

SCRIPT = Path(__file__).parents[2] / "egs/aishell/synthesise.py"
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture
def synthesise(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        script.main()

    return run


def get_phonemes(text):
    command = ["espeak-ng", "-q", "-x", "-b", "1", "-v", script.LANGUAGE]
    return subprocess.check_output(command, input=text, encoding="utf-8").split()


def test_held_out_sentences_are_new_but_their_characters_are_not():
    spaced = script.draw_sentences(4600, random.Random(0))
    sentences = [sentence.replace(" ", "") for sentence in spaced]
    assert len(set(sentences)) == 4600
    characters = set("".join(sentences[:4000]))
    assert len(characters) > 400 and all("一" <= character <= "鿿" for character in characters)
    assert set("".join(sentences[4000:])) <= characters


def test_patterns_allow_the_maximum_corpus_size():
    counts = {name: len(set(entries)) for name, entries in script.GRAMMAR["words"].items()}
    patterns = [pattern.split() for pattern in script.GRAMMAR["patterns"]]
    possible = sum(math.prod(counts.get(part, 1) for part in parts) for parts in patterns)
    assert possible > 2 * script.MAX_SENTENCES  # or drawing would be slow, or never end


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "is not an empty directory"),
        (["notes"], "is not an empty directory"),
        (["new", "--dev", 0], "each split needs a sentence"),
        (["new", "--train", 10**6], "the maximum total is"),
        (["new"], "espeak-ng is not installed"),
    ],
)
def test_synthesise_writes_nothing_on_invalid_arguments(
    synthesise, arguments, message, tmp_path, monkeypatch, capsys
):
    (tmp_path / "notes").write_text("edited")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit):
        synthesise(*arguments)
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["edited"]


@pytest.mark.slow
def test_synthesised_corpus_has_the_aishell_layout(synthesise, tmp_path):
    root = tmp_path / "我的 corpus"
    synthesise(root, "--train", 18, "--dev", 2, "--test", 3)
    splits = [read_aishell(root, split) for split in ("train", "dev", "test")]
    assert [(len(split.utterances), split.skip_reasons) for split in splits] == [
        (n, {}) for n in (18, 2, 3)
    ]
    utterances = [utterance for split in splits for utterance in split.utterances]
    assert len({utterance.speaker for utterance in utterances}) == 16 + 2 + 2
    assert len({utterance.text for utterance in utterances}) == len(utterances)
    assert all(" " in text for text in read_table(root / AISHELL_TRANSCRIPT).values())
    for utterance in utterances:
        samples, rate = soundfile.read(utterance.audio)
        assert rate == 16000 and samples.ndim == 1 and 0.1 < abs(samples).max() < 1
        assert 0.15 < len(samples) / rate / len(utterance.text) < 0.5  # seconds a character


@pytest.mark.slow
def test_every_voice_is_distinct():
    """espeak-ng silently uses its default voice if it lacks the named one."""
    voices = ["no-such-voice", *(voice for group in script.VOICES.values() for voice in group)]
    speech = {
        script.synthesise_speech("你好", voice, random.Random(0)).tobytes() for voice in voices
    }
    assert len(speech) == len(voices)


@pytest.mark.slow
def test_characters_are_spoken_as_their_toned_syllables():
    spoken = get_phonemes(script.apply_readings("他 在 重庆 听 音乐"))
    assert spoken == get_phonemes("ta1 zai4 chong2 qing4 ting1 yin1 yue4")
    assert len(spoken) == 7 and not any("(en)" in syllable for syllable in spoken)
    assert len(set(get_phonemes("妈, 麻, 马, 骂"))) == 4
