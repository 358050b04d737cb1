"""A network that `AutoModel` has built, as this package's `Model`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.models.funasr import build as funasr
from prob_sparse_conformer.models.funasr.tokenizer import TokenListTokenizer
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import TOKENIZER
from prob_sparse_conformer.models.weights import fill_network

MODULE_NAMES = ("normalize", "encoder", "ctc", "decoder", "joint_network", "embed")


def get_directory(config: Mapping[str, Any]) -> ModelDirectory:
    """`AutoModel` has put objects in place of two names in `config`. This restores the names."""
    frontend, tokenizer = type(config["frontend"]), type(config["tokenizer"])
    names = (name for name, candidate in funasr.FRONTENDS.items() if frontend is candidate)
    config = dict(config) | {
        "frontend": next(names, frontend.__name__),
        "tokenizer": TOKENIZER if tokenizer is TokenListTokenizer else tokenizer.__name__,
    }
    root = Path(config.get("model_path", ""))
    weights = Path(config.get("init_param") or root / "model.pt")
    return ModelDirectory("funasr", root, root / "config.yaml", weights, config)


def create_view(network: Any, config: Mapping[str, Any]) -> Model:
    """A model that shares the network's modules, and so its weights and its device."""
    model = Model(
        get_directory(config),
        nn.ModuleDict({name: x for name, x in network.named_children() if name in MODULE_NAMES}),
        funasr.wrap_features(config["frontend"], network.normalize),
        funasr.build_vocabulary(config["tokenizer"], config),
        network.encoder,
    )
    funasr.add_decoders(model, network.sos, network.eos)
    return model


def copy_model(network: Any, config: Mapping[str, Any]) -> Model:
    """A model on the CPU with our whole encoder, even if the network has only our attention."""
    directory = get_directory(config)
    model = funasr.build_model(directory)
    model.encoder.options = getattr(network.encoder, "options", directory.options)
    model.encoder.is_frozen = True
    # An export reads weights through NumPy, after which writes to them cannot be tracked cheaply.
    state = {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}
    fill_network(model.network, state, "the model in memory")
    model.network.eval().requires_grad_(False)
    return model
