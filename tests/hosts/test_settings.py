"""Our settings take effect, or are refused by name. No toolkit may drop one in silence."""

import pytest
import torch
import yaml
from espnet2.asr_transducer.encoder.encoder import Encoder as TransducerEncoder
from espnet2.tasks.asr import encoder_choices
from espnet2.tasks.asr_transducer import ASRTransducerTask
from funasr.register import tables

from prob_sparse_conformer.encoders.conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.hosts.espnet.adapter import ESPnetAdapter
from prob_sparse_conformer.hosts.funasr.adapter import FunASRAdapter
from prob_sparse_conformer.models.registry import ENCODER_SPECS

SHAPE = {"input_size": 20, "output_size": 8, "attention_heads": 2, "num_blocks": 1}
LAYER_TYPE = {"selfattention_layer_type": "prob_sparse"}
BLOCK = {"block_type": "conformer", "hidden_size": 8, "linear_size": 8, "conv_mod_kernel_size": 3}
UNSUPPORTED_ENCODERS = ESPnetAdapter.unsupported_encoders + FunASRAdapter.unsupported_encoders
CONFORMERS = [encoder_choices.classes["conformer"], tables.encoder_classes["ConformerEncoder"]]


@pytest.fixture(params=CONFORMERS, ids=["espnet", "funasr"])
def conformer(request):
    return request.param


def test_espnet3_registers_the_encoder():
    from espnet3.systems.esp2_asr.task import encoder_choices

    encoder = encoder_choices.get_class("prob_sparse_conformer")(**SHAPE, sparse_rate=0.2)
    assert isinstance(encoder, ProbSparseConformerEncoder) and encoder.options.sparse_rate == 0.2


@pytest.mark.parametrize(
    ("positions", "stock_layer_type"),
    [
        ({"rel_pos_type": "latest"}, "rel_selfattn"),
        ({}, "rel_selfattn"),
        ({"pos_enc_layer_type": "legacy_rel_pos"}, "legacy_rel_selfattn"),
        ({"pos_enc_layer_type": "abs_pos"}, "selfattn"),
    ],
)
def test_layer_type_follows_the_positions_and_options(conformer, positions, stock_layer_type):
    stock = conformer(**SHAPE, **positions, selfattention_layer_type=stock_layer_type).eval()
    batch = torch.randn(1, 120, 20), torch.tensor([120])

    def measure_difference(**options):
        encoder = conformer(**SHAPE, **positions, **LAYER_TYPE, **options).eval()
        encoder.load_state_dict(stock.state_dict())
        return (encoder(*batch)[0] - stock(*batch)[0]).abs().max()

    assert measure_difference(sparse_rate=1.0) < 1e-4
    assert measure_difference(sparse_rate=0.2, lazy="value", dense_below=0) > 1e-2


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (LAYER_TYPE | {"share_layers": 4}, "share_layers needs `encoder: prob_sparse_conformer`"),
        (LAYER_TYPE | {"sparse_rate": 0}, r"sparse_rate must be a number in \(0, 1\]"),
        (LAYER_TYPE | {"sparse_rat": 0.5}, r"sparse_rat \(did you mean sparse_rate\?\)"),
    ],
)
def test_layer_type_rejects_invalid_options(conformer, conf, message):
    with pytest.raises(OptionError, match=message):
        conformer(**SHAPE, **conf)


def test_stock_conformer_rejects_plugin_options(conformer):
    with pytest.raises(TypeError, match="sparse_rate"):
        conformer(**SHAPE, sparse_rate=0.5)


def test_no_other_encoder_ignores_the_layer_type():
    supported = [name for spec in ENCODER_SPECS for name in spec.all_names]
    registered = [*encoder_choices.classes.items(), *tables.encoder_classes.items()]
    others = {
        factory
        for name, factory in registered
        if name not in supported and isinstance(factory, type)
    }
    assert len(others) > 30
    for other in sorted(others, key=str):
        if other.__name__ in UNSUPPORTED_ENCODERS:
            with pytest.raises(OptionError, match=f"{other.__name__} does not support prob-sparse"):
                other(input_size=20, **LAYER_TYPE)
            continue
        assert "prob_sparse" not in other.__init__.__code__.co_filename
        # Some fail an assertion, and FunASR's SANM encoders leave a name unset.
        with pytest.raises((TypeError, ValueError, AssertionError, NameError, AttributeError)):
            other(input_size=20, **LAYER_TYPE)


def test_asr_transducer_encoder_rejects_the_layer_type():
    assert TransducerEncoder(20, body_conf=[BLOCK]).output_size == 8
    for conf in (
        {"body_conf": [BLOCK | LAYER_TYPE]},
        {"body_conf": [BLOCK], "main_conf": LAYER_TYPE},
        {"body_conf": [BLOCK], **LAYER_TYPE},
    ):
        with pytest.raises(OptionError, match=r"asr_transducer task does not support .*asr task"):
            TransducerEncoder(20, **conf)


def test_asr_transducer_task_uses_our_loss_and_rejects_our_encoder(tmp_path):
    config = vars(ASRTransducerTask.get_parser().parse_args([])) | {
        "token_list": ["<blank>", "<unk>", "a", "<sos/eos>"],
        "input_size": 20,
        "encoder_conf": {"body_conf": [BLOCK]},
    }

    def build(config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return ASRTransducerTask.build_model_from_file(tmp_path / "config.yaml")[0]

    speech, text = torch.randn(2, 40, 20), torch.tensor([[2, 1], [2, -1]])
    loss, *_ = build(config)(speech, torch.tensor([40, 30]), text, torch.tensor([2, 1]))
    assert loss.requires_grad and 0 < loss < float("inf")
    with pytest.raises(OptionError, match="does not support prob-sparse attention"):
        build(config | {"encoder": "prob_sparse_conformer"})
