"""The definition of prob-sparse attention: one utterance, one query at a time, nothing clever.

Every fast path is tested against this file. docs/method.md says the same in words.
"""

import math

import torch
from torch import Tensor

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import compute_sinusoids
from prob_sparse_conformer.attention.selection import compute_seeded_noise


def get_context(frame: int, length: int, options: SparseOptions) -> tuple[range, range]:
    """The chunk that holds `frame`, and the keys that its queries may see."""
    if options.max_context is None:
        return range(length), range(length)
    chunk, halo_frames = options.chunk_frames, options.context_chunks * options.chunk_frames
    start = frame // chunk * chunk
    return (
        range(start, min(start + chunk, length)),
        range(max(start - halo_frames, 0), min(start + chunk + halo_frames, length)),
    )


def compute_position_scores(
    query: Tensor, weight: Tensor, kind: str, options: SparseOptions, legacy_origin: int = 5000
) -> Tensor:
    """The relative-position term [H, L, L] of `query` [H, L, d], under `linear_pos`'s `weight`."""
    heads, length, _ = query.shape
    i, j = torch.meshgrid(torch.arange(length), torch.arange(length), indexing="ij")

    def compute_term(rows: Tensor, position: Tensor) -> Tensor:
        table = compute_sinusoids(position, weight.size(1)).to(weight) @ weight.T  # [L, L, D]
        return torch.einsum("hid,ijhd->hij", rows, table.unflatten(-1, (heads, -1)))

    if kind == "latest":
        return compute_term(query, i - j)
    # Legacy's shift wraps: keys to the right get the next query's row, and the next key nothing.
    key_count = min(length, options.legacy_frames or length)
    origin = max(legacy_origin, key_count)
    left = compute_term(query, origin - key_count + i - j)
    right = compute_term(query.roll(-1, dims=1), origin + 1 + i - j)
    return left * (j <= i) + right * (j > i + 1)


def select(content: Tensor, options: SparseOptions, layer: int = 0) -> Tensor:
    """Which queries are active [H, L], given the scaled content scores [H, L, L]."""
    heads, length, _ = content.shape
    active = torch.zeros(heads, length, dtype=torch.bool)
    for chunk, keys in {get_context(frame, length, options) for frame in range(length)}:
        if options.selection == "random":
            measure = compute_seeded_noise(torch.tensor(chunk), heads, layer)
        else:
            count = min(max(math.ceil(options.sample_factor * math.log(len(keys))), 1), len(keys))
            sampled = [keys[(2 * i + 1) * len(keys) // (2 * count)] for i in range(count)]
            scores = content[:, chunk][:, :, sampled]
            measure = scores.amax(-1) - scores.mean(-1)
        ranked = measure.argsort(dim=-1, descending=True, stable=True)
        active.scatter_(1, chunk.start + ranked[:, : options.get_quota(len(chunk))], True)
    return active


def attend(
    scores: Tensor, value: Tensor, active: Tensor, options: SparseOptions, prompt_frames: int = 0
) -> Tensor:
    """The output [H, L, d] for scaled `scores` [H, L, L], `value` [H, L, d], `active` [H, L].

    A prompt's frames attend to all keys. As keys, they are in every context and in no pool.
    """
    length, pool = value.size(1), options.pool_frames

    def combine(logits: list[Tensor], values: list[Tensor]) -> Tensor:
        return torch.einsum("hk,hkd->hd", torch.cat(logits, 1).softmax(1), torch.cat(values, 1))

    prompt = range(min(prompt_frames, length))
    starts = range(0, length, pool)
    pools = [range(max(start, len(prompt)), min(start + pool, length)) for start in starts]
    # Scores are linear, so their mean is the score of a pool's mean key and mean position.
    averaging = value.new_zeros(len(pools), length)
    for index, frames in enumerate(pools):
        averaging[index, frames] = 1 / max(len(frames), 1)
    log_sizes = value.new_tensor([len(frames) for frames in pools]).log()
    pooled_scores, pooled_value = scores @ averaging.T + log_sizes, averaging @ value

    rows, pooled_rows = scores.unbind(1), pooled_scores.unbind(1)
    outputs = [combine([rows[frame]], [value]) for frame in prompt]
    for frame in range(len(prompt), length):
        _, keys = get_context(frame, length, options)
        row, near_keys, far_pools = rows[frame], list(prompt), []
        for index in (start // pool for start in keys[::pool]):
            if abs(index - frame // pool) <= options.near_pools:
                near_keys += pools[index]
            else:
                far_pools.append(index)
        logits = [row[:, near_keys], pooled_rows[frame][:, far_pools]]
        values = [value[:, near_keys], pooled_value[:, far_pools]]
        lazy = combine(logits, values) if options.lazy == "pooled" else value[:, frame]
        visible = sorted({*prompt, *keys})
        exact = combine([row[:, visible]], [value[:, visible]])
        outputs.append(torch.where(active[:, frame, None], exact, lazy))
    return torch.stack(outputs, 1)
