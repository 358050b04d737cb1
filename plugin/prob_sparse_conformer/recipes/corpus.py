"""List the utterances of each split, in a published corpus or in the user's own directories."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from prob_sparse_conformer.audio import Sound, corpora
from prob_sparse_conformer.audio.corpora import Corpus, Utterance
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.recipes.prepare import hash_audio_source, map_recordings, read_segments
from prob_sparse_conformer.recipes.settings import Data
from prob_sparse_conformer.recipes.workspace import compute_digest
from prob_sparse_conformer.standalone.retries import split_at_pauses
from prob_sparse_conformer.storage.records import write_json
from prob_sparse_conformer.storage.staging import write_atomically

OPTIONAL_SPLITS = ("dev", "test")  # if missing, they are held out from the training set
HELD_OUT_FRACTION, MAX_HELD_OUT = 0.1, 500  # of the training utterances, for each such split
PAUSE_FRAMES_PER_SECOND = 50


def read_published_corpus(root: Path, layout: str, splits: Sequence[str], role: str) -> Corpus:
    """`role` is the setting that lists the `splits`: train, valid or test."""
    if layout == "aishell":
        directories = [_find_split(root / "wav", split, role) for split in splits]
        return _join_corpora([corpora.read_aishell(root, path.name) for path in directories])
    return _join_corpora([corpora.read_librispeech(_find_split(root, x, role)) for x in splits])


@dataclass
class CustomCorpus:
    """A directory for each split, or one for all. Each is in Kaldi's layout, or only recordings."""

    root: Path
    data: Data
    exp: Path
    allow_pipes: bool
    sample_rate: int
    thread_count: int

    def __post_init__(self) -> None:
        has_splits = (self.root / self.data.train[0]).is_dir() or any(self.root.glob("*/wav.scp"))
        is_flat = (self.root / "wav.scp").exists() or not has_splits
        self.directories = {"train": self.root} if is_flat else {}
        self.missing: list[str] = []
        for role in ("train", "valid", "test"):
            for split in getattr(self.data, role):
                is_missing = is_flat or not (self.root / split).exists()
                if is_missing and role != "train" and split in OPTIONAL_SPLITS:
                    self.missing += [] if split in self.missing else [split]
                elif split not in self.directories:
                    self.directories[split] = _find_split(self.root, split, role)
        self.listings = {split: self._list_split(path) for split, path in self.directories.items()}
        for splits in (self.data.train, self.data.valid, self.data.test):
            self._require_unique_ids([split for split in splits if split in self.listings])

    def is_transcribed(self, splits: Sequence[str]) -> bool:
        groups = (self.data.train if split in self.missing else [split] for split in splits)
        return all((self.directories[name] / "text").exists() for group in groups for name in group)

    def read_splits(self, splits: Sequence[str]) -> Corpus:
        return _join_corpora([self._splits[split] for split in splits])

    def _list_split(self, directory: Path) -> Corpus:
        """No audio is opened and no command is run."""
        has_scp, has_text = ((directory / name).exists() for name in ("wav.scp", "text"))
        if has_text and not has_scp:
            raise InputError(f"{directory} has a text, but no wav.scp to give the audio of each id")
        if not has_scp and self.exp.is_relative_to(directory.resolve()):
            raise InputError(
                f"the clips written to {self.exp} would become recordings of {directory}; "
                "give an --exp outside it"
            )
        read_corpus = corpora.read_kaldi if has_text else corpora.read_untranscribed
        corpus = read_corpus(directory, allow_pipes=True)
        # Skipping these would train on a subset of the data because of one forgotten flag.
        if not self.allow_pipes and (piped := [x.command for x in corpus.utterances if x.command]):
            raise InputError(
                f"{directory / 'wav.scp'} has shell commands, such as `{piped[0]}`; "
                "if you trust them, add --allow-pipes"
            )
        return corpus

    def _require_unique_ids(self, splits: Sequence[str]) -> None:
        first_uses: dict[str, tuple[str, Utterance]] = {}
        for split in splits:
            for utterance in self.listings[split].utterances:
                first_split, first = first_uses.setdefault(utterance.id, (split, utterance))
                if first.recording != utterance.recording:
                    raise InputError(
                        f"{utterance.id} names different audio in {first_split} and {split}; "
                        "ids must be unique across splits that are used together"
                    )

    @cached_property
    def _splits(self) -> dict[str, Corpus]:
        splits = {
            split: corpus if self.is_transcribed([split]) else self._segment_corpus(corpus)
            for split, corpus in self.listings.items()
        }
        if not self.missing:
            return splits
        pool = _join_corpora([splits[split] for split in self.data.train])
        size, count = len(pool.utterances), len(self.missing)
        if size <= count:
            reasons = "".join(f"; {key}: {why}" for key, why in list(pool.skip_reasons.items())[:3])
            raise InputError(
                f"{self.root} has {size} utterances, too few to hold some out as "
                f"{' and '.join(self.missing)}{reasons}"
            )
        split_size = min(max(1, int(HELD_OUT_FRACTION * size)), MAX_HELD_OUT)
        sizes = ", ".join(f"{split_size} for {split}" for split in self.missing)
        print(f"  held out from {size} training utterances: {sizes}")
        held_out = corpora.sample_evenly(pool.utterances, split_size * count)
        ids = {utterance.id for utterance in held_out}
        for split in self.data.train:
            kept = [utterance for utterance in splits[split].utterances if utterance.id not in ids]
            splits[split] = replace(splits[split], utterances=kept)
        for index, split in enumerate(self.missing):
            splits[split] = Corpus(held_out[index::count], {})
        return splits

    def _segment_corpus(self, corpus: Corpus) -> Corpus:
        """Split recordings at pauses. Unusable ones are dropped now, so that none is held out."""
        utterances, skip_reasons = [], dict(corpus.skip_reasons)
        results = map_recordings(self._load_spans, corpus.utterances, self.thread_count, "pauses")
        for source, spans in results:
            if isinstance(spans, str) or not spans:
                reason = f"it is silent, or shorter than {self.data.min_seconds} s"
                skip_reasons[source.id] = str(spans or reason)
                continue
            offset = source.span[0] if source.span else 0
            for start, end in spans:
                key = f"{source.id}-{round(100 * start):07}" if len(spans) > 1 else source.id
                utterances.append(replace(source, id=key, span=(offset + start, offset + end)))
        return Corpus(utterances, skip_reasons)

    def _load_spans(self, segments: list[Utterance]) -> list[list[tuple[float, float]] | str]:
        """Return each segment's spans in seconds, or its read error. Spans are cached on disk."""
        version = compute_digest([list(map(hash_audio_source, segments)), self.data.min_seconds])
        path = self.exp / "audio/cuts" / f"{compute_digest(segments[0].id)}{version}.json"
        if path.exists():
            return json.loads(path.read_bytes())
        results = [
            str(sound) if isinstance(sound, InputError) else self._find_spans(sound)
            for sound in read_segments(segments, self.sample_rate)
        ]
        if not any(isinstance(result, str) for result in results):  # an error may be transient
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as partial_path:
                write_json(results, partial_path)
        return results

    def _find_spans(self, sound: Sound) -> list[tuple[float, float]]:
        rate = sound.sample_rate
        return [
            ((offset + span.start) / rate, (offset + span.stop) / rate)
            for offset, samples in sound.iter_runs()
            for span in split_at_pauses(samples, rate // PAUSE_FRAMES_PER_SECOND, rate)
            if span.stop - span.start >= self.data.min_seconds * rate and samples[span].any()
        ]


def _find_split(parent: Path, split: str, role: str) -> Path:
    if not (parent / split).is_dir():
        available = ", ".join(sorted(path.name for path in parent.glob("[!.]*") if path.is_dir()))
        raise InputError(
            f"{parent} has no split {split} (it has: {available or 'none'}). To use others, "
            f"give --override 'data.{role}=[SPLIT, ...]'"
        )
    return parent / split


def _join_corpora(parts: Sequence[Corpus]) -> Corpus:
    utterances = {x.id: x for part in parts for x in part.utterances}  # some splits overlap
    skip_reasons = {key: reason for part in parts for key, reason in part.skip_reasons.items()}
    return Corpus(list(utterances.values()), skip_reasons)
