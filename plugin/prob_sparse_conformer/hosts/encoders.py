"""What both toolkits need once they build our encoder, or their own with our layer type."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from prob_sparse_conformer.attention.options import OPTION_NAMES, SparseOptions, split_options
from prob_sparse_conformer.common.checks import require_known
from prob_sparse_conformer.engine.drop_in import swap_attention
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.hosts.patching import make_unsupported_error
from prob_sparse_conformer.modeling.checkpoint import to_current_key, to_legacy_key
from prob_sparse_conformer.models.registry import (
    ENCODER_SPECS,
    LAYER_TYPE,
    EncoderSpec,
    get_sparse_prefixes,
)

logger = logging.getLogger("prob_sparse_conformer")


class ToolkitEncoder(nn.Module):
    """What a toolkit needs of one of our encoders. The stock encoder loads what it saves."""

    spec: ClassVar[EncoderSpec]
    options: SparseOptions
    selfattention_layer_type = LAYER_TYPE

    def __init__(self, input_size: int, **encoder_conf: Any) -> None:
        super().__init__(input_size, **encoder_conf)
        if self.uses_old_names():
            self.register_state_dict_post_hook(rename_to_old)
        log_options(f"encoder: {self.spec.name}", self.options)

    def uses_old_names(self) -> bool:
        return True  # as every release of FunASR does


def define_encoder_classes(prefix: str, mixin: type, *bases: type) -> dict[str, type]:
    """A class for each of our encoders. Pickle needs them in the globals of `mixin`'s module."""
    classes = {}
    for spec in ENCODER_SPECS:
        name, attributes = prefix + spec.stock_class, {"__module__": mixin.__module__}
        parents = mixin, spec.import_class(), *bases
        classes[name] = type(name, parents, attributes | {"spec": spec})
    return classes


globals().update(define_encoder_classes("FunASR", ToolkitEncoder))


def construct_with_layer_type(
    spec: EncoderSpec, stock: Callable[..., None], encoder: Any, /, *args: Any, **conf: Any
) -> None:
    """Run a stock encoder's constructor without our options, and then swap its attention."""
    setting = f"{spec.layer_type_key}: {LAYER_TYPE}"
    if "share_layers" in conf:
        raise OptionError(
            f"share_layers needs `encoder: {spec.name}`; "
            f"with `{setting}` each layer selects for itself"
        )
    option_names = [name for name in OPTION_NAMES if name != "share_layers"]
    require_known(conf, list(inspect.signature(stock).parameters)[1:] + option_names)
    options, stock_conf = split_options(conf)
    stock(encoder, *args, **spec.with_stock_attention(stock_conf))
    swap_attention(encoder, options)
    encoder.selfattention_layer_type = LAYER_TYPE
    has_old_names = any(to_current_key(key) != key for key in encoder.state_dict())
    if has_old_names:
        encoder.register_load_state_dict_pre_hook(rename_to_old)
    log_options(setting, replace(options, share_layers=1))


def log_options(setting: str, options: SparseOptions) -> None:
    """Log the setting that selected prob-sparse attention, and its options."""
    description = ", ".join(f"{name}={value}" for name, value in asdict(options).items())
    logger.info("Prob-sparse attention is in use (%s) with %s", setting, description)


def rename_to_old(encoder: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Rename the encoder's keys in place. It serves as a hook for both saving and loading."""
    for key in [key for key in state if key.startswith(prefix)]:
        state[to_legacy_key(key)] = state.pop(key)


def require_sparse_encoder(model: nn.Module) -> None:
    """Some models ignore `encoder`, and a third party's encoder may accept any option."""
    if not get_sparse_prefixes(model):
        raise make_unsupported_error(f"{type(model).__name__} with this encoder")
