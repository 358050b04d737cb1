"""The stages that build the tokens and the statistics, train, and average checkpoints."""

import math
from functools import partial
from pathlib import Path

from prob_sparse_conformer.recipes import Stage, tokens, training
from prob_sparse_conformer.recipes.experiments import DENSE, Training, list_trainings
from prob_sparse_conformer.recipes.nodes import Cluster
from prob_sparse_conformer.recipes.prepare import UNTRANSCRIBED, read_digest
from prob_sparse_conformer.recipes.settings import Conf
from prob_sparse_conformer.recipes.stages.data import DataStages

# Trainer settings that do not affect the weights, so a run resumes across changes to them.
UNHASHED = ("num_workers", "log_interval", "num_att_plot", "use_matplotlib", "use_tensorboard")


class ModelStages:
    def __init__(self, data: DataStages, cluster: Cluster) -> None:
        self.data, self.cluster = data, cluster
        self.workspace, self.settings, self.initial = data.workspace, data.settings, data.initial

    def build_tokens(self) -> Conf:
        """Return the trainer's settings that name the tokens."""
        data, initial = self.settings.data, self.initial

        def build(directory: Path) -> None:
            distinct = dict.fromkeys(self.data.read_table(self.data.train_set, "text").values())
            texts = [text for text in distinct if text != UNTRANSCRIBED]
            if initial:
                tokens.copy_tokens(initial.files, texts, directory)
            else:
                tokens.learn_tokens(texts, data.token_type, data.bpe_size, directory)

        origin = initial.checksum if initial else [data.token_type, data.bpe_size]
        settings = {"origin": origin, "data": read_digest(self.workspace, self.data.train_set)}
        directory = self.workspace.run_step(Stage.tokens, "tokens", settings, build)
        is_bpe, path = (directory / "bpe.model").exists(), self.workspace.make_relative(directory)
        return {
            "token_type": "bpe" if is_bpe else "char",
            "token_list": f"{path}/tokens.txt",
            "bpemodel": f"{path}/bpe.model" if is_bpe else None,
        }

    def build_model_conf(self) -> Conf:
        """Return all that ESPnet needs to build the model, including the feature statistics."""
        conf = self.data.architecture | self.build_tokens()
        if conf.get("normalize") != "global_mvn":
            return conf
        settings = {key: conf.get(key) for key in ("frontend", "frontend_conf")}
        settings["data"] = read_digest(self.workspace, self.data.train_set)
        build = partial(training.collect_statistics, self.workspace, conf)
        directory = self.workspace.run_step(Stage.statistics, "features", settings, build)
        path = {"stats_file": self.workspace.make_relative(directory / "train/feats_stats.npz")}
        return conf | {"normalize_conf": (conf.get("normalize_conf") or {}) | path}

    def train_models(self, from_dense: bool) -> None:
        for run in list_trainings(self.data.systems):
            if run.from_dense == from_dense and not (run is DENSE and self.initial):
                self._train_model(run)

    def _train_model(self, run: Training) -> Path:
        conf = self.settings.train | training.apply_options(self.build_model_conf(), run.options)
        if run.from_dense:
            dense = self.workspace.make_relative(self.build_weights(DENSE) / "model.pth")
            teacher = self.settings.teach | {"teacher": dense}
            conf |= self.settings.finetune | (teacher if run.taught else {"init_param": [dense]})

        def build(directory: Path) -> None:
            training.write_train_config(self.workspace, conf, directory)
            self._warn_of_long_warmup(conf, run)
            self.cluster.run_trainer(directory)

        settings = {key: conf[key] for key in conf if key not in UNHASHED}
        sets = self.data.train_set, self.data.valid_set
        settings["data"] = [read_digest(self.workspace, data) for data in sets]
        stage = Stage.finetune if run.from_dense else Stage.train
        return self.workspace.run_step(stage, run.name, settings, build)

    def _warn_of_long_warmup(self, conf: Conf, run: Training) -> None:
        """The shipped schedules are for large corpora. This estimate does not count padding."""
        warmup_steps = (conf.get("scheduler_conf") or {}).get("warmup_steps")
        if not warmup_steps or conf.get("batch_type") != "length":
            return
        samples = sum(map(int, self.data.read_table(self.data.train_set, "speech_shape").values()))
        batches = conf.get("num_iters_per_epoch") or math.ceil(samples / conf["batch_bins"])
        if (steps := batches * conf["max_epoch"] // conf["accum_grad"]) < warmup_steps:
            section = "finetune" if run.from_dense else "train"
            section = "teach" if run.taught and "scheduler_conf" in self.settings.teach else section
            print(
                f"    warning: about {steps} steps end within the warm-up of {warmup_steps}; "
                f"lower {section}.scheduler_conf.warmup_steps, or train for longer"
            )

    def average_models(self) -> None:
        for system in self.data.systems:
            self.build_weights(system.training)

    def build_weights(self, run: Training) -> Path:
        """Return a directory with `config.yaml` and `model.pth`."""
        if run is DENSE and self.initial:
            conf = self.build_model_conf()
            settings: Conf = {"init": self.initial.checksum, "model": conf}
            build = partial(self.initial.save_copy, conf)
        else:
            source, count = self._train_model(run), self.settings.best_epochs
            settings = {"training": self.workspace.make_relative(source), "best_epochs": count}
            build = partial(training.average_checkpoints, source, count)
        # Fine-tuning needs B0's average, so this can run before the averaging stage.
        return self.workspace.run_step(Stage.average, run.name, settings, build)
