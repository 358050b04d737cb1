"""Read a corpus: a manifest, a Kaldi data directory, or a split of LibriSpeech or AISHELL-1."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.audio.recordings import (
    LIST_SUFFIXES,
    Recording,
    find_audio,
    is_list,
    list_recordings,
    read_list,
)
from prob_sparse_conformer.errors import InputError

AISHELL_TRANSCRIPT = "transcript/aishell_transcript_v0.8.txt"

Item = TypeVar("Item")


@dataclass(frozen=True)
class Utterance:
    id: str
    audio: Path  # a file, or an offset in a Kaldi archive, such as wav.ark:4
    speaker: str
    text: str
    span: tuple[float, float] | None = None  # seconds of `audio`, from a Kaldi `segments` file
    command: str | None = None  # writes the audio, where the list `audio` has a piped line
    is_transcribed: bool = True

    @property
    def recording(self) -> Recording:
        return Recording(self.id, self.audio, span=self.span, command=self.command)


@dataclass(frozen=True)
class Corpus:
    utterances: list[Utterance]
    skip_reasons: dict[str, str]  # by id; no audio is opened, so more may prove unusable


def read_corpus(directory: Path, allow_pipes: bool = False) -> Corpus:
    """Read a manifest, or a directory in any layout. A whole corpus stands for its test split."""
    if directory.name == "wav.scp" and directory.with_name("text").is_file():
        return read_kaldi(directory.parent, allow_pipes)
    if directory.is_file() and is_list(directory):
        recordings = list_recordings([directory], allow_pipes)
        texts = {item.key: item.text for item in recordings if item.text is not None}
        if any(texts.values()):
            return _pair_with_texts(directory, recordings, texts, {})
        return _make_untranscribed(recordings)
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory or a manifest ({', '.join(LIST_SUFFIXES)})"
        )
    if (directory / "wav.scp").exists():
        return read_kaldi(directory, allow_pipes)
    if (directory / AISHELL_TRANSCRIPT).exists():
        return read_aishell(directory, "test")
    split = directory.resolve()
    if (split.parent.parent / AISHELL_TRANSCRIPT).exists():
        return read_aishell(split.parent.parent, split.name)
    if (directory / "test-clean").is_dir():
        return read_librispeech(directory / "test-clean")
    if any(directory.rglob("*.trans.txt")):
        return read_librispeech(directory)
    raise InputError(
        f"{directory} has no wav.scp and text, no LibriSpeech *.trans.txt, "
        f"and no AISHELL-1 {AISHELL_TRANSCRIPT}"
    )


def read_librispeech(split: Path) -> Corpus:
    """`split` is a directory such as LibriSpeech/test-clean."""
    texts: dict[str, str] = {}
    for table in sorted(split.rglob("[!.]*.trans.txt")):
        texts |= read_table(table)
    recordings = _find_recordings_by_stem(split)
    speakers = {item.key: item.key.partition("-")[0] for item in recordings}
    return _pair_with_texts(split, recordings, texts, speakers)


def read_aishell(root: Path, split: str) -> Corpus:
    """`root` is data_aishell, and `split` is train, dev or test. The texts lose their spaces."""
    table = read_table(root / AISHELL_TRANSCRIPT)  # it covers all the splits
    recordings = _find_recordings_by_stem(root / "wav" / split)
    texts = {item.key: "".join(table[item.key].split()) for item in recordings if item.key in table}
    speakers = {item.key: item.path.parent.name for item in recordings}
    return _pair_with_texts(root / "wav" / split, recordings, texts, speakers)


def read_kaldi(directory: Path, allow_pipes: bool = False) -> Corpus:
    """`wav.scp` and `text`, with `segments` and `utt2spk` if they are there."""
    if not (directory / "text").is_file():
        raise InputError(
            f"{directory} has no file named text, with an id and its words on each line"
        )
    speakers = read_table(directory / "utt2spk") if (directory / "utt2spk").is_file() else {}
    recordings = read_list(directory / "wav.scp", allow_pipes)
    return _pair_with_texts(directory, recordings, read_table(directory / "text"), speakers)


def read_untranscribed(directory: Path, allow_pipes: bool = False) -> Corpus:
    """Read a Kaldi directory with no `text`, or else any recordings, with their paths as ids."""

    def make_id(path: Path) -> str:
        name = path.relative_to(directory).as_posix()
        return re.sub(r"[\s%]", lambda mark: quote(mark[0]), name)

    if (directory / "wav.scp").exists():
        recordings = read_list(directory / "wav.scp", allow_pipes)
    else:
        recordings = [replace(item, key=make_id(item.path)) for item in find_audio(directory)]
    if any(item.span for item in recordings):  # splits may share a wav.scp, and differ in segments
        problem = f"it has no line in {directory / 'segments'}"
        recordings = [item if item.span else replace(item, problem=problem) for item in recordings]
    return _make_untranscribed(recordings)


def _make_untranscribed(recordings: Sequence[Recording]) -> Corpus:
    utterances = [
        Utterance(item.key, item.path, item.key, "", item.span, item.command, is_transcribed=False)
        for item in recordings
        if not item.problem
    ]
    return Corpus(utterances, {item.key: item.problem for item in recordings if item.problem})


def _find_recordings_by_stem(directory: Path) -> list[Recording]:
    files = defaultdict(list)
    for item in find_audio(directory):
        files[item.path.stem].append(item)
    recordings = []
    for stem, matches in sorted(files.items()):
        best = min(matches, key=lambda item: item.path.suffix.lower() not in (".flac", ".wav"))
        # Files of one name in one directory are the same speech in several formats. In different
        # directories they may not be.
        if len({item.path.parent for item in matches}) > 1:
            names = ", ".join(str(item.path) for item in matches)
            best = replace(best, problem=f"several files have this id: {names}")
        recordings.append(replace(best, key=stem))
    return recordings


def _pair_with_texts(
    directory: Path,
    recordings: Sequence[Recording],
    texts: Mapping[str, str],
    speakers: Mapping[str, str],
) -> Corpus:
    keys = {recording.key for recording in recordings}
    utterances, skip_reasons = [], {key: "it has no audio" for key in texts if key not in keys}
    for item in recordings:
        if item.problem or item.key not in texts:
            skip_reasons[item.key] = item.problem or "it has no transcript"
        else:
            speaker = speakers.get(item.key, item.key)
            text = " ".join(texts[item.key].split())  # a tab or a no-break space is no token
            utterances.append(
                Utterance(item.key, item.path, speaker, text, item.span, item.command)
            )
    if not utterances:
        examples = "; ".join(f"{key}: {skip_reasons[key]}" for key in sorted(skip_reasons)[:3])
        raise InputError(
            f"no utterance in {directory} has both audio and a transcript ({examples})"
        )
    return Corpus(utterances, skip_reasons)


def sample_evenly(items: Sequence[Item], max_count: int | None) -> list[Item]:
    """Return up to `max_count` evenly spaced items, so that every speaker is likely to stay."""
    count = min(len(items), max_count or len(items))
    return [items[index * len(items) // count] for index in range(count)]
