"""Each kind of source, converted and moved, against its own toolkit."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text

from converted_cases import auto_model, generated_texts
from espnet_cases import CONFIG, SPEECH, WEIGHTS, save_recipe, stock_texts
from full_disk import limit_file_size
from funasr_cases import HYBRID, TRANSDUCER, save_model
from parakeet_cases import save_tiny_parakeet, save_tiny_tdt
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.conversion import funasr
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.storage.index import MANIFEST, Source, read_manifest
from speech import RATE, SAMPLE, SAMPLE_TEXT, texts_of

CLIP = SPEECH[: 2 * RATE]
SMALL = {"output_size": 16, "linear_units": 16, "num_blocks": 2}
ESPNET_MODELS = {
    "bpe, global statistics, self-conditioned CTC": {},
    "hybrid, standardised utterances": {
        "normalize": "utterance_mvn",
        "normalize_conf": {"norm_vars": True},
        "encoder_conf": SMALL
        | {"selfattention_layer_type": "prob_sparse", "pos_enc_layer_type": "abs_pos"}
        | {"precision": "fp32"},
        "model_conf": {"ctc_weight": 0.3},
        "decoder": "transformer",
        "decoder_conf": {"linear_units": 16, "num_blocks": 1, "use_flash_attn": False},
    },
    "GRU transducer without CTC": {
        "normalize": None,
        "frontend_conf": {"n_fft": 400, "window": "hamming", "center": False, "n_mels": 40},
        "encoder_conf": SMALL,
        "model_conf": {"ctc_weight": 0.0, "report_cer": False, "report_wer": False},
        "decoder": "transducer",
        "decoder_conf": {"rnn_type": "gru", "num_layers": 2, "hidden_size": 8},
        "joint_net_conf": {"joint_space_size": 8, "joint_activation_type": "relu"},
    },
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def convert(source, tmp_path):
    """Convert, then move the result and delete the source."""

    def run(toolkit, *arguments):
        assert (
            main(["convert", str(source), str(tmp_path / "out"), "--to", toolkit, *arguments]) == 0
        )
        shutil.rmtree(source)
        directory = (tmp_path / "out").rename(tmp_path / "移动 过")
        assert not any(bytes(tmp_path) in file.read_bytes() for file in directory.iterdir())
        return directory

    return run


@pytest.fixture
def get_refusal(source, tmp_path, capsys):
    def run(toolkit, *arguments, out=tmp_path / "out"):
        before = set(tmp_path.rglob("*"))
        assert main(["convert", str(source), str(out), "--to", toolkit, *arguments]) == 1
        assert set(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("changes", ESPNET_MODELS.values(), ids=ESPNET_MODELS)
def test_espnet_model_keeps_its_output_in_funasr(source, convert, changes):
    _, expected = save_recipe(source, **changes)
    text = texts_of(load_model(str(source), "exact").recognizer(), [SPEECH])
    directory = convert("funasr", "--preset", "exact")
    auto = auto_model(directory)
    [encoded] = auto.model.as_model().recognizer().encode([SPEECH])
    torch.testing.assert_close(encoded, expected, atol=1e-4, rtol=0)
    assert text[0] and generated_texts(auto, SPEECH) == text
    assert texts_of(load_model(str(directory)).recognizer(), [SPEECH]) == text


def test_converted_model_loads_in_espnet_from_any_directory(source, convert, monkeypatch):
    save_recipe(source, encoder_conf=SMALL, model_conf={"ctc_weight": 1.0})
    search = {"ctc_weight": 1.0, "beam_size": 2}
    with monkeypatch.context() as patch:
        patch.chdir(source)
        expected = stock_texts(CONFIG, WEIGHTS, [CLIP], **search)
    directory = convert("espnet", "--preset", "exact", "--set", "share_layers=2")
    files = (directory / "config.yaml", directory / "model.pth")
    assert expected[0] and stock_texts(*files, [CLIP], **search) == expected
    conf = Speech2Text(*files, **search).asr_train_args.encoder_conf
    assert conf.items() >= (asdict(PRESETS["exact"].resolve(256)) | {"share_layers": 2}).items()


def test_convert_to_espnet_keeps_an_rnn_decoder(source, convert):
    save_recipe(source, decoder="rnn", decoder_conf={"hidden_size": 8}, model_conf={})
    weights = torch.load(source / WEIGHTS)
    torch.testing.assert_close(torch.load(convert("espnet") / "model.pth"), dict(weights))


def test_funasr_hybrid_keeps_its_text_and_drops_dither_and_remote_code(source, convert):
    stock = save_model(source, HYBRID)
    [beam], [ctc, _] = (generated_texts(stock, [CLIP] * n, batch_size=n) for n in (1, 2))
    (source / "model.py").write_text("raise SystemExit")
    with (source / "config.yaml").open("a") as config:
        config.write(f"trust_remote_code: true\nremote_code: {source}/model.py\n")
    directory = convert("funasr", "--preset", "exact")
    assert "remote_code" not in (directory / "config.yaml").read_text()
    auto = auto_model(directory)
    assert auto.kwargs["frontend"].dither == 0
    assert ctc and generated_texts(auto, CLIP) == [ctc]
    assert generated_texts(auto, CLIP, decoder="beam") == [beam]


def test_funasr_transducer_keeps_both_heads_over_two_conversions(source, convert):
    save_model(source, TRANSDUCER)
    model = load_model(str(source))
    expected = {name: texts_of(model.recognizer(name), [CLIP]) for name in ("transducer", "ctc")}
    convert("funasr").rename(source)
    auto = auto_model(convert("funasr"))
    assert {name: generated_texts(auto, CLIP, decoder=name) for name in expected} == expected


def test_parakeet_matches_transformers_and_keeps_its_licence(source, convert):
    model, extractor = save_tiny_parakeet(source)
    (source / "README.md").write_text("\ufeff---\r\nlicense: cc-by-4.0\r\n---\r\n")
    (source / "LICENSE").write_text("terms")
    text = texts_of(load_model(str(source), "exact").recognizer(), [SPEECH])
    directory = convert("funasr", "--preset", "exact")
    [result] = auto_model(directory).generate(SPEECH)
    [ids] = model.generate(**extractor(SPEECH, sampling_rate=RATE, return_tensors="pt"))
    pieces = json.loads((directory / "tokens.json").read_text())
    spoken = [pieces[i] for i in ids.unique_consecutive() if 0 < i < len(pieces) - 1]
    assert spoken and result["token"] == spoken
    assert [result["text"]] == text == texts_of(load_model(str(directory)).recognizer(), [SPEECH])
    assert read_manifest(directory).source == Source("parakeet", None, "cc-by-4.0")
    assert (directory / "LICENSE").read_text() == "terms"


def test_tdt_keeps_its_durations_and_has_no_beam_search(source, convert):
    save_tiny_tdt(source)
    [expected] = load_model(str(source), "exact").recognizer().transcribe(SPEECH)
    directory = convert("funasr", "--preset", "exact")
    assert load_model(str(directory)).recognizer().transcribe(SPEECH) == [expected]
    auto = auto_model(directory)
    [result] = auto.generate(SPEECH, output_timestamp=True)
    assert expected.words and result["text"] == expected.text
    assert result["timestamp"][-1][0] == round(1000 * expected.words[-1].start)
    assert auto.generate(SPEECH, beam_size=4)[0]["text"] == expected.text  # as FunASR ignores it
    with pytest.raises(ModelError, match="no beam decoder; it has transducer"):
        auto.generate(SPEECH, decoder="beam")


def test_convert_to_espnet_refuses_other_toolkits_models(source, get_refusal):
    save_tiny_parakeet(source)
    assert "no frontend for Parakeet's features" in get_refusal("espnet")
    save_model(source, HYBRID)
    assert "no frontend that computes FunASR's features" in get_refusal("espnet")


def test_convert_to_funasr_names_an_unsupported_setting(source, get_refusal):
    joint = {"joint_net_conf": {"joint_activation_type": "mish"}}
    save_recipe(source, **ESPNET_MODELS["GRU transducer without CTC"] | joint)
    assert "no mish activation" in get_refusal("funasr")


def test_convert_copies_no_unrelated_file_that_a_config_names(
    source, get_refusal, convert, tmp_path
):
    (diary := tmp_path / "diary.txt").write_text("dear diary\n")
    save_model(source, HYBRID | {"tokenizer_conf": {"seg_dict": str(diary)}})
    assert "does not map words" in get_refusal("funasr")
    named = dict.fromkeys(("bpemodel", "non_linguistic_symbols"), str(diary))
    save_model(source, HYBRID | {"tokenizer_conf": named})
    (source / "seg_dict").write_text("hello\the@@ llo\n")
    directory = convert("funasr")
    assert not any(b"diary" in file.read_bytes() for file in directory.iterdir())
    assert auto_model(directory).kwargs["tokenizer"].text2tokens("hello") == ["he@@", "llo"]


def test_converted_model_exports_to_onnx(source, convert, tmp_path, capsys):
    save_recipe(source, encoder_conf=SMALL | {"num_blocks": 1}, model_conf={"ctc_weight": 1.0})
    directory = convert("funasr", "--preset", "exact")  # tests/export covers the sparse graphs
    assert main(["export", str(directory), str(tmp_path / "onnx")]) == 0
    [expected] = generated_texts(auto_model(directory), SAMPLE)
    shutil.rmtree(directory)
    assert main(["transcribe", str(SAMPLE), "--model", str(tmp_path / "onnx")]) == 0
    assert expected and capsys.readouterr().out.splitlines()[-1] == expected


def test_convert_writes_nothing_if_the_result_differs(source, get_refusal, monkeypatch):
    save_model(source, HYBRID)
    weights, key = funasr.convert_keys_for_funasr, "decoder.output_layer.bias"
    monkeypatch.setattr(
        funasr, "convert_keys_for_funasr", lambda m: weights(m) | {key: weights(m)[key] + 0.1}
    )
    assert "differs from the source in its decoder" in get_refusal("funasr")


def test_convert_overwrites_only_its_own_output_on_request(source, get_refusal, convert, tmp_path):
    save_model(source, HYBRID)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").touch()
    assert "--overwrite" in get_refusal("funasr")
    assert "would delete" in get_refusal("funasr", "--overwrite", out=source)
    assert "notes.txt, which convert did not write" in get_refusal("funasr", "--overwrite")
    (tmp_path / "out/notes.txt").unlink()
    assert main(["convert", str(source), str(tmp_path / "out"), "--to", "funasr"]) == 0
    directory = convert("funasr", "--overwrite", "--preset", "exact")
    assert load_model(str(directory)).encoder.options == PRESETS["exact"].resolve(256)


def test_incomplete_or_newer_converted_model_is_an_error(source, convert, tmp_path):
    save_recipe(source)
    directory = convert("funasr")

    def assert_both_refuse(message):
        for load in (auto_model, load_model):
            with pytest.raises(ModelError, match=message):
                load(str(directory))

    for name in read_manifest(directory).files:
        (directory / name).rename(tmp_path / name)
        assert_both_refuse(f"lacks {name}")
        (tmp_path / name).rename(directory / name)
    manifest = json.loads((directory / MANIFEST).read_text())
    (directory / MANIFEST).write_text(json.dumps(manifest | {"files": ["../secret"]}))
    assert_both_refuse("not in its directory")
    (directory / MANIFEST).write_text(json.dumps(manifest | {"format_version": 2}))
    assert_both_refuse("format 2.*upgrade")


@pytest.mark.parametrize("value", [None, torch.zeros(3)], ids=["missing", "reshaped"])
def test_auto_model_refuses_missing_or_reshaped_weights(source, convert, value):
    save_model(source, HYBRID)
    directory = convert("funasr")
    weights = torch.load(directory / "model.pt")
    for key in ("ctc.ctc_lo.bias", "decoder.after_norm.bias", "encoder.after_norm.bias"):
        changed = {k: v for k, v in (weights | {key: value}).items() if v is not None}
        torch.save(changed, directory / "model.pt")
        with pytest.raises(ModelError, match=key):
            auto_model(directory)


def test_converted_config_records_every_sparse_option(converted):
    config = yaml.safe_load((converted("hybrid-legacy") / "config.yaml").read_text())
    assert config["encoder_conf"].items() >= asdict(PRESETS["default"].resolve(256)).items()


@pytest.mark.parametrize("toolkit", ["espnet", "funasr"])
def test_convert_refuses_large_drift_without_allow_drift(
    source, get_refusal, convert, tiny_models, toolkit, capsys
):
    shutil.copytree(tiny_models / "hybrid-legacy", source, dirs_exist_ok=True)
    assert "ruins the text" in get_refusal(toolkit, "--preset", "paper")
    convert(toolkit, "--preset", "paper", "--allow-drift").rename(source)
    assert "drift from the source was not checked" in capsys.readouterr().out
    ruined = load_model(str(convert(toolkit)))  # now that they are the source's own, they stay
    assert ruined.encoder.options == PRESETS["paper"]
    assert texts_of(ruined.recognizer(), [SPEECH]) != [SAMPLE_TEXT]


def test_convert_reports_a_dropped_decoder(source, convert, caplog):
    save_recipe(source, decoder="rnn", decoder_conf={"hidden_size": 8}, model_conf={})
    assert read_manifest(convert("funasr")).decoders == ["ctc"]
    assert "rnn decoder is left out" in caplog.text


def test_licence_is_copied_only_from_inside_the_model_or_its_cache(tiny_models, tmp_path, caplog):
    cache = tmp_path / "hub/models--owner--name"
    snapshot = shutil.copytree(tiny_models / "hybrid-legacy", cache / "snapshots/abc")
    (cache / "blobs").mkdir()
    (cache / "blobs/1").write_text("terms")
    (snapshot / "NOTICE").symlink_to("../../blobs/1")
    (tmp_path / "private").write_text("---\nlicense: secret\n---\n")
    for name in ("LICENSE", "README.md"):
        (snapshot / name).symlink_to(tmp_path / "private")
    assert main(["convert", str(snapshot), str(out := tmp_path / "out"), "--to", "espnet"]) == 0
    assert (out / "NOTICE").read_text() == "terms"
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())
    assert "LICENSE links to a file outside the model" in caplog.text


def test_overwrite_refuses_a_symlinked_source_and_its_targets(
    source, get_refusal, tiny_models, tmp_path
):
    model, store = tiny_models / "hybrid-legacy", tmp_path / "store"
    assert main(["convert", str(model), str(store), "--to", "espnet"]) == 0
    for file in store.iterdir():
        (source / file.name).symlink_to(file)
    for out in (source, tmp_path, store):
        assert "would delete" in get_refusal("espnet", "--overwrite", out=out)
    for command in (["export", source, source], ["export", source, tmp_path]):
        assert main([*map(str, command), "--overwrite"]) == 1
    assert texts_of(load_model(str(source)).recognizer(), [SPEECH]) == [SAMPLE_TEXT]


def test_convert_reports_a_full_disk_with_the_path(source, get_refusal, tiny_models, tmp_path):
    shutil.copytree(tiny_models / "hybrid-legacy", source, dirs_exist_ok=True)
    with limit_file_size(100_000):  # smaller than the weights
        message = get_refusal("espnet")
    assert f"cannot write {tmp_path / 'out'}: File too large" in message


def test_files_outside_the_manifest_are_ignored(converted, tmp_path):
    directory = shutil.copytree(converted("hybrid-legacy", "espnet"), tmp_path / "model")
    for name in ("model.safetensors", "configuration.json", "meta.yaml", "LICENSE"):
        (directory / name).write_text("of an earlier model")
    assert texts_of(load_model(str(directory)).recognizer(), [SPEECH]) == [SAMPLE_TEXT]
    assert main(["convert", str(directory), str(tmp_path / "out"), "--to", "espnet"]) == 0
    assert not (tmp_path / "out/LICENSE").exists()
