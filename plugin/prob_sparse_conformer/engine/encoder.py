"""The encoder as the toolkits call it: it checks the input, and chooses the runner."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prob_sparse_conformer.attention.backends.choice import create_batched_backend
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.engine import cuda_backend
from prob_sparse_conformer.engine.cpu.linear import is_cpu_inference
from prob_sparse_conformer.engine.cpu.training import use_onednn_linear
from prob_sparse_conformer.engine.cpu_backend import CpuInferenceBackend, resolve_cpu_precision
from prob_sparse_conformer.engine.cpu_runner import CpuRunner
from prob_sparse_conformer.engine.cuda.training import TrainingGraphs
from prob_sparse_conformer.engine.cuda_backend import Request
from prob_sparse_conformer.engine.cuda_runner import encode_on_gpu
from prob_sparse_conformer.engine.limits import check_attention_cost
from prob_sparse_conformer.engine.weight_cache import WeightCacheMixin
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.modeling.stack import Stack, zero_padding
from prob_sparse_conformer.modeling.subsampling import TokenInput

NOISE_FRAMES = 100


def resolve_precision(device: torch.device, options: SparseOptions) -> str:
    """Return the precision that `options.precision` selects on `device`."""
    if device.type == "cpu":
        return resolve_cpu_precision(options)
    return cuda_backend.resolve_gpu_precision(options, device)


class Encoder(WeightCacheMixin, Stack):
    checks_int8 = False  # whether the layers that int8 would damage are found, and stay in fp32
    probe_features: Tensor | None = None  # [T, F] for that; a model's loader sets the probe clip's

    @property
    def precision(self) -> str:
        """The arithmetic of inference where the weights are: `fp32`, `bf16` or `int8`."""
        return resolve_precision(next(self.parameters()).device, self.options)

    def forward(
        self,
        xs_pad: Tensor,
        ilens: Tensor,
        prev_states: Tensor | None = None,
        ctc: Any = None,
        *,
        masks: Tensor | None = None,
        return_all_hs: bool = False,
    ) -> tuple[Any, Tensor, None]:
        """Encode features `xs_pad` [B, frames, F] of lengths `ilens` [B].

        Returns the output [B, T, D], zero at padding, its lengths [B], and None. An utterance of
        less than `min_frames` has length 0. With `interctc_layer_idx` the first result is
        `(output, [(block number, its output), ...])`, and conditioning needs the model's `ctc`.
        Without it, `return_all_hs` makes that result `(output, [each block's output, ...])`.
        `masks` [B, frames], true at padding, replaces `ilens`.
        """
        if prev_states is not None:
            raise OptionError("prev_states is not supported, because the encoder does not stream")
        if masks is not None:
            ilens = _count_valid_frames(masks)
        self._check_input(xs_pad, ilens)
        frames = ilens.to(xs_pad.device, torch.long, non_blocking=xs_pad.is_cuda)
        if isinstance(self.embed, TokenInput):
            xs_pad = self.embed.look_up(xs_pad, frames)
        all_blocks = return_all_hs and not self.interctc_layer_idx
        *intermediate, output = self._dispatch(xs_pad, frames, ilens, ctc, all_blocks)
        lengths = self.embed.output_length(frames).clamp(min=0)
        if all_blocks:
            return (output, intermediate), lengths, None
        if intermediate:
            numbers = sorted(set(self.interctc_layer_idx))
            return (output, list(zip(numbers, intermediate, strict=True))), lengths, None
        return output, lengths, None

    def _dispatch(
        self, features: Tensor, frames: Tensor, given_frames: Tensor, ctc: Any, all_blocks: bool
    ) -> list[Tensor]:
        """`frames` is `given_frames` on the features' device. A GPU packs by those on the host."""
        if features.size(1) < self.min_frames:
            return self.create_zero_outputs(features, 0, all_blocks)
        if cuda_backend.is_gpu_inference(self, features):
            self._check_cost(features, batch=0)
            return encode_on_gpu(self, Request(features, frames, given_frames, ctc, all_blocks))
        if is_cpu_inference(self, features):
            self._check_cost(features, batch=0)
            backend = CpuInferenceBackend(resolve_cpu_precision(self.options), self.checks_int8)
            runner = self.get_prepared(_create_cpu_runner, backend)
            return runner.encode(self, features, frames, ctc, all_blocks)
        self._check_cost(features, batch=features.size(0) if features.is_cpu else 0)
        if (
            self.config.training_graphs
            and self.can_cache()
            and cuda_backend.is_gpu_training(self, features)
        ):
            graphs = self._cache.training = self._cache.training or TrainingGraphs()
            if outputs := graphs.encode(self, features, frames, all_blocks):
                return list(outputs)
        recomputed = self.config.recomputed_layers if self.training else ()
        layers = [
            partial(run_checkpointed, layer) if index in recomputed else layer
            for index, layer in enumerate([self.embed, *self.blocks])
        ]
        with use_onednn_linear(features):
            features = zero_padding(features, frames)
            return self.encode(
                features, frames, ctc, create_batched_backend, layers, all_blocks=all_blocks
            )

    def get_probe_batch(self) -> tuple[Tensor, Tensor]:
        """Features [1, T, F] and their length. With no clip, noise stands in for one."""
        features = self.probe_features
        if features is None:
            generator = torch.Generator().manual_seed(0)
            features = torch.randn(NOISE_FRAMES, self.input_size, generator=generator)
        return features[None], torch.tensor([len(features)])

    def _check_cost(self, features: Tensor, batch: int) -> None:
        """`batch` counts the utterances whose attention is held whole in main memory."""
        if not torch.compiler.is_compiling():
            frames = self.embed.output_length(features.size(1))
            check_attention_cost(self.options, frames, batch * self.config.attention_heads)

    def _check_input(self, features: Tensor, lengths: Tensor) -> None:
        shape = list(features.shape)
        if isinstance(self.embed, TokenInput):
            if len(shape) != 2 or features.is_floating_point():
                raise ValueError(f"input_layer: embed takes token ids [batch, tokens], not {shape}")
        elif len(shape) != 3 or shape[2] != self.input_size:
            raise ValueError(f"features must be [batch, frames, {self.input_size}], not {shape}")
        if lengths.shape != features.shape[:1]:
            raise ValueError(f"lengths must be [{features.size(0)}], not {list(lengths.shape)}")
        # Reading values would stall a GPU, and a traced graph has none to read.
        is_readable = lengths.is_cpu and not torch.compiler.is_compiling()
        if is_readable and not all(0 <= length <= features.size(1) for length in lengths.tolist()):
            raise ValueError(f"lengths must be 0 to {features.size(1)}, not {lengths.tolist()}")


def _create_cpu_runner(encoder: Encoder, backend: CpuInferenceBackend) -> CpuRunner:
    runner = CpuRunner(encoder, backend)
    if backend.needs_probe:
        with progress.report_to(None):
            runner.encode(encoder, *encoder.get_probe_batch(), None, all_blocks=False)
    return runner


def _count_valid_frames(masks: Tensor) -> Tensor:
    """The count [B] of valid frames in `masks` [B, frames], which is true at padding."""
    if masks.dim() != 2 or masks.dtype != torch.bool or (masks[:, :-1] & ~masks[:, 1:]).any():
        raise OptionError(
            "masks must be boolean [batch, frames] and true only at the end of each row, "
            "because chunks and pools need an unbroken run of frames"
        )
    return (~masks).sum(1)


def run_checkpointed(layer: Callable[..., Tensor], x: Tensor, context: object) -> Tensor:
    """Save none of the layer's activations: the backward pass runs it again.

    Copy `context`: later blocks overwrite its selection before the recomputation.
    """
    contexts = chain([context], map(deepcopy, repeat(deepcopy(context))))

    def run(x: Tensor) -> Tensor:
        with use_onednn_linear(x):
            return layer(x, next(contexts))

    return checkpoint(run, x, use_reentrant=False)
