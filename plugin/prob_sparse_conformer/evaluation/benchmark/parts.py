"""The parts of an encoder that can be timed. Each turns an encoder and an input into a job."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from prob_sparse_conformer.engine.drop_in import get_attention
from prob_sparse_conformer.evaluation.measure import Job
from prob_sparse_conformer.evaluation.stock import clear_attention_weights


def create_inference_job(encoder: Any, *inputs: Tensor) -> Job:
    def run() -> None:
        with torch.no_grad():
            encoder(*inputs)
        clear_attention_weights(encoder)

    return run


def create_attention_job(encoder: Any, x: Tensor, lengths: Tensor) -> Job:
    """The first block's attention on `x` [B, T, D], with its projections. Ours always selects."""
    mask = (torch.arange(x.size(1), device=x.device) < lengths[:, None].to(x.device))[:, None]
    _, positions = encoder.embed.pos_enc(x)
    return create_inference_job(get_attention(encoder.encoders[0]), x, x, x, positions, mask)


def create_training_job(encoder: Any, features: Tensor, lengths: Tensor) -> Job:
    """Forward and backward, with the stock dropout. On a GPU, fp32 weights train under autocast."""
    encoder.train()
    uses_autocast = features.is_cuda and features.dtype == torch.float32

    def run() -> None:
        with torch.autocast("cuda", torch.bfloat16) if uses_autocast else nullcontext():
            output = encoder(features, lengths)[0]
        output.float().square().mean().backward()
        encoder.zero_grad()
        clear_attention_weights(encoder)

    return run
