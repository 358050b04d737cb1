import argparse
import copy

import pytest
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from espnet2.layers.create_adapter import create_adapter
from espnet2.tasks import abs_task
from espnet2.tasks.asr import ASRTask

from prob_sparse_conformer.errors import ModelError

SHAPE = {"output_size": 8, "attention_heads": 2, "linear_units": 8, "num_blocks": 2}
INTEGRATIONS = {
    "stock": ("conformer", {}),
    "encoder": ("prob_sparse_conformer", {}),
    "layer type": ("conformer", {"selfattention_layer_type": "prob_sparse"}),
}
DEFAULT_CONFIG = vars(ASRTask.get_parser().parse_args([]))
BIAS = "encoder.encoders.1.self_attn.linear_q.bias"


def make_config(integration):
    encoder, conf = INTEGRATIONS[integration]
    return copy.deepcopy(DEFAULT_CONFIG) | {
        "token_list": ["<blank>", "<unk>", "a", "<sos/eos>"],
        "input_size": 20,
        "encoder": encoder,
        "encoder_conf": SHAPE | conf,
        "decoder": "transformer",
        "decoder_conf": {"attention_heads": 2, "linear_units": 8, "num_blocks": 1},
    }


def build(integration):
    return ASRTask.build_model(argparse.Namespace(**make_config(integration)))


def rename_to_old(weights):
    return {key.replace("embed.out.", "embed.out.0."): value for key, value in weights.items()}


def get_loaded_keys(model, weights):
    return {key for key, value in model.state_dict().items() if torch.equal(value, weights[key])}


@pytest.fixture(params=["encoder", "layer type"])
def integration(request):
    return request.param


@pytest.fixture
def dense():
    weights = build("stock").state_dict()
    return {key: (torch.rand(value.shape) + 2).to(value.dtype) for key, value in weights.items()}


@pytest.fixture
def init_param(tmp_path):
    def load(integration, checkpoint, suffix="", ignore_init_mismatch=False):
        torch.save(checkpoint, tmp_path / "model.pth")
        model = build(integration)
        abs_task.load_pretrained_model(f"{tmp_path}/model.pth{suffix}", model, ignore_init_mismatch)
        return model

    return load


@pytest.fixture
def from_file(tmp_path):
    def load(integration, checkpoint):
        torch.save(checkpoint, tmp_path / "model.pth")
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(make_config(integration)))
        return ASRTask.build_model_from_file(model_file=tmp_path / "model.pth")[0]

    return load


@pytest.fixture(params=["init_param", "from_file"])
def load(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "save", [dict, rename_to_old, lambda weights: {"state_dict": rename_to_old(weights)}]
)
def test_espnet_loads_new_old_and_funasr_key_names(integration, load, save, dense):
    assert get_loaded_keys(load(integration, save(dense)), dense) == set(dense)


def test_old_names_survive_ignore_init_mismatch(integration, init_param, dense):
    checkpoint = rename_to_old(dense) | {"ctc.ctc_lo.bias": torch.zeros(99)}
    model = init_param(integration, checkpoint, ignore_init_mismatch=True)
    assert get_loaded_keys(model, dense) == set(dense) - {"ctc.ctc_lo.bias"}


def test_espnet_reports_a_missing_key(integration, load, dense):
    del dense[BIAS]
    with pytest.raises(ModelError, match=f"missing keys {BIAS}"):
        load(integration, dense)


def test_espnet_reports_an_unexpected_key(integration, load, dense):
    with pytest.raises(ModelError, match=r"unexpected keys encoder\.encoders\.2\.norm"):
        load(integration, dense | {"encoder.encoders.2.norm_ff.bias": torch.zeros(8)})


def test_espnet_reports_a_shape_mismatch(integration, init_param, from_file, dense):
    dense[BIAS] = torch.zeros(9)
    with pytest.raises(ModelError, match=rf"{BIAS} is \[9\], not \[8\]"):
        init_param(integration, dense, ignore_init_mismatch=True)
    with pytest.raises(RuntimeError, match=BIAS):
        from_file(integration, dense)


@pytest.mark.parametrize("key", ["ctc.ctc_lo.bias", "decoder.output_layer.weight"])
def test_inference_reports_a_missing_head_weight(integration, from_file, dense, key):
    del dense[key]
    with pytest.raises(ModelError, match=f"missing keys {key}"):
        from_file(integration, dense)


@pytest.mark.parametrize("key", [BIAS, "ctc.ctc_lo.bias"])
def test_espnet_reports_a_nan_weight(integration, load, dense, key):
    dense[key][1] = float("nan")
    with pytest.raises(ModelError, match=f"NaN or infinity in {key}$"):
        load(integration, dense)


def test_inference_rejects_weights_in_an_unknown_section(integration, from_file, dense):
    with pytest.raises(ModelError, match=r"encoder\.embed.* and \d+ more"):
        from_file(integration, {"weights": dense})


@pytest.mark.parametrize(
    ("section", "template"),
    [
        ("state_dict", "model.{}.{}"),  # Lightning
        ("model", "_orig_mod.{}.{}"),  # torch.compile
        ("state_dict", "model.{}._orig_mod.{}"),
        ("module", "{}.{}"),  # DeepSpeed
    ],
)
def test_wrapped_checkpoint_loads_every_weight(integration, load, dense, section, template):
    weights = {template.format(*key.split(".", 1)): weight for key, weight in dense.items()}
    assert get_loaded_keys(load(integration, {section: weights, "epoch": 3}), dense) == set(dense)


def test_init_param_source_may_name_a_wrapper_prefix(integration, init_param, dense):
    weights = {f"model.{key}": weight for key, weight in dense.items()} | {"step": torch.ones(1)}
    assert get_loaded_keys(init_param(integration, weights, ":model:"), dense) == set(dense)


@pytest.mark.parametrize("use_adapter", [True, False])
def test_lora_checkpoint_gives_the_stock_output_in_speech2text(integration, use_adapter, tmp_path):
    adapter_conf = {"rank": 2, "target_modules": ["linear_q", "w_1", "ctc_lo"]}
    create_adapter(model := build("stock"), "lora", adapter_conf)
    for key, weight in model.train().named_parameters():
        if key.endswith("lora_B"):
            torch.nn.init.normal_(weight)
    torch.save(model.eval().state_dict(), tmp_path / "model.pth")  # as the trainer saves it
    features = torch.randn(40, 20)

    def decode(integration):
        config = make_config(integration) | {
            "use_adapter": use_adapter,
            "adapter_conf": adapter_conf,
        }
        config["encoder_conf"] |= {} if integration == "stock" else {"precision": "fp32"}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        speech2text = Speech2Text(tmp_path / "config.yaml", tmp_path / "model.pth", beam_size=2)
        [(_, _, token_ids, hypothesis)] = speech2text(features)
        return token_ids, float(hypothesis.score)

    token_ids, score = decode("stock")
    assert decode(integration) == (token_ids, pytest.approx(score, rel=1e-4))


@pytest.mark.parametrize(
    ("suffix", "is_loaded"),
    [
        (":decoder:decoder", lambda key: key.startswith("decoder.")),
        (":encoder:encoder", lambda key: key.startswith("encoder.")),
        (":encoder:encoder:", lambda key: key.startswith("encoder.")),
        (":encoder.embed:encoder.embed", lambda key: key.startswith("encoder.embed.")),
        (":::encoder", lambda key: not key.startswith("encoder.")),
        (":::ctc,encoder.embed.out.0", lambda key: not key.startswith(("ctc", "encoder.embed.o"))),
    ],
)
def test_partial_init_param_loads_only_the_selected_keys(
    integration, init_param, dense, suffix, is_loaded
):
    model = init_param(integration, rename_to_old(dense), suffix)
    assert get_loaded_keys(model, dense) == set(filter(is_loaded, dense))


def test_partial_init_param_requires_the_selected_keys(integration, init_param, dense):
    del dense[BIAS]
    init_param(integration, dense, f":::{BIAS}")
    with pytest.raises(ModelError, match=BIAS):
        init_param(integration, dense, ":encoder:encoder")


def test_stock_model_still_ignores_missing_keys(load, dense):
    checkpoint = {key: value for key, value in dense.items() if key != BIAS}
    assert get_loaded_keys(load("stock", checkpoint), dense) == set(checkpoint)


def test_new_lora_adapters_train_from_a_plain_checkpoint(integration, tmp_path):
    # Not the `dense` fixture: its weights of 2 to 3 can round every softmax to exactly one-hot,
    # and then no gradient reaches the queries, in stock ESPnet either.
    dense = build("stock").state_dict()
    torch.save(dense, tmp_path / "model.pth")
    model = build(integration)
    create_adapter(model, "lora", {"rank": 2, "target_modules": ["linear_q"]})
    abs_task.load_pretrained_model(str(tmp_path / "model.pth"), model, False)
    assert torch.equal(model.state_dict()[BIAS], dense[BIAS])
    output = model.train().encoder(torch.randn(1, 30, 20), torch.tensor([30]))[0]
    output.backward(torch.randn_like(output))  # its mean and deviation are fixed by the last norm
    assert model.encoder.encoders[1].self_attn.linear_q.lora_B.grad.any()


def test_parameter_order_matches_stock(integration):
    """A resumed optimizer finds its moments by position."""
    assert list(dict(build(integration).named_parameters())) == list(
        dict(build("stock").named_parameters())
    )
