"""Our encoders as ESPnet expects them."""

from typing import Any

import torch
from espnet2.asr.encoder.abs_encoder import AbsEncoder

# The module that defines these has moved between releases, but every release imports them here.
from espnet2.asr.encoder.conformer_encoder import (
    ConformerEncoder,
    Conv2dSubsampling,
    TooShortUttError,
)
from torch import Tensor, nn

from prob_sparse_conformer.hosts.encoders import ToolkitEncoder, define_encoder_classes


class ESPnetEncoder(ToolkitEncoder):
    min_frames: int

    @property
    def _output_size(self) -> int:
        """The slu task reads the stock encoder's private attribute."""
        return self.output_size()  # type: ignore[operator]

    def uses_old_names(self) -> bool:
        """Whether this release of ESPnet keeps the subsampler's projection in a Sequential."""
        with torch.device("meta"):  # so that no random number is drawn
            return isinstance(Conv2dSubsampling(7, 2, 0.0).out, nn.Sequential)

    def forward(self, xs_pad: Tensor, ilens: Tensor, *args: Any, **kwargs: Any) -> Any:
        # asr_inference catches this, writes an empty result and goes on.
        frame_count = xs_pad.size(1)
        if frame_count < self.min_frames:
            message = f"has {frame_count} frames, and subsampling needs {self.min_frames}"
            raise TooShortUttError(message, frame_count, self.min_frames)
        return super().forward(xs_pad, ilens, *args, **kwargs)


globals().update(define_encoder_classes("ESPnet", ESPnetEncoder, AbsEncoder))
# The s2st task asserts that its encoder is a `ConformerEncoder`.
ConformerEncoder.register(globals()["ESPnetConformerEncoder"])
