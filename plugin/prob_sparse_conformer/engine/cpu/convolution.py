"""Convolutions for inference on one utterance, with channels last in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common.memory import allocate_floats
from prob_sparse_conformer.common.slicing import ceil_div
from prob_sparse_conformer.engine.prepare import InferenceLayer
from prob_sparse_conformer.kernels.cpu import convolution as kernel
from prob_sparse_conformer.kernels.cpu.activations import ELEMENTWISE, NONE
from prob_sparse_conformer.kernels.cpu.vectors import LANES


class DenseConvolution(InferenceLayer):
    """An unpadded `Conv2d`, as a linear layer of any precision on its windows."""

    @staticmethod
    def supports(conv: Any) -> bool:
        if not isinstance(conv, nn.Conv2d) or conv.in_channels == 1:
            return False
        return (conv.groups, conv.padding, conv.dilation) == (1, (0, 0), (1, 1))

    def __init__(self, conv: Any, activation: nn.Module | None, create_linear: Any) -> None:
        super().__init__()
        self.kernel_size, self.stride = conv.kernel_size, conv.stride
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        self.linear = create_linear(weight, conv.bias, None, activation)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [1, channels, time, frequency]."""
        x = x.contiguous(memory_format=torch.channels_last)
        _, channels, rows, columns = x.shape
        (height, width), (row_hop, column_hop) = self.kernel_size, self.stride
        output_shape = (rows - height) // row_hop + 1, (columns - width) // column_hop + 1
        row_stride = columns * channels
        strides = row_hop * row_stride, column_hop * channels, row_stride, 1
        windows = x.as_strided((*output_shape, height, width * channels), strides)
        return self.linear.forward_windows(windows).permute(2, 0, 1)[None]


class DepthwiseConvolution(InferenceLayer):
    """A `Conv1d` or `Conv2d` in which each output channel reads one input channel, in fp32."""

    @staticmethod
    def supports(conv: Any) -> bool:
        if not isinstance(conv, nn.Conv1d | nn.Conv2d) or type(conv.padding) is not tuple:
            return False
        is_plain = conv.padding_mode == "zeros" and set(conv.dilation) == {1}
        return (
            is_plain and conv.groups == conv.in_channels and conv.groups in (1, conv.out_channels)
        )

    def __init__(self, conv: Any, activation: nn.Module | None) -> None:
        super().__init__()
        self.channels, extra_channels = conv.out_channels, -conv.out_channels % LANES
        # The rows of a `Conv1d` are filled in.
        self.geometry = (1, *conv.kernel_size)[-2:], (1, *conv.stride)[-2:], (0, *conv.padding)[-2:]
        weight = F.pad(conv.weight.flatten(1), (0, 0, 0, extra_channels)).unflatten(0, (-1, LANES))
        bias = weight.new_zeros(self.channels) if conv.bias is None else conv.bias
        self.weight, self.bias = weight.mT.contiguous(), F.pad(bias, (0, extra_channels))
        self.fused_activation = ELEMENTWISE.get(type(activation), NONE)
        self.activation = activation if self.fused_activation == NONE else None

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [1, channels, time] or [1, channels, time, frequency]."""
        channels, width = x.size(1), len(self.bias)
        if channels not in (1, self.channels) or x.dtype != torch.float32 or not x.is_cpu:
            raise ValueError(f"expected {self.channels} float32 channels, not {x.dtype} {x.shape}")
        if channels > 1 and x.stride(1) != 1:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        size, (kernel_size, hop, padding) = (1, *x.shape[2:])[-2:], self.geometry
        rows, columns = ((size[i] + 2 * padding[i] - kernel_size[i]) // hop[i] + 1 for i in (0, 1))
        output = allocate_floats(rows, columns, width)
        tile_count = rows * ceil_div(columns, kernel.TILE)
        task_tiles = ceil_div(tile_count, torch.get_num_threads())
        inputs = x, channels, *size, *x.stride()[-2:]
        outputs = output, columns, tile_count, task_tiles
        layer = self.weight, self.bias, width, *kernel_size, *hop, *padding, self.fused_activation
        args = kernel.KernelArgs._make((*inputs, *outputs, *layer))
        kernel.convolve(args, ceil_div(tile_count, task_tiles))
        axes = 4 - x.dim()  # 1 drops the row of a `Conv1d`
        shape, strides = (rows, columns)[axes:], (columns * width, width)[axes:]
        output = output.as_strided((1, self.channels, *shape), (output.numel(), 1, *strides))
        return output if self.activation is None else self.activation(output)
