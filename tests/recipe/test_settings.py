"""The experiments and settings that the flags and the configs select."""

from dataclasses import replace

import pytest
import torch
from espnet2.tasks.asr import ASRTask

from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.cli import build_parser
from prob_sparse_conformer.errors import InputError, OptionError
from prob_sparse_conformer.recipes.experiments import DENSE, choose_systems
from prob_sparse_conformer.recipes.launch import add_baseline
from prob_sparse_conformer.recipes.settings import read_settings
from prob_sparse_conformer.recipes.trainer import save_atomically

PAPER = PRESETS["paper"]
SWEEPS = {"sparse_rate": [0.35, 0.5], "share_layers": [1]}


def make_systems(names, preset="paper", weights="tuned", **changes):
    return choose_systems(names.split(), preset, changes, SWEEPS, weights)


def build_model(conf, vocabulary):
    args = ASRTask.get_parser().parse_args([])
    tokens = ["<blank>", "<unk>", *map(str, range(vocabulary - 3)), "<sos/eos>"]
    vars(args).update(conf, token_list=tokens, normalize=None)
    return ASRTask.build_model(args)


def test_experiments_match_the_paper():
    b0, b1, e0, e1, e2, tuned, untuned = make_systems("B0 B1 E0 E1 E2 default default-untuned")
    assert b0.options == b1.options == PRESETS["exact"]
    assert e0.options == e1.options == PAPER == replace(e2.options, selection="kl") != e2.options
    assert [x.training.from_dense for x in (b0, b1, e0, e1, e2, tuned)] == [0, 1, 0, 1, 1, 1]
    assert tuned.options == untuned.options == PRESETS["default"]
    assert untuned.training == b0.training == DENSE


@pytest.mark.parametrize(
    ("weights", "names", "trainings"),
    [
        ("tuned", ["E1@sparse_rate=0.35", "E1"], ["E1", "E1"]),
        ("dense", ["B0@paper@sparse_rate=0.35", "B0@paper"], ["B0", "B0"]),
        ("retrained", ["E1+sparse_rate=0.35", "E1"], ["E1+sparse_rate=0.35", "E1"]),
    ],
)
def test_sweep_retrains_only_with_retrained_weights(weights, names, trainings):
    points = make_systems("rate-sweep", weights=weights)
    assert [system.name for system in points] == names
    assert [system.training.name for system in points] == trainings
    assert [system.options for system in points] == [replace(PAPER, sparse_rate=0.35), PAPER]


def test_set_skips_baselines_and_retrains_only_for_training_options():
    assert make_systems("B0 B1", sparse_rate=0.3) == make_systems("B0 B1")
    (plain,), (changed,) = make_systems("default"), make_systems("default", dense_below=0)
    assert changed.training == plain.training and changed.options.dense_below == 0
    assert make_systems("default", max_context=None)[0].training.name == "default+max_context=null"


def test_default_flags_select_the_papers_run():
    args = build_parser().parse_args(["train", "egs/aishell"])
    assert (args.size, args.preset, args.experiment, args.upload) == ("paper", "paper", None, None)


def test_paper_size_has_the_documented_parameters_and_trains(egs):
    settings = read_settings(egs / "librispeech", "paper")
    model = build_model(settings.model | settings.train, settings.data.bpe_size + 2)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == 47.7
    batch = torch.randn(1, 8000), torch.tensor([8000]), torch.tensor([[5, 6]]), torch.tensor([2])
    model(*batch)[0].backward()
    assert model.specaug is not None
    assert all(weight.grad is not None for weight in model.parameters())  # as DDP requires


def test_small_size_has_the_documented_parameters(egs):
    model = build_model(read_settings(egs / "librispeech", "small").model, vocabulary=31)
    assert (len(model.encoder.encoders), model.encoder.output_size()) == (12, 192)
    assert sum(weight.numel() for weight in model.parameters()) == 12_361_854


def test_later_configs_override_and_exponents_parse_as_numbers(egs, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_bytes("train:\r\n  max_epoch: 7\r\n  grad_clip: 1e1\r\n".encode("utf-8-sig"))
    settings = read_settings(
        egs / "librispeech", "paper", [config], [("train.optim_conf.lr", "2e-4")]
    )
    assert (settings.train["max_epoch"], settings.train["grad_clip"]) == (7, 10.0)
    assert settings.train["optim_conf"] == {"lr": 0.0002, "weight_decay": 0.001}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--override max_epoch=1", "needs its section"),
        ("--override trian.max_epoch=1", "did you mean train"),
        ("--override data.speed=[1]", "did you mean speeds"),
        ("--override data.train=train", "data.train must be a list"),
        ("--override train.max_epoch.x=1", "max_epoch is not a section"),
        ("--override model.normalize=null --init x", "--init determines the model"),
        ("--override train.max_epohc=1", "did you mean max_epoch"),
        ("--override decode.beamsize=1", "did you mean beam_size"),
        (
            "--decoder ctc --override model.model_conf.ctc_weight=0",
            "--decoder, for this model, must be one of espnet, transducer, beam",
        ),
        ("--set sparse_rate=2", "sparse_rate must be"),
        ("--stage 5 --stop-stage 4", "there is no stage"),
        ("--upload owner", "is not OWNER/NAME"),
        ("--stage upload --stop-stage 11", "needs --upload"),
        ("--experiment rate-sweep --upload a/b", "packs no model"),
        ("--num-nodes 2", "--master must be"),
        ("--ngpu 99 --stop-stage 5", "torch sees"),
        ("--corpus nowhere", "is not a directory"),
    ],
)
def test_invalid_argument_is_reported_before_any_work(
    arguments, message, run_recipe, tmp_path, exp
):
    options = ["--corpus", tmp_path, "--stop-stage", 2, *arguments.split()]
    assert message in run_recipe("aishell", *options, status=1)
    assert not list(exp.glob("[!.]*"))


@pytest.mark.parametrize("key", ["configs", "layout", "metric"])
def test_missing_recipe_key_is_named(egs, tmp_path, key):
    text = (egs / "aishell/recipe.yaml").read_text().replace("../..", str(egs.parent))
    (tmp_path / "recipe.yaml").write_text(text.replace(f"{key}:", "# "))
    with pytest.raises(InputError, match=f"recipe.yaml lacks {key}"):
        read_settings(tmp_path, "tiny")


def test_unknown_layout_is_an_error(egs, tmp_path):
    text = (egs / "aishell/recipe.yaml").read_text().replace("../..", str(egs.parent))
    (tmp_path / "recipe.yaml").write_text(text.replace("layout: aishell", "layout: timit"))
    with pytest.raises(OptionError, match="one of aishell, librispeech, kaldi, not 'timit'"):
        read_settings(tmp_path, "tiny")


def test_baseline_is_added_if_it_needs_no_more_training():
    def get_names(experiments, has_initial=False):
        return [system.name for system in add_baseline(make_systems(experiments), has_initial)]

    assert get_names("E1") == ["B0", "E1"] and get_names("E1 B0") == ["E1", "B0"]
    assert get_names("default-untuned") == ["B0", "B0@default"]
    assert get_names("E0") == ["E0"] and get_names("E0", has_initial=True) == ["B0", "E0"]
    assert get_names("share-sweep") == ["E1@share_layers=1"]


def test_init_refuses_a_model_that_packing_would_replace(run_recipe, exp):
    assert "packing may replace" in run_recipe("aishell", "--init", exp / "models/E1", status=1)


def test_failed_save_keeps_the_previous_checkpoint(tmp_path):
    def make_checkpoint(epoch, **more):
        return {"model": {"w": torch.tensor(epoch)}, "reporter": {"epoch": epoch}, **more}

    save_atomically(make_checkpoint(1), tmp_path / "checkpoint.pth")
    with pytest.raises(TypeError, match="pickle"):
        save_atomically(make_checkpoint(2, fails=(n for n in ())), tmp_path / "checkpoint.pth")
    assert torch.load(tmp_path / "checkpoint.pth") == make_checkpoint(1)
    assert torch.load(tmp_path / "1epoch.pth") == make_checkpoint(1)["model"]
