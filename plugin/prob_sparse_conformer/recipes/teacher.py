"""Knowledge distillation: the sparse encoder learns to reproduce the dense encoder's outputs.

It needs no transcripts. The heads are frozen, and only weight the differences that affect text.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from espnet2.asr.frontend.default import DefaultFrontend
from espnet2.torch_utils.device_funcs import force_gatherable
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.engine.encoder import resolve_precision
from prob_sparse_conformer.modeling.layers import SelfAttention

BLOCK_WEIGHT = 10  # of the blocks' mean relative error
HEAD_WEIGHT = 0.2  # of each head's divergence per frame; a larger weight raises the error rate
TEMPERATURE = 2  # softens the posteriors, so that less likely tokens count too
VALUE_SCALE = 0.4
MAX_WARP = 0.06  # the largest shift of the middle mel band, as a fraction of the axis
MAX_CONTRAST = 0.2  # the largest relative change in the scale of the features


class Distillation:
    """Replaces the `forward` of an ESPnet model that has the dense weights.

    The teacher is not a submodule, so the checkpoints are those of any other training.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model.requires_grad_(False)
        self.teacher = deepcopy(model.encoder).to(device).eval()
        precision = resolve_precision(device, PRESETS["default"])
        self.teacher.options = replace(PRESETS["exact"], precision=precision)
        model.encoder.requires_grad_(True)
        if model.encoder.options.lazy == "value":
            _shrink_values(model.encoder)

    def __call__(self, speech: Tensor, speech_lengths: Tensor, **_: Any) -> Any:
        """Return the loss for `speech` [B, samples], its statistics, and the batch's weight."""
        model = self.model.eval()  # dropout and batch statistics would add noise to the loss
        features, frames = model._extract_feats(speech, speech_lengths)
        if model.normalize is not None:
            features, frames = model.normalize(features, frames)
        # The trainer validates without gradients.
        is_augmented = torch.is_grad_enabled() and isinstance(model.frontend, DefaultFrontend)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            features = augment_voices(features) if is_augmented else features
            targets, lengths = self._encode(self.teacher, features, frames)
        outputs, _lengths = self._encode(model.encoder, features, frames)

        errors = [_compute_relative_error(*pair) for pair in zip(outputs, targets, strict=True)]
        stats = {"block_error": torch.stack(errors).mean()}
        loss = BLOCK_WEIGHT * stats["block_error"]
        valid_mask = torch.arange(targets[-1].size(1), device=lengths.device) < lengths[:, None]
        for name, logits, target_logits in self._compute_logits(outputs[-1], targets[-1]):
            stats[f"kl_{name}"] = _compute_divergence(logits[valid_mask], target_logits[valid_mask])
            loss = loss + HEAD_WEIGHT * stats[f"kl_{name}"]
        stats = {name: value.detach() for name, value in (stats | {"loss": loss}).items()}
        return force_gatherable((loss, stats, len(speech)), loss.device)

    def _encode(self, encoder: Any, features: Tensor, frames: Tensor) -> tuple[Any, Tensor]:
        """Return each block's output and the final one, each [B, T, D] and zero at padding."""
        (last, inner), lengths, _ = encoder(
            features, frames, ctc=self.model.ctc, return_all_hs=True
        )
        return [*(dict(inner).values() if encoder.interctc_layer_idx else inner), last], lengths

    def _compute_logits(
        self, output: Tensor, target: Tensor
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each head's name, and its logits [B, T, ..., V] for the student and the teacher."""
        model = self.model
        if model.ctc is None:
            return
        target_logits = model.ctc.ctc_lo(target)
        yield "ctc", model.ctc.ctc_lo(output), target_logits
        if model.use_transducer_decoder:
            states = self._compute_predictor_states(target_logits.argmax(2))
            joint = partial(model.joint_network, dec_out=states)
            yield "transducer", joint(output[:, :, None]), joint(target[:, :, None])

    def _compute_predictor_states(self, path: Tensor) -> Tensor:
        """Return the predictor states [B, T, 3, D] that a search probably has at each frame.

        They are those within one token of the teacher's best CTC `path` [B, T].
        """
        blank, predictor = self.model.blank_id, self.model.decoder
        is_new = (path != blank) & (path != F.pad(path[:, :-1], (1, 0), value=blank))
        tokens = pad_sequence([row[new] for row, new in zip(path, is_new, strict=True)], True)
        predictor.set_device(path.device)
        states = predictor(F.pad(tokens, (1, 0), value=blank))  # [B, U + 1, D]
        emitted = is_new.cumsum(1) - is_new.long()
        near = emitted[..., None] + torch.arange(-1, 2, device=path.device)
        near = near.clamp(min=0).minimum(is_new.sum(1)[:, None, None])
        return states[torch.arange(len(path), device=path.device)[:, None, None], near]


def augment_voices(features: Tensor) -> Tensor:
    """Randomly warp and scale the log-mel `features` [B, frames, F], to simulate other speakers.

    The teacher gets the same input, so its targets stay valid. On a few hours of speech, a
    student otherwise overfits to its speakers.
    """
    batch, _, bands = features.shape
    warp, contrast = 2 * torch.rand(2, batch, 1, 1, device=features.device) - 1
    position = torch.linspace(0, 1, bands, device=features.device)
    source = position + MAX_WARP * warp * torch.sin(math.pi * position)  # [B, 1, F]
    blend = (1 - (bands - 1) * (position[:, None] - source).abs()).clamp(min=0)  # [B, F, F]
    return (features @ (blend * (1 + MAX_CONTRAST * contrast))).to(features.dtype)


@torch.no_grad()
def _shrink_values(encoder: nn.Module) -> None:
    """A lazy query's own value is far larger than the mean of many that it replaces.

    Unscaled, it dominates the residual, and the first training steps destroy the learnt weights.
    """
    for layer in encoder.modules():
        if isinstance(layer, SelfAttention):
            layer.linear_v.weight.mul_(VALUE_SCALE)


def _compute_relative_error(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output.float(), target.float()) / target.float().square().mean()


def _compute_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the mean KL divergence between the posteriors of two sets of logits [..., V]."""
    softened = (x.float().flatten(0, -2) / TEMPERATURE for x in (logits, target_logits))
    log_probs, targets = (x.log_softmax(-1) for x in softened)
    return F.kl_div(log_probs, targets, log_target=True, reduction="batchmean")
