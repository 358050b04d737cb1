"""Whole E-Branchformer models with random weights, in both toolkits and in our commands."""

import json
from argparse import Namespace

import pytest
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from espnet2.tasks.asr import encoder_choices

from converted_cases import auto_model, generated_texts
from encoder_cases import SMALL_E_BRANCHFORMER
from espnet_cases import CONFIG, SPEECH, WEIGHTS, save_recipe, stock_texts
from funasr_cases import HYBRID, save_model
from prob_sparse_conformer import ProbSparseEBranchformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.evaluation.settings import build_recognizers
from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.registry import get_sparse_prefixes
from prob_sparse_conformer.recipes.training import apply_options
from speech import RATE, SAMPLE

NAME = "prob_sparse_e_branchformer"
LAYER_TYPE = {"attention_layer_type": "prob_sparse"}
EXACT = {"sparse_rate": 1.0, "max_context": None}
CLIP = SPEECH[: 2 * RATE]
FUNASR = HYBRID | {"model": "EBranchformer", "encoder": "EBranchformerEncoder"}
FUNASR |= {"encoder_conf": SMALL_E_BRANCHFORMER, "frontend_conf": {}}
NO_DROPOUT = {"dropout_rate": 0.0, "positional_dropout_rate": 0.0}
OWSM = {  # v3.1's base model, with two of its six blocks
    **{"output_size": 384, "attention_heads": 6, "num_blocks": 2, "linear_units": 1536},
    **{"attention_layer_type": "selfattn", "pos_enc_layer_type": "abs_pos"},
    **{"cgmlp_linear_units": 1536, "cgmlp_conv_kernel": 31, "merge_conv_kernel": 31},
    **{"use_ffn": True, "macaron_ffn": True, **NO_DROPOUT},
}
both_integrations = pytest.mark.parametrize("by_layer_type", [False, True])


def make_overrides(by_layer_type):
    conf = {"encoder_conf": EXACT | (LAYER_TYPE if by_layer_type else {})}
    return conf if by_layer_type else conf | {"encoder": NAME}


@pytest.fixture(scope="module")
def espnet(tmp_path_factory):
    """A stock model's directory, and ESPnet's own text for `CLIP`."""
    directory = tmp_path_factory.mktemp("espnet")
    save_recipe(directory, encoder="e_branchformer", encoder_conf=SMALL_E_BRANCHFORMER)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, stock_texts(CONFIG, WEIGHTS, [CLIP], beam_size=2, ctc_weight=1.0)


@pytest.fixture(scope="module")
def funasr(tmp_path_factory):
    """A stock model's directory, and the stock model."""
    directory = tmp_path_factory.mktemp("funasr")
    return directory, save_model(directory, FUNASR)


def run_transcribe(capsys, model, *arguments):
    capsys.readouterr()
    command = ["transcribe", SAMPLE, "--model", model, "--format", "jsonl", *arguments]
    assert main(list(map(str, command))) == 0
    return json.loads(capsys.readouterr().out)["text"]


@both_integrations
def test_e_branchformer_speech2text_matches_stock(espnet, by_layer_type, monkeypatch):
    directory, expected = espnet
    monkeypatch.chdir(directory)
    sparse = Speech2Text(
        CONFIG, WEIGHTS, beam_size=2, ctc_weight=1.0, **make_overrides(by_layer_type)
    )
    assert get_sparse_prefixes(sparse.asr_model) == ("encoder.",)
    assert [" ".join(sparse(CLIP)[0][0].split())] == expected != [""]


@both_integrations
@torch.no_grad()
def test_e_branchformer_auto_model_matches_stock(funasr, by_layer_type):
    directory, stock = funasr
    sparse = auto_model(directory, **make_overrides(by_layer_type))
    assert get_sparse_prefixes(sparse.model) == ("encoder.",)
    assert set(sparse.model.state_dict()) == set(stock.model.state_dict())
    inputs = torch.randn(1, 200, 80), torch.tensor([200])
    actual, expected = (auto.model.eval().encoder(*inputs)[0] for auto in (sparse, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert generated_texts(sparse, [CLIP])[0]


@both_integrations
def test_e_branchformer_reports_a_missing_key(espnet, by_layer_type, monkeypatch, tmp_path):
    monkeypatch.chdir(espnet[0])
    weights = torch.load(WEIGHTS)
    del weights["encoder.encoders.1.cgmlp.csgu.conv.bias"]
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(ModelError, match=r"csgu\.conv\.bias"):
        Speech2Text(CONFIG, tmp_path / "model.pth", **make_overrides(by_layer_type))


@pytest.mark.parametrize("toolkit", ["espnet", "funasr"])
def test_evaluate_compares_with_the_stock_encoder(toolkit, request):
    model = load_model(str(request.getfixturevalue(toolkit)[0]))
    assert isinstance(model.encoder, ProbSparseEBranchformerEncoder)
    recognizers = build_recognizers(model, "ctc", {"dense": PRESETS["exact"]})
    recognizers["stock"] = build_stock_recognizer(model, "ctc", {})
    dense, stock = (recognizers[name].encode([CLIP, SPEECH]) for name in ("dense", "stock"))
    torch.testing.assert_close(dense, stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("toolkit", "command"),
    [
        ("espnet", "convert --to espnet"),
        ("espnet", "convert --to funasr"),
        ("funasr", "convert --to funasr"),
        pytest.param("espnet", "export", marks=pytest.mark.slow),
    ],
)
def test_e_branchformer_text_survives_conversion_and_export(
    toolkit, command, request, tmp_path, capsys
):
    source, (name, *arguments) = request.getfixturevalue(toolkit)[0], command.split()
    assert (
        main([name, str(source), str(out := tmp_path / "out"), *arguments, "--preset", "exact"])
        == 0
    )
    assert run_transcribe(capsys, out) == run_transcribe(capsys, source, "--preset", "exact") != ""
    if name == "convert":
        assert yaml.safe_load((out / "config.yaml").read_text())["encoder"] == NAME


@both_integrations
def test_owsm_training_step_matches_stock(by_layer_type, monkeypatch):
    from espnet2.tasks.s2t import S2TTask

    monkeypatch.setattr("sys.argv", ["s2t_train"])  # or ESPnet would parse pytest's arguments
    config = S2TTask.get_default_config() | {
        "token_list": ["<blank>", "<unk>", "<space>", "a", "b", "<na>", "<sop>", "<sos>", "<eos>"],
        "encoder": "e_branchformer",
        "decoder": "transformer",
        "decoder_conf": {"linear_units": 8, "num_blocks": 1} | NO_DROPOUT,
    }

    def build(encoder_conf, **changes):
        return S2TTask.build_model(
            Namespace(**config | changes | {"encoder_conf": OWSM | encoder_conf})
        )

    def run_train_step(model):
        torch.manual_seed(0)
        batch = {name: torch.randint(2, 5, (2, 4)) for name in ("text", "text_prev", "text_ctc")}
        batch["speech"] = torch.randn(2, 8000)
        lengths = {f"{name}_lengths": torch.full((2,), x.size(1)) for name, x in batch.items()}
        loss = model(**batch, **lengths)[0]
        loss.backward()
        return loss, {name: weight.grad for name, weight in model.named_parameters()}

    stock, sparse = build({}), build(**make_overrides(by_layer_type))
    sparse.load_state_dict(stock.state_dict())
    assert get_sparse_prefixes(sparse) == ("encoder.",)
    torch.testing.assert_close(run_train_step(sparse), run_train_step(stock), atol=1e-4, rtol=1e-4)


def test_recipe_options_keep_the_e_branchformer():
    assert apply_options({"encoder": "e_branchformer"}, PRESETS["default"])["encoder"] == NAME


@pytest.mark.parametrize(
    ("name", "conf", "message"),
    [
        ("e_branchformer", LAYER_TYPE | {"share_layers": 2}, f"needs `encoder: {NAME}`"),
        ("e_branchformer", {"selfattention_layer_type": "prob_sparse"}, "attention_layer_type"),
        ("conformer", LAYER_TYPE, "did you mean selfattention_layer_type"),
        ("branchformer", LAYER_TYPE, "BranchformerEncoder does not support"),
    ],
)
def test_layer_type_key_of_another_encoder_is_rejected(name, conf, message):
    with pytest.raises(OptionError, match=message):
        encoder_choices.get_class(name)(80, **conf)


def test_funasr_e_branchformer_without_input_layer_is_rejected(tmp_path):
    config = FUNASR | {"encoder_conf": {"input_layer": None}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(ModelError, match="input_layer: null"):
        load_model(str(tmp_path))
