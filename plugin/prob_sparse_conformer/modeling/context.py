"""The state of one forward pass, through which a block runs its steps."""

from collections.abc import Callable

from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend

LocalStep = Callable[..., Tensor]  # takes its inputs, each [B, T, D], and then `valid_mask`
AttentionStep = Callable[[Tensor, AttentionBackend], Tensor]


class ForwardContext:
    """Runs each step on the whole batch. A runner's subclass may tile or compile the steps."""

    def __init__(self, backend: AttentionBackend) -> None:
        self.backend, self.metadata = backend, backend.metadata

    @property
    def valid_mask(self) -> Tensor | None:
        """[B, T, 1], false at padding, or None if there is no padding."""
        return self.metadata.valid_mask if self.backend.has_padding else None

    def start_block(self, index: int, block_count: int) -> None:
        if index % self.metadata.options.share_layers == 0:
            self.metadata.selection = None

    def apply_tiled(self, step: LocalStep, *inputs: Tensor, halo_frames: int = 0) -> Tensor:
        """Run a step in which a frame depends on at most `halo_frames` frames on each side.

        The result may overwrite the first input.
        """
        return step(*inputs, self.valid_mask)

    def apply_attention(self, step: AttentionStep, x: Tensor, *, inplace: bool = False) -> Tensor:
        """Run a step that attends. With `inplace`, the result may overwrite `x` [B, T, D]."""
        return step(x, self.backend)

    def clone_if_inplace(self, x: Tensor) -> Tensor:
        """Return `x`, or a copy of it if a later step could overwrite it."""
        return x
