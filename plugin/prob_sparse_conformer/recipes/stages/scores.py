"""The stages that decode the sets and score the systems."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch

from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.evaluation.scoring import Metric, choose_metric
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.recipes import Stage, training
from prob_sparse_conformer.recipes.decode import ShardedDecoder
from prob_sparse_conformer.recipes.experiments import DENSE_SYSTEM, System
from prob_sparse_conformer.recipes.prepare import DataSet, read_digest
from prob_sparse_conformer.recipes.results import Results, SetScores
from prob_sparse_conformer.recipes.stages.models import ModelStages
from prob_sparse_conformer.recipes.verdict import Verdict
from prob_sparse_conformer.recipes.workspace import RecipeError
from prob_sparse_conformer.storage.records import read_mapping, write_yaml


class ScoreStages:
    def __init__(self, models: ModelStages, decoder: ShardedDecoder, max_loss: float) -> None:
        """`max_loss` is in percentage points, relative to the dense model."""
        self.models, self.decoder, self.max_loss = models, decoder, max_loss
        self.data, self.workspace, self.systems = models.data, models.workspace, models.data.systems
        self.packed_systems = list(dict.fromkeys(x for x in self.systems if not x.swept_option))

    def decode_sets(self) -> None:
        for system in self.systems:
            self.decode_system(system)
        for system in self.packed_systems:
            self._get_hypotheses(system, self.data.valid_set)
        for data in self.data.test_sets:
            self._get_references(data)

    def decode_system(self, system: System, on_valid: bool = False) -> Path:
        """Return a model directory with the system's options, and its hypotheses in `text`."""
        sets = [self.data.valid_set] if on_valid else self.data.test_sets
        weights = self.models.build_weights(system.training)
        options = system.options
        if not options.is_exact:  # the digest holds the resolved `dense_below`
            options = self.model.encoder.resolve_options(options)
        settings = {
            "weights": self.workspace.make_relative(weights),
            "options": training.serialize_options(options),
            "search": self.decoder.conf if self.decoder.name == "espnet" else self.decoder.name,
            "data": [read_digest(self.workspace, data) for data in sets],
        }

        def build(directory: Path) -> None:
            config = training.apply_options(read_mapping(weights / "config.yaml"), options)
            write_yaml(config, directory / "config.yaml")
            (directory / "model.pth").unlink(missing_ok=True)
            (directory / "model.pth").symlink_to(f"../../{settings['weights']}/model.pth")
            audio = (pair for x in sets for pair in self.data.read_table(x, "wav.scp").items())
            self.decoder.decode_audio(directory, dict(audio))

        name = f"valid-{system.name}" if on_valid else system.name
        return self.workspace.run_step(Stage.decode, name, settings, build)

    def _get_hypotheses(self, system: System, data: DataSet) -> dict[str, str]:
        """A validation set that is among the test sets is not decoded twice."""
        keys = self.data.read_table(data, "text")
        if set(data.splits) <= set(self.data.settings.data.test):
            texts = read_table(self.decode_system(system) / "text")
            if keys.keys() <= texts.keys():
                return {key: texts[key] for key in keys}
        return read_table(self.decode_system(system, on_valid=True) / "text")

    def _get_references(self, data: DataSet) -> dict[str, str]:
        if self.data.is_transcribed(data):
            return self.data.read_table(data, "text")
        texts = self._get_hypotheses(DENSE_SYSTEM, data)
        if not any(texts.values()):
            raise RecipeError(f"{data.directory} has no transcripts, and B0 finds no words in it")
        return texts

    def save_results(self) -> None:
        self.results.write_files(self.workspace.root / "score", self.summary)

    @cached_property
    def model(self) -> Model:
        """The first system's model. All have one architecture."""
        return load_model(str(self.models.build_weights(self.systems[0].training)), frozen=True)

    @cached_property
    def results(self) -> Results:
        metric = self.data.settings.data.metric
        if metric == "auto":
            metric = choose_metric(self._get_references(self.data.test_sets[0]).values())
        score_set, packed = partial(self._score_set, metric), self.packed_systems
        tests = [score_set(data.splits[0], data, self.systems) for data in self.data.test_sets]
        valid = score_set("validation", self.data.valid_set, packed) if packed else None
        return Results(self.systems, tests, valid)

    def _score_set(
        self, metric: Metric, name: str, data: DataSet, systems: Sequence[System]
    ) -> SetScores:
        samples = torch.tensor(list(map(int, self.data.read_table(data, "speech_shape").values())))
        encoder = self.model.encoder
        frames = encoder.embed.output_length(samples // self.model.features.hop + 1).tolist()
        texts = {system: self._get_hypotheses(system, data) for system in systems}
        references, is_transcribed = self._get_references(data), self.data.is_transcribed(data)
        return SetScores(
            name, texts, references, frames, metric, is_transcribed, encoder.auto_dense_below
        )

    @cached_property
    def verdict(self) -> Verdict | None:
        return Verdict(self.results.valid, self.max_loss) if self.results.valid else None

    @cached_property
    def summary(self) -> str:
        verdict = [self.verdict.format_text()] if self.verdict else []
        return "\n\n".join([self.results.format_tables(), *verdict])
