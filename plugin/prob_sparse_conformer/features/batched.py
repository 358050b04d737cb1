"""The features of a whole batch on a GPU, from one copy of its samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prob_sparse_conformer.common.devices import upload_tensor
from prob_sparse_conformer.common.slicing import Tile, ceil_div, compute_tiles, map_tiles
from prob_sparse_conformer.features.filterbank import make_kaldi_filterbank, make_log_mel_filterbank
from prob_sparse_conformer.features.log_mel import LogMel
from prob_sparse_conformer.features.normalization import GlobalMVN, ParakeetMVN, UtteranceMVN

TILE_FRAMES = 65_536  # over the whole batch; their samples and spectra take about 270 MB
MAX_PINNED_SAMPLES = 2**26  # 70 minutes; pinned memory is never returned to the system


def can_batch(frontend: Any, normalize: Any) -> bool:
    """Whether `BatchedFeatures` computes what these stages do. FunASR's are known by name."""
    is_kaldi = type(frontend).__name__ == "WavFrontend" and not frontend.dither
    is_mean_only = type(normalize).__name__ == "UtteranceMVN" and not normalize.norm_vars
    return (is_kaldi or isinstance(frontend, LogMel)) and (
        is_mean_only or isinstance(normalize, UtteranceMVN | None)
    )


class BatchedFeatures:
    """The spectrum is a matrix product, since an FFT would need a plan for each shape of batch."""

    def __init__(self, frontend: Any, normalize: Any, device: torch.device) -> None:
        self.frontend, self.normalize, self.device = frontend, normalize, device
        self.is_kaldi = not isinstance(frontend, LogMel)
        self.bank = (make_kaldi_filterbank if self.is_kaldi else make_log_mel_filterbank)(frontend)
        hop, spectrum = self.bank.hop, self.bank.spectrum
        width = len(spectrum)
        # The padding before and after an utterance, and the samples that the first frame needs.
        if self.is_kaldi:
            before = 0 if frontend.snip_edges else width // 2 - hop // 2
            self.padding, self.pad_mode = (before, width if before else 0), "symmetric"
            self.min_samples = width if frontend.snip_edges else hop - hop // 2
        else:
            before = width // 2 if frontend.center else 0
            self.padding, self.pad_mode = (before, before), frontend.pad_mode
            self.min_samples = width - 2 * before + (0 if frontend.keeps_last_frame else hop)
        preemphasis = 0.0 if self.is_kaldi else frontend.preemphasis
        if preemphasis:  # it becomes part of the spectrum, which then reads one earlier sample
            earlier, later = (np.pad(spectrum, (rows, (0, 0))) for rows in ((0, 1), (1, 0)))
            spectrum, self.padding = later - preemphasis * earlier, (before + 1, before)
        # After the last sample, this decay is the padding that pre-emphasis turns into zeros.
        self.decay = (preemphasis ** np.arange(1, self.padding[1] + 1)).astype(np.float32)
        self.spectrum, self.filters = (
            torch.tensor(matrix, dtype=torch.float32).to(device)
            for matrix in (
                np.hstack([spectrum.real, spectrum.imag]),
                np.vstack([self.bank.filters] * 2),
            )
        )

    def __call__(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Features [B, T, size] that are zero at padding, and their lengths [B] on the CPU."""
        counts = [max(0, (len(x) - self.min_samples) // self.bank.hop + 1) for x in waveforms]
        counts = [count if len(x) else 0 for count, x in zip(counts, waveforms, strict=True)]
        return self.compute(self.stage_samples(waveforms), torch.tensor(counts))

    def stage_samples(self, waveforms: Sequence[np.ndarray]) -> Tensor:
        """[B, N] on the host. A row has an utterance with its own padding, then any values."""
        (before, after), edge = self.padding, int(self.pad_mode == "reflect")
        width = max(before + max(map(len, waveforms)) + after, len(self.spectrum))
        staged = self.allocate_buffer(len(waveforms), width)
        for row, samples in zip(staged.numpy(), waveforms, strict=True):
            if not len(samples):
                continue
            stop = before + len(samples)
            row[before:stop] = samples
            if self.pad_mode == "constant":
                row[:before], row[stop : stop + after] = 0, samples[-1] * self.decay
            else:
                row[:before] = samples[edge : edge + before][::-1]
                row[stop : stop + after] = samples[::-1][edge : edge + after]
        return staged

    def allocate_buffer(self, row_count: int, width: int) -> Tensor:
        """PyTorch reuses pinned memory once the copies from it are complete."""
        is_pinned = self.device.type == "cuda" and row_count * width <= MAX_PINNED_SAMPLES
        return torch.empty(row_count, width, dtype=torch.float32, pin_memory=is_pinned)

    def compute(self, staged: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`lengths` [B] count each row's frames, before any are stacked."""
        samples = staged.to(self.device, non_blocking=self.device.type == "cuda")
        frames = samples.unfold(1, len(self.spectrum), self.bank.hop)  # a view, [B, T, width]

        def compute_energies(tile: Tile) -> Tensor:
            return (
                frames[:, tile.input_slice].contiguous() @ self.spectrum
            ).square_() @ self.filters

        tiles = compute_tiles(max(int(lengths.max()), 1), ceil_div(TILE_FRAMES, len(lengths)))
        with torch.autocast("cuda", enabled=False):
            x = map_tiles(compute_energies, tiles)
        x = x.add_(self.bank.added_power).clamp_(min=self.bank.min_power).log_()
        if self.is_kaldi:
            x, lengths = self._stack_frames(x, lengths), ceil_div(lengths, self.frontend.lfr_n)
        counts = upload_tensor(lengths.view(-1, 1, 1), self.device)
        padding_mask = torch.arange(x.size(1), device=self.device).view(-1, 1) >= counts
        if self.normalize is not None:
            x = self._normalize(x, counts, padding_mask)
        return x.masked_fill_(padding_mask, 0), lengths

    def _stack_frames(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Stack every `lfr_n`-th frame with its neighbours, and apply the frontend's CMVN."""
        stacked, stride, cmvn = self.frontend.lfr_m, self.frontend.lfr_n, self.frontend.cmvn
        indices = np.arange(0, x.size(1), stride)[:, None] + np.arange(stacked) - (stacked - 1) // 2
        indices = np.minimum(indices, lengths.numpy()[:, None, None] - 1).clip(min=0)
        indices += x.size(1) * np.arange(len(x))[:, None, None]  # [B, T / stride, stacked]
        x = x.flatten(0, 1)[upload_tensor(torch.from_numpy(indices), self.device)].flatten(2)
        if cmvn is None:
            return x
        shifts, scales = upload_tensor(cmvn[:, : x.size(2)].contiguous(), self.device)
        return x.add_(shifts).mul_(scales)

    def _normalize(self, x: Tensor, counts: Tensor, padding_mask: Tensor) -> Tensor:
        normalize = self.normalize
        if isinstance(normalize, GlobalMVN):
            mean, deviation = (upload_tensor(v, self.device) for v in normalize.buffers())
            centred = x - mean
        else:
            mean = x.masked_fill_(padding_mask, 0).sum(1, keepdim=True).div_(counts)
            centred = (x - mean).masked_fill_(padding_mask, 0)
            norm = torch.linalg.vector_norm(centred, dim=1, keepdim=True)
            if isinstance(normalize, ParakeetMVN):
                deviation = norm.div_((counts - 1).sqrt()).add_(normalize.eps)
            else:
                deviation = norm.div_(counts.sqrt()).clamp_(min=normalize.eps)
        x = centred if normalize.norm_means else x
        return x.div_(deviation) if normalize.norm_vars else x
