"""The encoders to compare in PyTorch: the stock ones and ours, with equal random weights."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.common.checks import require, require_package
from prob_sparse_conformer.engine.drop_in import swap_attention
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.evaluation.settings import copy_sharing_weights
from prob_sparse_conformer.modeling.checkpoint import convert_parakeet_keys
from prob_sparse_conformer.models import parakeet
from prob_sparse_conformer.models.load import import_quietly
from prob_sparse_conformer.models.registry import (
    CONFORMER,
    E_BRANCHFORMER,
    SANM,
    SENSE_VOICE,
    EncoderSpec,
)

FEATURES = 80
FRAMES_PER_SECOND = 100
PAPER_SIZE: dict[str, Any] = {
    "num_blocks": 16,
    "output_size": 256,
    "attention_heads": 4,
    "linear_units": 2048,
    "cnn_module_kernel": 15,
    "macaron_style": True,
    "rel_pos_type": "latest",
}
E_BRANCHFORMER_SIZE: dict[str, Any] = {  # of ESPnet's LibriSpeech-100 recipe
    "num_blocks": 12,
    "output_size": 256,
    "attention_heads": 4,
    "linear_units": 1024,
    "cgmlp_linear_units": 1024,
    "cgmlp_conv_kernel": 31,
    "merge_conv_kernel": 31,
    "use_ffn": True,
    "macaron_ffn": True,
}
ESPNET_SIZES = {
    "paper": (CONFORMER, PAPER_SIZE),
    "e-branchformer": (E_BRANCHFORMER, E_BRANCHFORMER_SIZE),
}
SANM_SIZES = {"paraformer": (SANM, {}), "sense-voice": (SENSE_VOICE, {"tp_blocks": 20})}
STOCK_ROWS = ("stock", "stock-sdpa")
PLUGIN_ROWS: dict[str, SparseOptions] = {
    "exact": PRESETS["exact"],
    "exact-bounded": replace(PRESETS["default"], sparse_rate=1.0),
    "paper": PRESETS["paper"],
    "default": PRESETS["default"],
    "layer-type": PRESETS["default"],  # in the stock encoder
    "no-triton": PRESETS["default"],
    "training-graphs": PRESETS["default"],
}
PLUGIN_ROWS |= {
    f"{row}-{precision}": replace(options, precision=precision)
    for row, options in PLUGIN_ROWS.items()
    for precision in ("fp32", "bf16", "int8")
}


class Size:
    """The shape of a model. The encoders that it builds have equal weights."""

    name: str
    family = CONFORMER
    library: str  # the distribution that has the stock encoder
    conf: dict[str, Any]  # our `encoder_conf`
    peer_bases: tuple[str, ...]  # the stock rows that the other runtimes start from
    features, frames_per_second = FEATURES, float(FRAMES_PER_SECOND)

    def build_stock(self, row: str) -> Any:
        raise NotImplementedError

    def get_weights(self) -> Mapping[str, Tensor]:
        """The stock weights, under our names."""
        raise NotImplementedError

    @cached_property
    def _plugin_weights(self) -> dict[str, Tensor]:
        """A copy, since a peer that opens shared weights for writing would make us repack them."""
        return {key: weight.clone() for key, weight in self.get_weights().items()}

    def build_encoder(self, row: str) -> Any:
        """A new encoder for a row of `STOCK_ROWS` or `PLUGIN_ROWS`."""
        if row.startswith("stock"):
            return self.build_stock(row).eval()
        if row.startswith("layer-type"):
            require("--size, for the layer type,", self.name, self.name in ESPNET_SIZES, "ESPnet's")
            swap_attention(encoder := self.build_stock("stock"), PLUGIN_ROWS[row])
            encoder.load_state_dict(self._plugin_weights, assign=True)
            return encoder.eval()
        with torch.device("meta"):
            conf = asdict(PLUGIN_ROWS[row]) | {"training_graphs": row.startswith("training")}
            encoder = self.family.import_class()(self.features, **self.conf | conf)
        encoder.load_state_dict(self._plugin_weights, assign=True)
        return encoder.eval()

    def build_one_block(self, row: str) -> Any:
        """One block of ESPnet's encoder at this width, with the row's attention."""
        shape = {key: self.conf[key] for key in ("output_size", "attention_heads", "rel_pos_type")}
        encoder = _build_espnet_encoder(self.family, shape | {"num_blocks": 1}, row)
        if row in PLUGIN_ROWS:
            swap_attention(encoder, PLUGIN_ROWS[row])
        return encoder.eval()


class EspnetSize(Size):
    """ESPnet's encoder. Which attention is the faster depends on the runtime and the length."""

    library, peer_bases = "espnet", STOCK_ROWS

    def __init__(self, name: str, blocks: int | None, positions: str) -> None:
        self.name, (self.family, conf) = name, ESPNET_SIZES[name]
        self.conf = conf | {"rel_pos_type": positions, "num_blocks": blocks or conf["num_blocks"]}
        self._stock = {
            row: _build_espnet_encoder(self.family, self.conf, row) for row in STOCK_ROWS
        }

    def build_stock(self, row: str) -> Any:
        return copy_sharing_weights(self._stock[row])

    def get_weights(self) -> Mapping[str, Tensor]:
        return self._stock["stock"].state_dict()


class ParakeetSize(Size):
    """transformers' encoder, whose default shape is Parakeet 0.6B's."""

    name, library, peer_bases = "parakeet", "transformers", ("stock-sdpa",)

    def __init__(self, blocks: int | None, positions: str) -> None:
        require("--positions, for Parakeet,", positions, positions == "latest", "latest")
        if find_spec("transformers") is None:
            raise ProbSparseError("Parakeet's baseline needs a package: pip install transformers")
        from transformers import ParakeetEncoder, ParakeetEncoderConfig

        upstream_config = ParakeetEncoderConfig(layerdrop=0.0)
        upstream_config.num_hidden_layers = blocks or upstream_config.num_hidden_layers
        self.conf = parakeet.translate_encoder_conf(vars(upstream_config))
        torch.manual_seed(0)
        self._stock = ParakeetEncoder(upstream_config)

    @classmethod
    def from_model(cls, model: Any) -> "ParakeetSize":
        """The encoder of a model that transformers has loaded, with its trained weights."""
        size, upstream_config = cls.__new__(cls), model.encoder.config
        size._stock, size.features = model.encoder, upstream_config.num_mel_bins
        size.name = f"parakeet-{Path(model.name_or_path).name}"  # its graphs are kept by this name
        size.conf = parakeet.translate_encoder_conf(vars(upstream_config))
        return size

    def build_stock(self, row: str) -> Any:
        encoder = copy_sharing_weights(self._stock)
        encoder.set_attn_implementation("sdpa" if row == "stock-sdpa" else "eager")
        return _ToolkitCallAdapter(encoder)

    def get_weights(self) -> Mapping[str, Tensor]:
        weights = convert_parakeet_keys(self._stock.state_dict(prefix="encoder."))
        return {key.removeprefix("encoder."): value for key, value in weights.items()}


class SanmSize(Size):
    """FunASR's encoder of Paraformer-large or SenseVoiceSmall. Peers get FunASR's export form."""

    library, peer_bases = "funasr", ("stock-export",)
    features, frames_per_second = 7 * FEATURES, FRAMES_PER_SECOND / 6

    def __init__(self, name: str, blocks: int | None) -> None:
        require_package("funasr", "funasr", "the benchmark's baseline")
        self.name, (self.family, conf) = name, SANM_SIZES[name]
        self.conf = conf | {"output_size": 512, "num_blocks": blocks or 50, "input_layer": "pe"}
        self._classes = import_quietly("funasr.register").tables.encoder_classes
        torch.manual_seed(0)
        self._stock = self._classes[self.family.stock_class](self.features, **self.conf)
        # SenseVoice's encoder scales its input in place.
        self._stock.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(), inputs[1]))

    def build_stock(self, row: str) -> Any:
        if row == "stock-sdpa":
            raise ProbSparseError("FunASR's SANM has no SDPA")
        encoder = copy_sharing_weights(self._stock)
        is_rewritten = row == "stock-export" and self.family is SANM
        return self._classes["SANMEncoderExport"](encoder) if is_rewritten else encoder

    def get_weights(self) -> Mapping[str, Tensor]:
        return self._stock.state_dict()


class _ToolkitCallAdapter(nn.Module):
    """transformers' encoder with the toolkits' call. It pays for a mask only if it needs one."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.encoders = encoder, list(encoder.layers)

    def forward(self, features: Tensor, lengths: Tensor, **_: Tensor) -> tuple[Tensor]:
        mask = None
        if len(features) > 1:
            mask = torch.arange(features.size(1), device=features.device) < lengths[:, None]
        return (self.encoder(features, mask).last_hidden_state,)


def _build_espnet_encoder(family: EncoderSpec, conf: Mapping[str, Any], row: str) -> Any:
    require_package("espnet2", "espnet", "the benchmark's baseline")
    stock_class = resolve_name(f"{family.get_stock_module('espnet')}:{family.stock_class}")
    torch.manual_seed(0)
    return stock_class(FEATURES, **conf, use_sdpa=row == "stock-sdpa")
