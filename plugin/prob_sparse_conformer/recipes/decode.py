"""Decode in shards. A finished shard is not decoded again."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from prob_sparse_conformer.audio.kaldi import read_table, write_table
from prob_sparse_conformer.audio.recordings import read_list
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.pipeline.transcription import Failure, transcribe_recordings
from prob_sparse_conformer.recipes.settings import Conf
from prob_sparse_conformer.recipes.workspace import RecipeError, Workspace, compute_digest
from prob_sparse_conformer.storage.records import write_yaml


@dataclass(frozen=True)
class ShardedDecoder:
    workspace: Workspace
    name: str  # espnet, or a decoder of `transcribe`
    conf: Conf  # for espnet2.bin.asr_inference
    job_count: int

    def decode_audio(self, model: Path, audio: Mapping[str, str]) -> None:
        """Decode `audio`, paths by id, into the file `text` in the `model` directory."""
        texts = _read_shard_texts(model)
        remaining = [(key, audio[key]) for key in audio if key not in texts]
        shards = []
        for index in range(min(self.job_count, len(remaining))):
            table = dict(remaining[index :: self.job_count])
            shards.append(model / "shards" / compute_digest(table))
            shards[-1].mkdir(parents=True, exist_ok=True)
            write_table(shards[-1] / "wav.scp", table)
        (self._run_espnet if self.name == "espnet" else self._run_transcribe)(model, shards)
        texts = _read_shard_texts(model)
        write_table(model / "text", {key: texts[key] for key in audio})

    def _run_espnet(self, model: Path, shards: list[Path]) -> None:
        write_yaml(self.conf, model / "decode.yaml")
        with ThreadPoolExecutor(self.job_count) as pool:
            jobs = [pool.submit(self._run_espnet_shard, model, shard) for shard in shards]
            try:
                wait(jobs)  # an error is raised below, once the other shards have finished
            finally:
                self.workspace.stop_jobs()
        for job in jobs:
            job.result()

    def _run_espnet_shard(self, model: Path, shard: Path) -> None:
        source, output = map(self.workspace.make_relative, (model, shard))
        command = ["espnet2.bin.asr_inference", "--config", f"{source}/decode.yaml"]
        command += ["--asr_train_config", f"{source}/config.yaml", "--num_workers", "0"]
        command += ["--asr_model_file", f"{source}/model.pth", "--output_dir", output]
        command += ["--data_path_and_name_and_type", f"{output}/wav.scp,speech,sound"]
        thread_count = max(1, (os.cpu_count() or 1) // self.job_count)
        self.workspace.run_job(command, shard / "decode.log", OMP_NUM_THREADS=str(thread_count))
        write_table(shard / "text", read_table(shard / "1best_recog/text"))

    def _run_transcribe(self, model: Path, shards: list[Path]) -> None:
        """Decode the shards sequentially, since one batch already uses every core."""
        recognizer = load_model(str(model), frozen=True).recognizer(self.name)
        for shard in shards:
            texts = {}
            for result in transcribe_recordings(recognizer, read_list(shard / "wav.scp")):
                if isinstance(result, Failure):
                    raise RecipeError(result.error)
                texts[result.key] = result.transcript.text
            write_table(shard / "text", texts)


def _read_shard_texts(model: Path) -> dict[str, str]:
    return {k: text for path in model.glob("shards/*/text") for k, text in read_table(path).items()}
