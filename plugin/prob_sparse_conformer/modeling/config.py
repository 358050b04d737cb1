"""The options that the stock encoders have in common, and which values we support."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from torch import nn

from prob_sparse_conformer.attention.options import OPTION_NAMES, SparseOptions, split_options
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.common.checks import (
    is_number,
    require,
    require_choice,
    require_count,
    require_known,
)
from prob_sparse_conformer.modeling.layers import SelfAttention
from prob_sparse_conformer.modeling.learnt_positions import GROUPS, LEARNT_POSITIONS
from prob_sparse_conformer.modeling.subsampling import CONVOLUTIONS

ACTIVATIONS = {
    "swish": nn.SiLU,
    "relu": nn.ReLU,
    "selu": nn.SELU,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
}
SWITCH = (True, False)
CHOICES: dict[str, Sequence[Any]] = {
    "input_layer": (*CONVOLUTIONS, "depthwise8", "linear", "embed", None),
    "rel_pos_type": ("legacy", "latest"),
    "pos_enc_layer_type": ("rel_pos", "legacy_rel_pos", "abs_pos", *LEARNT_POSITIONS),
    "final_norm": SWITCH,
    "scale_input": SWITCH,
    "interctc_use_conditioning": SWITCH,
    "use_flash_attn": SWITCH,
    "use_sdpa": SWITCH,
    "zero_triu": SWITCH,
    "qk_norm": SWITCH,
    "training_graphs": SWITCH,
}
STOCK_ATTENTIONS = {
    "latest": ("rel_selfattn",),
    "legacy": ("rel_selfattn", "legacy_rel_selfattn"),
    "absolute": ("selfattn",),
}
SIZES = ("output_size", "attention_heads", "linear_units", "num_blocks", "max_pos_emb_len")
RATES = ("dropout_rate", "positional_dropout_rate", "attention_dropout_rate", "layer_drop_rate")

Config = TypeVar("Config", bound="EncoderConfig")


@dataclass(frozen=True)
class EncoderConfig:
    """What `Stack` and attention read of `encoder_conf`. A subclass adds its block's options."""

    layer_type_key: ClassVar[str] = ""  # the option, if any, that names the kind of attention
    feed_forward_types: ClassVar[tuple[str, ...]] = ("linear",)
    normalizes_intermediate: ClassVar[bool] = True  # whether `after_norm` precedes intermediate CTC
    prompt_frames: ClassVar[int] = 0  # leading frames that attend to, and are attended by, all

    output_size: int = 256
    attention_heads: int = 4
    linear_units: int = 2048
    num_blocks: int = 6
    dropout_rate: float = 0.1
    positional_dropout_rate: float = 0.1
    attention_dropout_rate: float = 0.0
    input_layer: str | None = "conv2d"
    rel_pos_type: str = "legacy"
    pos_enc_layer_type: str = "rel_pos"
    interctc_layer_idx: list[int] = field(default_factory=list)
    interctc_use_conditioning: bool = False
    layer_drop_rate: float = 0.0
    max_pos_emb_len: int = 5000
    positionwise_layer_type: str = "linear"
    padding_idx: int = -1
    zero_triu: bool = False  # as in stock, it acts only under latest positions
    qk_norm: bool = False  # and this only under absolute ones
    # Not in the toolkits: these describe Parakeet.
    subsampling_channels: int = 256
    layer_norm_eps: float = 1e-12
    final_norm: bool = True
    scale_input: bool = True
    training_graphs: bool = False  # whether a GPU replays training steps as CUDA graphs
    # No value of these changes the stock encoder's result.
    use_flash_attn: bool = True
    use_sdpa: bool = False

    @classmethod
    def parse(cls: type[Config], conf: dict[str, Any]) -> tuple[Config, SparseOptions]:
        require_known(conf, [*OPTION_NAMES, *(option.name for option in fields(cls))])
        options, stock = split_options(conf)
        config = cls(**stock)
        config.check_training_graphs()
        return config, options

    def __post_init__(self) -> None:
        self.require_choices(CHOICES | {"positionwise_layer_type": self.feed_forward_types})
        self.check_numbers()

    def check_numbers(self) -> None:
        for name in (*SIZES, "subsampling_channels"):
            require_count(name, getattr(self, name), minimum=1)
        for name in (*RATES, "layer_norm_eps"):
            require(name, getattr(self, name), is_rate(getattr(self, name)), "a number in [0, 1)")
        self._check_combinations()

    def require_choices(self, choices: Mapping[str, Sequence[Any]]) -> None:
        for name, allowed in choices.items():
            require_choice(name, getattr(self, name), allowed)

    def _check_combinations(self) -> None:
        size, heads, blocks = self.output_size, self.attention_heads, self.num_blocks
        require(
            "output_size",
            size,
            size % 2 == 0 and size % heads == 0,
            f"even, and a multiple of attention_heads ({heads})",
        )
        require(
            "pos_enc_layer_type",
            self.pos_enc_layer_type,
            (self.rel_pos_type, self.pos_enc_layer_type) != ("latest", "legacy_rel_pos"),
            "rel_pos or abs_pos when rel_pos_type is latest",
        )
        is_grouped = self.pos_enc_layer_type != "conv" or size % GROUPS == 0
        require("output_size", size, is_grouped, f"a multiple of {GROUPS} for conv positions")
        if key := self.layer_type_key:
            kind = self.positions.kind
            choices = (*STOCK_ATTENTIONS[kind], "prob_sparse")
            require_choice(f"{key}, under {kind} positions,", getattr(self, key), choices)
        layers = self.interctc_layer_idx
        require(
            "interctc_layer_idx",
            layers,
            hasattr(layers, "__len__") and all(layer in range(1, blocks) for layer in layers),
            f"a list of block numbers from 1 to {blocks - 1}",
        )

    def check_training_graphs(self) -> None:
        """A graph repeats one sequence of kernels, and holds the encoder's own weights alone."""
        conflicts = {
            "stochastic_depth_rate": any(self.skip_rates),
            "layer_drop_rate": self.layer_drop_rate,
            "gradient_checkpoint_layers": self.recomputed_layers,
            "interctc_use_conditioning": self.interctc_use_conditioning,
        }
        for name, is_set in conflicts.items():
            is_valid = not (self.training_graphs and is_set)
            require("training_graphs", self.training_graphs, is_valid, f"false with {name}")

    def create_self_attention(self, index: int) -> SelfAttention:
        return SelfAttention(
            self.output_size,
            self.attention_heads,
            self.attention_dropout_rate,
            index,
            relative=self.positions.kind != "absolute",
            qk_norm=self.qk_norm,
        )

    def create_layer_norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.output_size, eps=self.layer_norm_eps)

    @property
    def has_final_norm(self) -> bool:
        return self.final_norm

    @property
    def positions(self) -> PositionStyle:
        kind = self.rel_pos_type if self.pos_enc_layer_type.endswith("rel_pos") else "absolute"
        zero_triu = self.zero_triu and kind == "latest"
        return PositionStyle(
            kind, self.output_size, self.positional_dropout_rate, self.max_pos_emb_len, zero_triu
        )

    @property
    def skip_rates(self) -> list[float]:
        """Each block's stochastic depth."""
        return [0.0] * self.num_blocks

    @property
    def recomputed_layers(self) -> Sequence[int]:
        """The layers that save no activations in training. 0 is the input layer."""
        return ()


def is_rate(value: Any) -> bool:
    return is_number(value) and 0 <= value < 1
