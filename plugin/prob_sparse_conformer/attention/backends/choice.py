"""Chooses between the two differentiable backends, which run a padded batch on any device."""

import torch

from prob_sparse_conformer.attention.backend import AttentionBackend
from prob_sparse_conformer.attention.backends.gathered import GatheredBackend
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.metadata import AttentionMetadata

# With more keys in a query's context than these, gathering saves more than it costs. The GPU's
# threshold is beyond the default context, and has not been tuned.
MAX_MASKED_KEYS_ON_CPU = 320
MAX_MASKED_KEYS_ON_GPU = 2048


def create_batched_backend(metadata: AttentionMetadata) -> AttentionBackend:
    if metadata.needs_global_prompt:
        return SdpaBackend(metadata)
    is_cpu = metadata.lengths.is_cpu
    max_keys = MAX_MASKED_KEYS_ON_CPU if is_cpu else MAX_MASKED_KEYS_ON_GPU
    if metadata.is_sparse and metadata.frames > max_keys and metadata.chunks.window > max_keys:
        return GatheredBackend(metadata)
    # When it needs gradients on a CPU, SDPA converts bf16 to fp32, which is slower.
    is_bf16_training = is_cpu and torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    if is_bf16_training and metadata.options.max_context is None:
        return GatheredBackend(metadata)
    return SdpaBackend(metadata)
