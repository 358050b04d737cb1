"""The registries of model formats and of encoders, and the names by which a config selects us.

The import hook loads this in every program that uses a toolkit, so it imports nothing of ours.
"""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

LAYER_TYPE = "prob_sparse"

# What a directory that `convert` wrote for FunASR may name.
MODEL_NAME = "ProbSparseModel"
TOKENIZER = "ProbSparseTokenizer"
LOG_MEL_FRONTEND = "ProbSparseLogMel"
STANDARDIZE = "ProbSparseStandardize"
PARAKEET_FRONTEND = "ProbSparseParakeetMel"
PARAKEET_NORMALIZE = "ProbSparseParakeetNorm"

# The stock constructor insists on the attention that goes with its `pos_enc_layer_type`.
STOCK_LAYER_TYPES = {"rel_pos": "rel_selfattn", "legacy_rel_pos": "legacy_rel_selfattn"}


class ModelSpec(NamedTuple):
    """A format of model directory. `reader` and `builder` name modules of this subpackage."""

    reader: str  # has `read_index`, `matches_config` and `read_directory`, and needs no toolkit
    builder: str  # has `build_model` and `build_features_and_joiner`
    package: str = ""  # the toolkit that `builder` imports
    encoder_module: str = ""  # of the toolkit's stock encoder, given its `stock_name`
    has_bpe_model: Callable[[Mapping[str, Any]], bool] = lambda config: False
    espnet_obstacle: str = ""  # why such a model cannot be converted for ESPnet


# By the name that manifests and exports store. The first that matches a config reads it.
MODEL_SPECS = {
    "funasr": ModelSpec(
        reader="funasr.directory",
        builder="funasr.build",
        package="funasr",
        encoder_module="funasr.models.{}.encoder",
        has_bpe_model=lambda config: (
            config.get("tokenizer") == "SentencepiecesTokenizer"
            or (config.get("tokenizer_conf") or {}).get("token_type") == "bpe"
        ),
        espnet_obstacle="ESPnet has no frontend that computes FunASR's features",
    ),
    "parakeet": ModelSpec(
        reader="parakeet",
        builder="parakeet",
        espnet_obstacle="ESPnet has no frontend for Parakeet's features, and needs blank id 0",
    ),
    "espnet": ModelSpec(
        reader="espnet",
        builder="espnet",
        package="espnet2",
        encoder_module="espnet2.asr.encoder.{}_encoder",
        has_bpe_model=lambda config: config.get("token_type", "bpe") == "bpe",
    ),
}


class EncoderSpec(NamedTuple):
    """One of our encoders, and the stock encoder whose checkpoints it loads."""

    title: str
    stock_name: str  # in ESPnet's configs
    stock_class: str  # which is its name in FunASR's configs
    location: str  # of our class, as `module:name`
    layer_type_key: str = ""  # if the stock encoder can also take our attention alone
    is_funasr_only: bool = False

    @property
    def name(self) -> str:
        """Ours, in either toolkit's configs."""
        return f"prob_sparse_{self.stock_name}"

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.stock_name, self.stock_class, self.name

    def import_class(self) -> Any:
        return resolve_name(self.location)

    def get_stock_module(self, toolkit: str) -> str:
        return MODEL_SPECS[toolkit].encoder_module.format(self.stock_name)

    def with_stock_attention(self, conf: Mapping[str, Any]) -> dict[str, Any]:
        layer_type = STOCK_LAYER_TYPES.get(conf.get("pos_enc_layer_type", "rel_pos"), "selfattn")
        return {**conf, self.layer_type_key: layer_type} if self.layer_type_key else dict(conf)


ENCODER_SPECS = [
    CONFORMER := EncoderSpec(
        title="Conformer",
        stock_name="conformer",
        stock_class="ConformerEncoder",
        location="prob_sparse_conformer.encoders.conformer:ProbSparseConformerEncoder",
        layer_type_key="selfattention_layer_type",
    ),
    E_BRANCHFORMER := EncoderSpec(
        title="E-Branchformer",
        stock_name="e_branchformer",
        stock_class="EBranchformerEncoder",
        location="prob_sparse_conformer.encoders.e_branchformer:ProbSparseEBranchformerEncoder",
        layer_type_key="attention_layer_type",
    ),
    SANM := EncoderSpec(
        title="SANM",
        stock_name="sanm",
        stock_class="SANMEncoder",
        location="prob_sparse_conformer.encoders.sanm:ProbSparseSanmEncoder",
        is_funasr_only=True,
    ),
    SENSE_VOICE := EncoderSpec(
        title="SenseVoice",
        stock_name="sense_voice",
        stock_class="SenseVoiceEncoderSmall",
        location="prob_sparse_conformer.encoders.sanm:ProbSparseSenseVoiceEncoder",
        is_funasr_only=True,
    ),
]


def get_encoder_names() -> list[str]:
    return [spec.name for spec in ENCODER_SPECS]


def get_encoder_spec(config: Mapping[str, Any]) -> EncoderSpec:
    """The spec of a whole model's encoder. An unknown name counts as a Conformer's."""
    name = config.get("encoder")
    return next((spec for spec in ENCODER_SPECS if name in spec.all_names), CONFORMER)


def get_layer_type_keys(conf: object) -> list[str]:
    """The keys of `conf` that select our layer type."""
    keys = [spec.layer_type_key for spec in ENCODER_SPECS]
    return [key for key in keys if isinstance(conf, Mapping) and conf.get(key) == LAYER_TYPE]


def has_layer_type(conf: object) -> bool:
    return bool(get_layer_type_keys(conf))


def requests_plugin(config: Mapping[str, Any]) -> bool:
    """Whether a whole model's config names our encoder or our layer type."""
    name, conf = config.get("encoder"), config.get("encoder_conf")
    return name in get_encoder_names() or has_layer_type(conf)


def get_sparse_prefixes(model: Any) -> tuple[str, ...]:
    """The key prefix of each of our encoders in a torch module: usually ("encoder.",) or ().

    They all have the same marker attribute. So does a model that is ours as a whole, which adds "",
    so that all of its keys are checked.
    """
    return tuple(
        f"{name}." if name else ""
        for name, module in model.named_modules()
        if getattr(module, "selfattention_layer_type", None) == LAYER_TYPE
    )


def has_bounded_context(model: Any) -> bool:
    """Whether `model` has our whole encoder, set to take a recording of any length."""
    options = getattr(getattr(model, "encoder", None), "options", None)
    return getattr(options, "max_context", None) is not None
