"""`training_graphs`: an encoder's forward and backward passes, replayed as two CUDA graphs."""

import logging
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from prob_sparse_conformer.attention.backends.choice import (
    MAX_MASKED_KEYS_ON_GPU,
    create_batched_backend,
)
from prob_sparse_conformer.engine.cuda_graphs import GraphCache, round_to_bucket
from prob_sparse_conformer.engine.prepare import copy_module, is_unmodified
from prob_sparse_conformer.modeling.hooks import GLOBAL_BACKWARD_HOOKS, GLOBAL_FORWARD_HOOKS
from prob_sparse_conformer.modeling.stack import Stack, zero_padding

MAX_GRAPHS = 64
MAX_ROWS = 32_768  # encoder frames in a padded batch; more take longer to run than to launch
BUCKETS_PER_OCTAVE = 8
MIN_BUCKET_FRAMES = 32  # of features

logger = logging.getLogger(__name__)


class TrainingGraphs:
    """The graphs of one `Stack`, for as long as its layers and its weights' addresses stay."""

    def __init__(self) -> None:
        self.signature: object = None
        self.graphs: GraphCache[StepGraph] | None = None
        self.get_pending_step: Any = lambda: None  # the one whose backward pass is still to come

    def encode(
        self, stack: Stack, features: Tensor, frames: Tensor, all_blocks: bool
    ) -> Sequence[Tensor]:
        """Return what `stack.encode` does, or nothing if this step must run without a graph."""
        layers, device = list(stack.modules()), features.device
        if (signature := _get_signature(stack, layers)) != self.signature:
            self.signature, self.graphs = signature, None
            if _is_recordable(stack, layers):
                self.graphs = GraphCache(device, MAX_GRAPHS)
            else:
                logger.warning("training_graphs is off, since a layer is hooked or replaced")
        batch_size = round_to_bucket(features.size(0), BUCKETS_PER_OCTAVE)
        frame_count = round_to_bucket(features.size(1), BUCKETS_PER_OCTAVE, MIN_BUCKET_FRAMES)
        length = stack.embed.output_length(frame_count)
        weights = [x for layer in layers for x in layer._parameters.values() if x is not None]
        weights = [weight for weight in weights if weight.requires_grad]
        # The graphs share their activations, which a pending backward pass has yet to read.
        if self.graphs is None or self.get_pending_step() is not None:
            return []
        if batch_size * length > MAX_ROWS or length > MAX_MASKED_KEYS_ON_GPU:
            return []
        if not (weights or features.requires_grad):
            return []

        shape = batch_size, frame_count, features.size(2)
        is_autocast = torch.is_autocast_enabled(device.type)
        autocast_dtype = torch.get_autocast_dtype(device.type) if is_autocast else None
        key = shape, features.dtype, features.requires_grad, autocast_dtype, all_blocks
        settings = stack, self.graphs, shape, features, frames, autocast_dtype, all_blocks
        graph = self.graphs.find_or_record(
            key, batch_size * frame_count, partial(StepGraph, *settings)
        )
        if graph is None:
            return []
        step = PendingStep(graph, features.shape, stack.embed.output_length(features.size(1)))
        self.get_pending_step = weakref.ref(step)
        return ReplayedStep.apply(step, frames, features, *weights)


def _get_signature(stack: Stack, layers: list[Any]) -> list[object]:
    """All that a recording fixes. The weights' values are not in it, since a replay reads them."""
    signature: list[object] = [stack.options, *map(len, GLOBAL_FORWARD_HOOKS)]
    signature += map(len, GLOBAL_BACKWARD_HOOKS)
    for layer in layers[1:]:
        state = vars(layer)
        signature += id(layer), type(layer), "forward" in state, _count_hooks(layer)
        signature += map(state.get, ("training", "p", "dropout_rate", "momentum"))
        for tensor in (*layer._parameters.values(), *layer._buffers.values()):
            signature += () if tensor is None else (tensor.data_ptr(), tensor.requires_grad)
    return signature


def _count_hooks(layer: nn.Module) -> int:
    forward_count = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
    return forward_count + len(layer._backward_hooks) + len(layer._backward_pre_hooks)


def _is_recordable(stack: Stack, layers: list[Any]) -> bool:
    """A replay runs no Python, and an unknown layer could take statistics of the padding."""
    has_hooks = any(map(_count_hooks, layers[1:])) or any(GLOBAL_BACKWARD_HOOKS)
    return not has_hooks and all(is_unmodified(x, allow_training=True) for x in stack.children())


class StepGraph:
    """The two graphs of one padded `shape`, and the buffers that they read and write."""

    def __init__(
        self,
        stack: Stack,
        cache: "GraphCache[StepGraph]",
        shape: tuple[int, int, int],
        features: Tensor,
        frames: Tensor,
        autocast_dtype: torch.dtype | None,
        all_blocks: bool,
    ) -> None:
        self.features = cache.get_buffer("features", shape, features.dtype)
        self.frames = frames.new_empty(shape[0])
        # [B, 1, T]: each frame's weight in the statistics of the caller's batch.
        mask_shape = shape[0], 1, stack.embed.output_length(shape[1])
        self.frame_weights = features.new_empty(mask_shape, dtype=torch.float32)
        self.fill_inputs(features.detach(), frames, stack.embed.output_length(features.size(1)))

        aliased = _alias_module(stack, self.frame_weights)
        inputs = self.features.detach().requires_grad_(features.requires_grad)
        sources = [x for x in (inputs, *aliased.parameters()) if x.requires_grad]
        self.shapes = [source.shape for source in sources]
        dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
        gradients = cache.get_buffer("gradients", [sum(map(Tensor.numel, sources))], dtype)
        outputs: list[Tensor] = []  # the forward graph's results, and then their gradients
        results: list[Tensor] = []
        lengths, device_type = self.frames, features.device.type
        autocast = partial(torch.autocast, device_type, autocast_dtype, cache_enabled=False)

        def run_forward() -> None:
            with torch.enable_grad(), autocast(enabled=autocast_dtype is not None):
                arguments = zero_padding(inputs, lengths), lengths, None, create_batched_backend
                results[:] = aliased.encode(*arguments, all_blocks=all_blocks)
            if not outputs:  # the first run, before the recording, shows their dtypes
                outputs.extend(cache.get_buffer(n, x.shape, x.dtype) for n, x in enumerate(results))
            torch._foreach_copy_(outputs, [result.detach() for result in results])

        def run_backward() -> None:
            with autocast(enabled=False):
                parts = torch.autograd.grad(results, sources, outputs, materialize_grads=True)
            results.clear()
            torch.cat([part.flatten().to(dtype) for part in parts], out=gradients)

        statistics = [(buffer, buffer.clone()) for buffer in aliased.buffers()]
        self.run_forward, self.run_backward = cache.pool.capture(run_forward, run_backward)
        for buffer, saved in statistics:  # the run before the recording is not a training step
            buffer.copy_(saved)
        self.outputs, self.gradients = outputs, gradients

    def fill_inputs(self, features: Tensor, frames: Tensor, length: int) -> None:
        """What earlier steps left around `features` is padding."""
        batch_size, frame_count, _ = features.shape
        self.features[:batch_size, :frame_count] = features
        self.frames.zero_()[:batch_size] = frames.clamp(max=frame_count)
        self.frame_weights.zero_()[:batch_size, :, :length] = 1 / (batch_size * length)


class PendingStep:
    def __init__(self, graph: StepGraph, input_shape: torch.Size, length: int) -> None:
        self.graph, self.length = graph, length
        self.input_region = slice(input_shape[0]), slice(input_shape[1])
        self.output_region = slice(input_shape[0]), slice(length)


class ReplayedStep(torch.autograd.Function):
    """The weights are inputs, so that their gradients accumulate and DDP's hooks run as usual."""

    @staticmethod
    def forward(ctx: Any, step: PendingStep, frames: Tensor, features: Tensor, *_: Tensor) -> Any:
        ctx.step = step
        step.graph.fill_inputs(features, frames, step.length)
        step.graph.run_forward()
        return tuple(output[step.output_region].clone() for output in step.graph.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        step, ctx.step = ctx.step, None
        if step is None:
            raise RuntimeError("training_graphs allows one backward pass for each forward pass")
        graph = step.graph
        for buffer, gradient in zip(graph.outputs, output_gradients, strict=True):
            buffer.zero_()[step.output_region] = gradient
        graph.run_backward()
        parts = graph.gradients.clone().split([shape.numel() for shape in graph.shapes])
        gradients = list(map(Tensor.view, parts, graph.shapes))
        feature_gradient = gradients.pop(0)[step.input_region] if ctx.needs_input_grad[2] else None
        return None, None, feature_gradient, *gradients


def _alias_module(module: nn.Module, frame_weights: Tensor) -> Any:
    """Copy the tree of layers around new leaves that share the weights' memory.

    DDP ties each weight's own gradient accumulator to the default stream, which cannot be recorded.
    """
    is_batch_norm = isinstance(module, nn.BatchNorm1d)
    uses_batch = is_batch_norm and (module.training or module.running_var is None)
    copy = copy_module(module, MaskedBatchNorm if uses_batch else None)
    vars(copy).pop("_cache", None)  # it holds these graphs
    if uses_batch:
        copy.frame_weights = frame_weights
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        copy._parameters[name] = nn.Parameter(weight.detach(), weight.requires_grad)
    for name, buffer in module.named_buffers(recurse=False):
        copy._buffers[name] = buffer.data  # a pending eager step checks the original's version
    for name, layer in module.named_children():
        copy._modules[name] = _alias_module(layer, frame_weights)
    return copy


class MaskedBatchNorm(nn.BatchNorm1d):
    """Takes its statistics over the caller's batch, without the padding that a bucket adds."""

    frame_weights: Tensor  # [B, 1, T]; they sum to 1

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, T] to [B, C, T]."""
        mean = (x * self.frame_weights).sum((0, 2))
        centered = x - mean[:, None]
        variance = (centered.square() * self.frame_weights).sum((0, 2))
        if self.running_mean is not None and self.running_var is not None:
            assert self.num_batches_tracked is not None
            step_count, inverse_count = (
                self.num_batches_tracked.add_(1),
                self.frame_weights[0, 0, 0],
            )
            rate = 1 / step_count if self.momentum is None else self.momentum
            self.running_mean += rate * (mean.detach() - self.running_mean)
            self.running_var += rate * (variance.detach() / (1 - inverse_count) - self.running_var)
        gain = (variance + self.eps).rsqrt()[:, None]
        if not self.affine:
            return (centered * gain).to(x.dtype)
        return torch.addcmul(self.bias[:, None], centered, gain * self.weight[:, None]).to(x.dtype)
