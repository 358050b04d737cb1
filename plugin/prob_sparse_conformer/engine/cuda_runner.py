"""Inference on a GPU: on packed rows and Triton kernels, or else as a padded batch in PyTorch."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from prob_sparse_conformer.attention.backends.choice import create_batched_backend
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.engine.cuda import probe
from prob_sparse_conformer.engine.cuda_backend import CudaInferenceBackend, Request
from prob_sparse_conformer.engine.prepare import is_unmodified, prepare_for_inference
from prob_sparse_conformer.modeling.hooks import has_forward_hooks
from prob_sparse_conformer.modeling.stack import Stack, zero_padding

SUBSAMPLING_FRAMES = 16_384  # of a tile, over the whole batch: about 1 GiB in bf16
MIN_SUBSAMPLING_FRAMES = 1024  # per utterance, so that a batch of short ones is not tiled


class Settings(NamedTuple):
    """What a prepared model depends on, besides its layers."""

    backend: CudaInferenceBackend
    options: SparseOptions  # they select the kernels that the probe checks
    uses_triton: bool


class CudaRunner(nn.Module):
    """The prepared layers of one `Stack`: `packed`, or `layers`, or neither if one is modified."""

    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__()
        is_preparable = all(map(is_unmodified, stack.children()))
        self.packed = _pack(stack, settings) if is_preparable and settings.uses_triton else None
        layers = [stack.embed, *stack.blocks] if is_preparable and not self.packed else []
        self.layers = nn.ModuleList(prepare_for_inference(x, settings.backend) for x in layers)


def _pack(stack: Stack, settings: Settings) -> Any:
    """Return the encoder's Triton path, if it has one that passes the probe."""
    from prob_sparse_conformer.engine.cuda.packed import PackedEncoder

    if not PackedEncoder.supports(stack):
        return None
    packed = PackedEncoder(stack, dtype := settings.backend.dtype)
    run_both = partial(packed.run_probe, stack)
    return packed if probe.passes_probe(run_both, stack.options, dtype, packed.device) else None


def encode_on_gpu(encoder: Any, request: Request) -> list[Tensor]:
    """Return what `encoder.encode` does. The residual and the outputs have the features' dtype."""
    features, frames, _, ctc, all_blocks = request
    backend, prepared = CudaInferenceBackend.from_input(features, encoder.options), []
    if encoder.can_cache():
        settings = Settings(backend, encoder.options, probe.can_use_triton(features))
        # Checking the weights takes as long as encoding a short input, so the GPU starts first.
        unchecked = encoder.peek_prepared(CudaRunner, settings)
        outputs = unchecked and unchecked.packed and unchecked.packed.replay(encoder, request)
        runner = encoder.get_prepared(CudaRunner, settings)
        if outputs and runner is unchecked:
            return outputs
        if runner.packed and runner.packed.accepts(encoder, request):
            return runner.packed.encode(encoder, request)
        prepared = list(runner.layers)

    embed, *blocks = prepared or [encoder.embed, *encoder.blocks]
    layers = [partial(_embed, embed, not prepared), *blocks]
    with nullcontext() if prepared else backend.autocast(features):
        inputs = zero_padding(features, frames), frames, ctc
        outputs = encoder.encode(*inputs, create_batched_backend, layers, all_blocks=all_blocks)
    return [output.to(features.dtype) for output in outputs]


def _embed(embed: Any, may_have_hooks: bool, features: Tensor, frames: Tensor) -> Tensor:
    if may_have_hooks and has_forward_hooks(embed):
        return embed(features, frames).to(features.dtype)
    max_frames = max(SUBSAMPLING_FRAMES // max(features.size(0), 1), MIN_SUBSAMPLING_FRAMES)
    return embed.forward_tiled(features, frames, max_frames).to(features.dtype)
