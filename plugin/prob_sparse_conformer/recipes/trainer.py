"""`espnet2.bin.asr_train`, with bf16 on a CPU, distillation, and atomic checkpoints.

ESPnet overwrites its one checkpoint in place, and saves the epoch's own weights only after that.
"""

import argparse
import logging
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from espnet2.tasks.asr import ASRTask
from espnet2.utils.types import str2bool
from torch import nn

from prob_sparse_conformer.engine.weight_cache import take_ownership
from prob_sparse_conformer.kernels.cpu.products import FEATURES
from prob_sparse_conformer.models.weights import load_weights
from prob_sparse_conformer.recipes.teacher import Distillation
from prob_sparse_conformer.storage.staging import write_atomically

HAS_BF16 = "avx512bf16" in FEATURES  # without it, bf16 is emulated, and slower than fp32

_save_in_place = torch.save


class Task(ASRTask):
    @classmethod
    def add_task_arguments(cls, parser: argparse.ArgumentParser) -> None:
        super().add_task_arguments(parser)
        parser.add_argument("--freeze_batch_norm", type=str2bool, default=False)
        parser.add_argument("--teacher", help="the dense weights, to start from and to learn from")

    @classmethod
    def required_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ("speech",)

    @classmethod
    def optional_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ("text",)  # a teacher needs none

    @classmethod
    def build_model(cls, args: argparse.Namespace) -> nn.Module:
        model = super().build_model(args)
        if args.teacher:
            load_weights(model, Path(args.teacher))
            take_ownership(model)
            model.forward = Distillation(model, torch.device("cuda" if args.ngpu else "cpu"))
        if args.freeze_batch_norm:
            freeze_batch_norm(model)
        if args.use_amp and not args.ngpu:
            args.use_amp = False  # ESPnet's own is for CUDA alone
            if HAS_BF16:
                train_in_bf16(model)
        return model


get_parser = Task.get_parser  # as in each of ESPnet's commands


def freeze_batch_norm(model: nn.Module) -> None:
    """Keep the stored statistics. Those of a small batch are specific to its speakers."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.register_forward_pre_hook(_set_eval_mode)


def _set_eval_mode(layer: nn.Module, inputs: object) -> None:
    layer.eval()  # the trainer switches every layer back at each epoch


def train_in_bf16(model: Any) -> None:
    """Autocast on a CPU. The features and the logits stay in fp32, as they do on a GPU."""
    logging.info("Training in bf16 on the CPU")
    model.forward = torch.autocast("cpu")(model.forward)
    model._extract_feats = torch.autocast("cpu", enabled=False)(model._extract_feats)
    for head, name in ((model.ctc, "ctc_lo"), (model.decoder, "output_layer")):
        if layer := getattr(head, name, None):
            layer.register_forward_hook(lambda _layer, _inputs, logits: logits.float())


def save_atomically(content: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(path, Path):
        return _save_in_place(content, path, *args, **kwargs)
    if path.name == "checkpoint.pth":
        epoch = content["reporter"]["epoch"]
        save_atomically(content["model"], path.with_name(f"{epoch}epoch.pth"))
    with write_atomically(path) as partial:
        _save_in_place(content, partial, *args, **kwargs)


def main() -> None:
    with patch.object(torch, "save", save_atomically):
        Task.main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
