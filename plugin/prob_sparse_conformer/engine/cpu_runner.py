"""CPU inference: one utterance at a time, through packed layers, and a long one in tiles.

A CPU gains nothing from padded batches, and this way no batch can change a bit of a result.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.backends.cpu import CpuBackend
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.common.slicing import Tile, compute_tiles, map_tiles
from prob_sparse_conformer.engine.prepare import InferenceBackend, prepare_for_inference
from prob_sparse_conformer.kernels.cpu.threads import team
from prob_sparse_conformer.modeling.context import AttentionStep, ForwardContext, LocalStep
from prob_sparse_conformer.modeling.hooks import has_forward_hooks
from prob_sparse_conformer.modeling.stack import Stack

# The maximum frames of a tile.
SUBSAMPLING_FRAMES = 32  # so that the subsampler's activations stay in cache
LOCAL_FRAMES = 2048
ATTENTION_FRAMES = 4096  # longer, because the halos of a tile are projected twice
PRODUCT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


class CpuRunner(nn.Module):
    """The prepared layers of one `Stack`, to which it holds no reference.

    A block that a user has modified may read any frame, so it disables tiling.
    """

    def __init__(self, stack: Stack, backend: InferenceBackend) -> None:
        super().__init__()
        with team.keep(False):
            self.embed = prepare_for_inference(stack.embed, backend)
            self.blocks = nn.ModuleList(prepare_for_inference(x, backend) for x in stack.blocks)
        is_hooked = any(map(has_forward_hooks, stack.children()))
        is_tiled = not is_hooked and set(self.blocks).isdisjoint(stack.blocks)
        self.context_class = TiledContext if is_tiled else CpuContext
        is_embed_hooked = has_forward_hooks(stack.embed)
        embed = self.embed if is_embed_hooked else partial(_embed_tiled, self.embed)
        self.layers = [embed, *self.blocks]
        # While the kernels keep the threads, PyTorch's own products would get only one.
        has_stock_products = any(isinstance(x, PRODUCT_LAYERS) for x in self.modules())
        self.keeps_team = is_tiled and not has_stock_products

    def encode(
        self, stack: Stack, features: Tensor, frames: Tensor, ctc: Any, all_blocks: bool
    ) -> list[Tensor]:
        """Return what `stack.encode` does, for `features` [B, frames, F] with any padding."""

        def encode_utterance(features: Tensor, frames: Tensor) -> list[Tensor]:
            execution = _create_backend, self.layers, self.context_class
            with team.keep(self.keeps_team):
                return stack.encode(features, frames, ctc, *execution, all_blocks=all_blocks)

        counts = frames.tolist()
        if counts == [features.size(1)]:  # with no padding, the output needs no second copy
            return encode_utterance(features, frames)
        max_length = stack.embed.output_length(features.size(1))
        outputs = stack.create_zero_outputs(features, max_length, all_blocks)
        for row, count in enumerate(counts):
            if count >= stack.min_frames:
                results = encode_utterance(features[row : row + 1, :count], frames[row : row + 1])
                for output, result in zip(outputs, results, strict=True):
                    output[row, : result.size(1)] = result[0]
        return outputs


class CpuContext(ForwardContext):
    """Runs every step on the whole utterance, which is what a user's hooks expect."""

    def start_block(self, index: int, block_count: int) -> None:
        progress.report("encoding", index, block_count)
        super().start_block(index, block_count)


class TiledContext(CpuContext):
    """Runs each step on tiles, and in place, so that a long utterance is held only once."""

    def clone_if_inplace(self, x: Tensor) -> Tensor:
        return x.clone() if self.metadata.frames > min(LOCAL_FRAMES, ATTENTION_FRAMES) else x

    def apply_tiled(self, step: LocalStep, *inputs: Tensor, halo_frames: int = 0) -> Tensor:
        if self.metadata.frames <= LOCAL_FRAMES:
            return step(*inputs, None)

        def compute(tile: Tile) -> Tensor:
            progress.allow_preemption()
            return step(*(x[:, tile.input_slice] for x in inputs), None)

        tiles = compute_tiles(self.metadata.frames, LOCAL_FRAMES, halo_frames)
        return map_tiles(compute, tiles, inputs[0])

    def apply_attention(self, step: AttentionStep, x: Tensor, *, inplace: bool = False) -> Tensor:
        frames, chunks = self.metadata.frames, self.metadata.chunks
        if frames <= max(ATTENTION_FRAMES, chunks.size) or self.metadata.needs_global_prompt:
            return step(x, self.backend)

        def compute(tile: Tile) -> Tensor:
            progress.allow_preemption()
            return step(x[:, tile.input_slice], CpuBackend(self.metadata, tile))

        tiles = compute_tiles(frames, ATTENTION_FRAMES, chunks.halo_frames, chunks.size)
        return map_tiles(compute, tiles, x if inplace else None)


class _SdpaOnAllThreads(SdpaBackend):
    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        team.stop()
        return super().attend(projections, layer)


def _create_backend(metadata: AttentionMetadata) -> AttentionBackend:
    return _SdpaOnAllThreads(metadata) if metadata.needs_global_prompt else CpuBackend(metadata)


def _embed_tiled(embed: Any, features: Tensor, frames: Tensor) -> Tensor:
    return embed.forward_tiled(features, None, SUBSAMPLING_FRAMES)
