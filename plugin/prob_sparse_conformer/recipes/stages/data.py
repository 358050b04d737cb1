"""The stages that download a corpus and prepare its sets."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from humanfriendly import parse_size

from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.recipes import Stage, download, tokens
from prob_sparse_conformer.recipes.corpus import CustomCorpus, read_published_corpus
from prob_sparse_conformer.recipes.experiments import DENSE, System, list_trainings
from prob_sparse_conformer.recipes.prepare import UNTRANSCRIBED, DataSet, prepare_set, read_digest
from prob_sparse_conformer.recipes.settings import Settings
from prob_sparse_conformer.recipes.training import InitialModel
from prob_sparse_conformer.recipes.workspace import Workspace


class DataStages:
    def __init__(
        self, args: Namespace, workspace: Workspace, settings: Settings, systems: list[System]
    ) -> None:
        self.args, self.workspace, self.settings, self.systems = args, workspace, settings, systems
        self.downloads = args.downloads or workspace.root / "downloads"
        self.initial = InitialModel(args.init) if args.init else None
        self.architecture = self.initial.conf if self.initial else settings.model
        self.train_set = self._make_set("train", settings.data.train, settings.data.speeds)
        self.valid_set = self._make_set("valid", settings.data.valid, [1.0])
        self.test_sets = [self._make_set(f"test/{x}", [x], [1.0]) for x in settings.data.test]

    def _make_set(self, name: str, splits: list[str], speeds: list[float]) -> DataSet:
        data = self.settings.data
        rate = parse_size(str((self.architecture.get("frontend_conf") or {}).get("fs", 16000)))
        limits = data.min_seconds, data.max_utterances
        max_seconds = None if name.startswith("test/") else data.max_seconds
        is_own = self.settings.source.layout == "kaldi"
        return DataSet(name, splits, speeds, rate, *limits, max_seconds, is_own)

    def download_corpus(self) -> None:
        if self.args.corpus is None:
            data = self.settings.data
            splits = [*data.test, *data.valid, *data.train]  # the smallest first, to fail early
            download.download_corpus(self.settings.source, splits, self.args.mirror, self.downloads)

    def _find_corpus(self) -> Path:
        """Return the unpacked corpus. `--corpus` may name it or its parent directory."""
        given = self.args.corpus or self.downloads
        root = given / self.settings.source.folder
        if not root.is_dir():
            if self.args.corpus is None:
                self.workspace.require_stage(Stage.download, root.name)
            root = given
        if not root.is_dir():
            raise InputError(f"the corpus {root} is not a directory")
        archives = download.list_speaker_archives(root)
        unpacked = {speaker.name for speaker in root.glob("wav/*/*") if speaker.is_dir()}
        if all(archive.name.removesuffix(".tar.gz") in unpacked for archive in archives):
            return root
        sizes = {str(path.resolve()): path.stat().st_size for path in archives}
        build = partial(download.unpack_speakers, root)
        return self.workspace.run_step(Stage.prepare, root.name, sizes, build)

    def prepare_sets(self) -> None:
        root, layout, custom = self._find_corpus(), self.settings.source.layout, None
        if layout == "kaldi":
            options = self.args.allow_pipes, self.train_set.sample_rate, self.args.nj
            custom = CustomCorpus(root, self.settings.data, self.workspace.root, *options)
            self.require_transcripts(lambda data: custom.is_transcribed(data.splits))
        for data in (self.train_set, self.valid_set, *self.test_sets):
            if custom is None:
                corpus = read_published_corpus(root, layout, data.splits, data.role)
            else:
                corpus = custom.read_splits(data.splits)
                if self.initial and data.role != "test":
                    corpus = tokens.normalize_transcripts(corpus, self.initial.files)
            prepare_set(self.workspace, data, corpus, self.args.nj)

    def is_transcribed(self, data: DataSet) -> bool:
        read_digest(self.workspace, data)  # raises if the set was prepared with other settings
        return UNTRANSCRIBED not in self.read_table(data, "text").values()

    def require_transcripts(self, is_transcribed: Callable[[DataSet], bool]) -> None:
        runs = list_trainings(self.systems)
        supervised = [x.name for x in runs if not (x.taught or (x is DENSE and self.initial))]
        for data in (self.train_set, self.valid_set):
            if supervised and not is_transcribed(data):
                raise InputError(
                    f"{' and '.join(supervised)} cannot be trained without transcripts, "
                    f"and there is no file named text for {', '.join(data.splits)}. With audio "
                    "alone, give --init MODEL --experiment taught"
                )
        for data in self.test_sets:
            if not (self.initial or DENSE in runs or is_transcribed(data)):
                raise InputError(
                    f"{data.splits[0]} has no file named text, so it can be scored only against "
                    "the dense model; add --experiment B0"
                )

    def read_table(self, data: DataSet, name: str) -> dict[str, str]:
        return read_table(self.workspace.root / data.directory / name)
