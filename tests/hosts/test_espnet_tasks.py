"""Every ESPnet task that offers `conformer` builds and trains with ours in its place."""

import importlib
from argparse import Namespace
from dataclasses import asdict

import numpy as np
import pytest
import torch

from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.hosts.espnet.adapter import TASKS as ESPNET_TASKS
from prob_sparse_conformer.models.registry import get_sparse_prefixes

TOKENS = ["<blank>", "<unk>", "<space>", "a", "b", "<na>", "<sop>", "<sos>", "<eos>", "<sos/eos>"]
TINY = {"attention_heads": 2, "linear_units": 16, "num_blocks": 2}
NO_DROPOUT = {"dropout_rate": 0.0, "positional_dropout_rate": 0.0}
ENCODER = TINY | NO_DROPOUT | {"output_size": 16, "cnn_module_kernel": 3}
DECODER = {"decoder": "transformer", "decoder_conf": TINY | NO_DROPOUT}
EXACT = {name: value for name, value in asdict(PRESETS["exact"]).items() if name != "share_layers"}
TEXTS = {"text": "text", "text_prev": "text", "text_ctc": "text"}

# Each task's settings, the options of each of its Conformers, and what its batch holds.
TASKS = {
    "asr": (DECODER, {"encoder": {}}, {"speech": "speech", "text": "text"}),
    "cls": ({}, {"encoder": {}}, {"speech": "speech", "label": "label"}),
    "diar": (
        {"num_spk": 2, "frontend_conf": {"hop_length": 128}},
        {"encoder": {"input_layer": "linear"}},
        {"speech": "speech", "spk_labels": "speakers"},
    ),
    "mt": (
        DECODER
        | {
            "model_conf": {"report_bleu": False},
            "frontend_conf": {"embed_dim": 16, "positional_dropout_rate": 0.0},
        },
        {"encoder": {"input_layer": None}},
        {"text": "text", "src_text": "text"},
    ),
    "s2st": (
        {
            "s2st_type": "discrete_unit",
            "frontend": "default",
            "tgt_feats_extract": None,
            "tgt_normalize": None,
            "synthesizer": "discrete_unit",
            "synthesizer_conf": TINY | NO_DROPOUT,
            "asr_ctc": True,
            "losses": [
                {"name": "asr_ctc", "type": "ctc", "conf": {}},
                {"name": "synthesis", "type": "attention", "conf": {}},
            ],
            "model_conf": {"report_bleu": False},
        },
        {"encoder": {}},
        {"src_speech": "speech", "tgt_speech": "text", "src_text": "text", "tgt_text": "text"},
    ),
    "s2t": (DECODER, {"encoder": {}}, {"speech": "speech", **TEXTS}),
    "s2t_ctc": (  # only ESPnet's e_branchformer_ctc takes a prompt, so ours encodes that prompt
        {
            "encoder_conf": NO_DROPOUT
            | TINY
            | {"output_size": 16, "use_cross_attention": True, "cgmlp_linear_units": 16}
        },
        {"promptencoder": {}},
        {"speech": "speech", "prefix": "prefix", **TEXTS},
    ),
    "slu": (DECODER, {"encoder": {}}, {"speech": "speech", "text": "text"}),
    "ssl": (
        {
            "frontend": "default",
            "frontend_conf": {},
            "preencoder": "linear",
            "preencoder_conf": {"output_size": 16},
            "loss": [{"name": "hubert", "conf": {"num_classes": 10, "final_dim": 8}}],
            "util": [],
        },
        {"encoder": {"input_layer": None}},
        {"speech": "speech", "text": "units"},
    ),
    "st": (
        DECODER
        | {"extra_asr_decoder": "transformer", "extra_asr_decoder_conf": TINY | NO_DROPOUT}
        | {"model_conf": {"asr_weight": 0.3, "mtlalpha": 0.5, "report_bleu": False}},
        {"encoder": {}, "hier_encoder": {"input_layer": None}},
        {"speech": "speech", "text": "text", "src_text": "text"},
    ),
}


def build_model(task, encoder, options):
    module = importlib.import_module(f"espnet2.tasks.{task}")
    members = (v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__)
    [task_class] = [member for member in members if hasattr(member, "build_model")]
    settings, encoders, _ = TASKS[task]
    config = task_class.get_default_config() | {"model_conf": {}} | settings
    config |= {name: TOKENS for name in config if name.endswith("token_list")}
    config.pop("transcript_token_list", None)
    for name, conf in encoders.items():
        config |= {name: encoder, f"{name}_conf": ENCODER | conf | options}
    return task_class.build_model(Namespace(**config))


def run_train_step(task, model):
    """The loss, and the gradients of the weights."""
    torch.manual_seed(0)
    np.random.seed(0)
    tensors = {
        "speech": torch.randn(2, 8000),
        "text": torch.randint(2, 5, (2, 4)),
        "prefix": torch.randint(2, 5, (2, 2)),
        "label": torch.randint(2, 5, (2, 1)),
        "units": torch.randint(10, (2, 63)),
        "speakers": torch.randint(2, (2, 8000, 2)).float(),
    }
    batch = {name: tensors[data_type].clone() for name, data_type in TASKS[task][2].items()}
    lengths = {f"{name}_lengths": torch.full((2,), x.size(1)) for name, x in batch.items()}
    loss = model.train()(**batch, **lengths)[0]
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("task", ESPNET_TASKS)
def test_task_training_step_matches_stock(task, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])  # or ESPnet would parse pytest's arguments
    stock = build_model(task, "conformer", {})
    weights = {key: value.clone() for key, value in stock.state_dict().items()}
    expected = run_train_step(task, stock)
    assert expected[0].isfinite()
    for name, options in (
        ("prob_sparse_conformer", EXACT),
        ("conformer", EXACT | {"selfattention_layer_type": "prob_sparse"}),
    ):
        sparse = build_model(task, name, options)
        assert len(get_sparse_prefixes(sparse)) == len(TASKS[task][1])
        sparse.load_state_dict(weights)
        torch.testing.assert_close(run_train_step(task, sparse), expected, atol=1e-4, rtol=1e-4)
