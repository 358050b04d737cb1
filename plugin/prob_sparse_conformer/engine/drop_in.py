"""Prob-sparse attention inside a toolkit's stock encoder."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prob_sparse_conformer.attention.backend import AttentionBackend, BackendFactory
from prob_sparse_conformer.attention.backends.choice import create_batched_backend
from prob_sparse_conformer.attention.backends.cpu import CpuBackend
from prob_sparse_conformer.attention.break_even import estimate_dense_below
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.engine import cuda_backend
from prob_sparse_conformer.engine.cpu.linear import is_cpu_inference
from prob_sparse_conformer.engine.cpu_backend import CpuInferenceBackend, resolve_cpu_precision
from prob_sparse_conformer.engine.cpu_runner import TiledContext
from prob_sparse_conformer.engine.cuda import probe
from prob_sparse_conformer.engine.cuda_runner import Settings
from prob_sparse_conformer.engine.limits import check_attention_cost
from prob_sparse_conformer.engine.prepare import (
    InferenceBackend,
    copy_module,
    prepare_for_inference,
)
from prob_sparse_conformer.engine.weight_cache import WeightCacheMixin
from prob_sparse_conformer.modeling.context import ForwardContext
from prob_sparse_conformer.modeling.layers import SelfAttention

POSITION_KINDS = {
    "MultiHeadedAttention": "absolute",
    "RelPositionMultiHeadedAttention": "latest",
    "LegacyRelPositionMultiHeadedAttention": "legacy",
}


class SharedBackend(NamedTuple):
    backend: AttentionBackend
    key: tuple[Any, ...]  # what it was created from, besides the mask
    layer_index: int  # of its last user; an index that is not greater starts a new pass


# The layers of a pass get the same mask, which identifies their backend until it is freed.
# Creating a backend's layout takes three times the operations of attending with it.
_backends_by_mask = WeakIdKeyDictionary()


class DropInAttention(WeightCacheMixin, SelfAttention):
    """Takes over a stock attention module's parameters and call. Every layer selects queries."""

    def __init__(
        self, stock: Any, style: PositionStyle, options: SparseOptions, layer_index: int = 0
    ) -> None:
        qk_norm = isinstance(getattr(stock, "q_norm", None), nn.LayerNorm)
        style = replace(style, zero_triu=getattr(stock, "zero_triu", False))
        rate = stock.dropout_rate if hasattr(stock, "dropout_rate") else stock.dropout.p
        is_relative = style.kind != "absolute"
        with torch.device("meta"):  # these parameters are replaced at once
            super().__init__(
                style.width, stock.h, rate, layer_index, relative=is_relative, qk_norm=qk_norm
            )
        for name in [*self._modules, *self._parameters]:
            setattr(self, name, getattr(stock, name))
        self.style, self.options = style, options
        self.train(stock.training)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        """`rest` is `(pos_emb, mask)` or `(mask,)`, with `mask` [B, 1, T] false at padding.

        The stock `pos_emb` is unused, as it grows with the recording and not with the context.
        """
        mask, (batch, frames, _) = rest[-1], query.shape
        if key.size(1) != frames or (mask is not None and mask.size(1) != 1):
            raise ValueError("prob_sparse attention takes whole utterances: no cache or chunk mask")
        on_gpu = cuda_backend.is_gpu_inference(self, query)
        is_batched = on_gpu or not is_cpu_inference(self, query)
        maps_on_cpu = batch * self.heads if is_batched and query.is_cpu else 0
        if not torch.compiler.is_compiling():
            check_attention_cost(self.options, frames, maps_on_cpu)
        if not is_batched:
            return self._attend_on_cpu(query, _count_frames(query, mask))
        layer: Any = None
        create_backend = create_batched_backend
        if on_gpu:
            device = cuda_backend.CudaInferenceBackend.from_input(query, self.options)
            if self.can_cache():
                settings = Settings(device, self.options, probe.can_use_triton(query))
                prepared = self.get_prepared(GpuAttention, settings)
                layer, create_backend = prepared.layer, prepared.create_backend
        backend = self._get_backend(create_backend, query, mask)
        x = query.masked_fill(backend.metadata.padding_mask, 0)
        if not on_gpu:
            return super().forward(x, backend)
        with nullcontext() if layer else device.autocast(x):
            return SelfAttention.forward(layer or self, x, backend).to(x.dtype)

    def _get_inference_layer(self, backend: InferenceBackend) -> Any:
        """Return the prepared layer, or None if a user has modified a projection."""
        return next(iter(self.get_prepared(_prepare_attention, backend)), None)

    def _get_backend(
        self, create_backend: BackendFactory, x: Tensor, mask: Tensor | None
    ) -> AttentionBackend:
        is_shared = mask is not None and not torch.compiler.is_compiling()
        key = create_backend, x.size(1), self.options, self.style, self.training
        shared = _backends_by_mask.get(mask) if is_shared else None
        if shared is not None and shared.key == key and shared.layer_index < self.layer_index:
            backend = shared.backend
            backend.metadata.selection = None
            if self.training and backend.positions is not None:
                backend.positions.encodings = None  # a recomputed layer must draw its dropout again
        else:
            backend = create_backend(AttentionMetadata(_count_frames(x, mask), *key[1:]))
        if is_shared:
            _backends_by_mask[mask] = SharedBackend(backend, key, self.layer_index)
        return backend

    def _attend_on_cpu(self, query: Tensor, lengths: Tensor) -> Tensor:
        batch, frames, _ = query.shape
        layer = self._get_inference_layer(CpuInferenceBackend(resolve_cpu_precision(self.options)))
        step = partial(SelfAttention.forward, layer or self)
        context_class = TiledContext if layer else ForwardContext
        outputs = []
        for row, length in enumerate(lengths.tolist()):
            output = query[row : row + 1, :length]
            if length > 0:
                metadata = AttentionMetadata(lengths[row, None], length, self.options, self.style)
                output = context_class(CpuBackend(metadata)).apply_attention(step, output)
            outputs.append(F.pad(output, (0, 0, 0, frames - length)) if length < frames else output)
        return torch.cat(outputs) if batch > 1 else outputs[0]


def _count_frames(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.full(x.shape[:1], x.size(1), device=x.device)
    return mask[:, 0].count_nonzero(1)


def _prepare_attention(attention: DropInAttention, backend: InferenceBackend) -> nn.ModuleList:
    """Hooks on `attention` itself run around its `forward`, so the copy leaves them out."""
    plain = copy_module(attention, SelfAttention)
    del plain._cache
    prepared = prepare_for_inference(plain, backend)
    return nn.ModuleList([] if prepared is plain else [prepared])


class GpuAttention(nn.Module):
    """A prepared layer, or None for a modified one, and the attention backend that serves it."""

    def __init__(self, attention: DropInAttention, settings: Settings) -> None:
        super().__init__()
        self.layer: Any = next(iter(_prepare_attention(attention, settings.backend)), None)
        self.create_backend: Any = create_batched_backend
        if self.layer is None or not settings.uses_triton:
            return
        from prob_sparse_conformer.attention.backends.triton import TritonBackend

        x = probe.create_probe_input(max(probe.LENGTHS), attention.style.width, self.layer)
        lengths = torch.tensor(probe.LENGTHS, device=x.device)

        def run_both(options: SparseOptions) -> Any:
            for create_backend in (TritonBackend, create_batched_backend):
                metadata = AttentionMetadata(lengths, x.size(1), options, attention.style)
                yield [self.layer(x, create_backend(metadata)) * metadata.valid_mask]

        if probe.passes_probe(run_both, settings.options, settings.backend.dtype, x.device):
            self.create_backend = TritonBackend


def swap_attention(encoder: Any, options: SparseOptions) -> None:
    """Replace the attention of every block in either toolkit's stock encoder."""
    kind = POSITION_KINDS[type(get_attention(encoder.encoders[0])).__name__]
    style = PositionStyle(kind, encoder.output_size())
    if kind != "absolute":
        # Under legacy positions, the stock table `pe` is [1, max_pos_emb_len, D].
        (encoding,) = (module for module in encoder.embed.modules() if hasattr(module, "pe"))
        style = replace(style, dropout_rate=encoding.dropout.p, legacy_origin=encoding.pe.size(1))
    options = options.resolve(estimate_dense_below(encoder.encoders, style))
    for index, block in enumerate(encoder.encoders):
        attention = DropInAttention(get_attention(block), style, options, index)
        setattr(block, _get_attention_name(block), attention)


def get_attention(block: nn.Module) -> Any:
    return getattr(block, _get_attention_name(block))


def _get_attention_name(block: nn.Module) -> str:
    return "self_attn" if hasattr(block, "self_attn") else "attn"
