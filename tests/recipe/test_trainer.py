"""The recipe's additions to ESPnet's trainer: CPU bf16, frozen statistics, and distillation."""

from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from espnet_cases import SPEECH
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.models.weights import load_weights, read_weights
from prob_sparse_conformer.recipes import trainer
from prob_sparse_conformer.recipes.teacher import MAX_CONTRAST, MAX_WARP, augment_voices
from prob_sparse_conformer.storage.records import read_mapping

LENGTHS = torch.tensor([len(SPEECH), len(SPEECH) // 2])
AUDIO = pad_sequence([torch.tensor(SPEECH[:length]) for length in LENGTHS], batch_first=True)
TEXT = torch.tensor([[5, 6, 7], [8, 9, -1]]), torch.tensor([3, 2])
MODELS = ["transducer-latest", "hybrid-legacy"]


def build_model(directory, options=PRESETS["paper"], **arguments):
    config = read_mapping(directory / "config.yaml") | {"encoder": "prob_sparse_conformer"}
    config["encoder_conf"] |= asdict(options)
    args = trainer.get_parser().parse_args([])
    vars(args).update(config | {"ngpu": 0, "use_amp": False} | arguments)
    model = trainer.Task.build_model(args)
    if not args.teacher:
        load_weights(model, directory / "model.pth")
    return model.train()


def build_student(directory, options=PRESETS["paper"], **arguments):
    return build_model(directory, options, teacher=str(directory / "model.pth"), **arguments)


@torch.no_grad()
def validate(model):
    return model.eval()(AUDIO, LENGTHS)[1]


@pytest.mark.parametrize("name", MODELS)
def test_bf16_gives_nearly_the_gradient_of_fp32(tiny_models, name, monkeypatch):
    if not trainer.HAS_BF16:  # PyTorch can emulate it, but oneDNN's LSTM cannot
        monkeypatch.setattr(trainer, "HAS_BF16", True)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    gradients, dtypes = [], []
    for use_amp in (False, True):
        model = build_model(tiny_models / name, PRESETS["exact"], use_amp=use_amp)
        model.encoder.embed.register_forward_hook(
            lambda _, inputs, output: dtypes.append((inputs[0].dtype, output.dtype))
        )
        model(AUDIO, LENGTHS, *TEXT)[0].backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert dtypes == [(torch.float32, torch.float32), (torch.float32, torch.bfloat16)]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_processor_without_bf16_trains_in_fp32(tiny_models, monkeypatch):
    monkeypatch.setattr(trainer, "HAS_BF16", False)
    models = (build_model(tiny_models / MODELS[0], use_amp=use_amp) for use_amp in (False, True))
    assert torch.equal(*(model(AUDIO, LENGTHS, *TEXT)[0] for model in models))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_freeze_batch_norm_keeps_the_running_statistics(tiny_models, is_frozen):
    model = build_model(tiny_models / MODELS[0], freeze_batch_norm=is_frozen)
    norm = model.encoder.encoders[0].conv_module.norm
    before = norm.running_mean.clone()
    model(AUDIO, LENGTHS, *TEXT)[0].backward()
    assert torch.equal(norm.running_mean, before) == is_frozen
    assert norm.weight.grad.any()


@pytest.mark.parametrize("name", MODELS)
def test_distillation_reduces_the_error_without_text(tiny_models, name):
    model, dense = build_student(tiny_models / name, use_amp=True), tiny_models / name / "model.pth"
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    reports = [validate(model)]
    for _ in range(15):
        loss, _, _ = model.train()(speech=AUDIO, speech_lengths=LENGTHS, utt_id=["a", "b"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    reports.append(validate(model))
    assert ("kl_transducer" in reports[0]) == (name == "transducer-latest")
    assert all(reports[-1][key] < reports[0][key] for key in reports[0])

    # DistributedDataParallel needs a gradient for every parameter that asks for one.
    assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())
    before, after = read_weights(dense), model.state_dict()
    assert before.keys() == after.keys()
    changed = [key for key in after if not torch.equal(before[key].to(after[key]), after[key])]
    assert {key.partition(".")[0] for key in changed} == {"encoder"}


def test_distillation_loss_is_small_for_dense_attention(tiny_models):
    same = replace(PRESETS["default"], sparse_rate=1.0)
    reports = [
        validate(build_student(tiny_models / MODELS[0], options))
        for options in (same, PRESETS["paper"])
    ]
    assert all(reports[0][key] < reports[1][key] / 20 for key in reports[0])


def test_distillation_augments_only_in_training(tiny_models):
    model = build_student(tiny_models / MODELS[0])
    assert model(AUDIO, LENGTHS)[0] != model(AUDIO, LENGTHS)[0]
    assert validate(model) == validate(model)


@pytest.mark.parametrize("bands", [23, 80])
def test_augmentation_keeps_frames_and_bounds_the_warp(bands):
    features = torch.zeros(200, 3, bands)  # a level frame, a rising one, and padding
    features[:, 0], features[:, 1] = 1, torch.linspace(0, 1, bands)
    level, rising, padding = augment_voices(features).unbind(1)
    torch.testing.assert_close(level, level[:, :1].expand_as(level))
    assert (level - 1).abs().max() == pytest.approx(MAX_CONTRAST, rel=0.1)
    moved = rising / level - features[:, 1]
    assert moved.abs().max() == pytest.approx(MAX_WARP, rel=0.1)
    assert moved[:, [0, -1]].abs().max() < 1e-5
    assert not padding.any()
