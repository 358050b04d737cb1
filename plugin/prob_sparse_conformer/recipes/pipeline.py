"""Run the stages of a recipe in order, from the download to the upload."""

import argparse
import os
import subprocess
import sysconfig
import time
from collections.abc import Sequence

from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.recipes import Stage
from prob_sparse_conformer.recipes.decode import ShardedDecoder
from prob_sparse_conformer.recipes.experiments import System
from prob_sparse_conformer.recipes.nodes import Cluster
from prob_sparse_conformer.recipes.settings import Settings
from prob_sparse_conformer.recipes.stages.data import DataStages
from prob_sparse_conformer.recipes.stages.models import ModelStages
from prob_sparse_conformer.recipes.stages.scores import ScoreStages
from prob_sparse_conformer.recipes.workspace import RecipeError


class Pipeline:
    def __init__(
        self, args: argparse.Namespace, settings: Settings, systems: list[System], cluster: Cluster
    ) -> None:
        self.args, self.cluster, self.workspace = args, cluster, cluster.workspace
        self.data = DataStages(args, self.workspace, settings, systems)
        self.models = ModelStages(self.data, cluster)
        decoder = ShardedDecoder(self.workspace, args.decoder, settings.decode, args.nj)
        self.scores = ScoreStages(self.models, decoder, args.max_loss)

    def run_stages(self, stages: Sequence[Stage]) -> None:
        with self.workspace.hold_lock():
            with self.cluster.lead_nodes():
                if stages[0] > Stage.prepare:
                    self.data.require_transcripts(self.data.is_transcribed)
                for stage in (stage for stage in stages if stage <= Stage.finetune):
                    self._run_stage(stage)
            for stage in (stage for stage in stages if Stage.finetune < stage < Stage.upload):
                self._run_stage(stage)
            if stages[-1] >= Stage.score:
                print(f"\n{self.scores.summary}")
            if Stage.pack in stages and self.scores.packed_systems:
                print(f"Each model is in {self.workspace.root / 'models'}, under its name")
            if Stage.upload in stages:
                self._run_stage(Stage.upload)

    def _run_stage(self, stage: Stage) -> None:
        print(f"{time.strftime('%H:%M:%S')} stage {stage.value}: {stage.name}")
        run = {
            Stage.download: self.data.download_corpus,
            Stage.prepare: self.data.prepare_sets,
            Stage.tokens: self.models.build_tokens,
            Stage.statistics: self.models.build_model_conf,
            Stage.train: lambda: self.models.train_models(from_dense=False),
            Stage.finetune: lambda: self.models.train_models(from_dense=True),
            Stage.average: self.models.average_models,
            Stage.decode: self.scores.decode_sets,
            Stage.score: self.scores.save_results,
            Stage.pack: self._pack_models,
            Stage.upload: self._upload_model,
        }
        run[stage]()

    def _pack_models(self) -> None:
        """Write `models/NAME`. Its name has no digest, so each run replaces it."""
        provenance = self.data.initial.provenance if self.data.initial else None
        for system in self.scores.packed_systems:
            directory = self.workspace.root / "models" / system.name
            (directory / "results.csv").unlink(missing_ok=True)  # convert replaces only its files
            model = str(self.scores.decode_system(system))
            convert_model(model, directory, "espnet", overwrite=True, provenance=provenance)
            self.scores.results.write_csv(directory / "results.csv", [system.name])  # for its card
            print(f"  {directory}")

    def _upload_model(self) -> None:
        name, verdict = self.scores.packed_systems[-1].name, self.scores.verdict
        if verdict and verdict.is_clearly_worse(name) and not self.args.allow_worse:
            raise RecipeError(
                f"nothing was uploaded. {verdict.describe_system(name)} To upload another model, "
                "name it last in --experiment; to upload this one, add --allow-worse"
            )
        # Another run may have packed another model under this name.
        directory = self.workspace.root / "models" / name
        if not self.scores.results.matches_csv(directory / "results.csv", name):
            self.workspace.require_stage(Stage.pack, name)
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        script = self.args.recipe.resolve().parent / "upload.sh"
        command = ["bash", script, directory, self.args.upload]
        if subprocess.run(command, env=os.environ | {"PATH": path}).returncode:
            raise RecipeError(f"the upload failed; to try again, add --stage {Stage.upload:d}")
