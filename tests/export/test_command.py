"""`export`, and the commands that take what it writes."""

import csv
import json
import re
import shutil
from dataclasses import asdict, replace

import jiwer
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import funasr_cases
from converted_cases import auto_model
from espnet_cases import SPEECH, save_recipe
from parakeet_cases import save_tiny_parakeet, save_tiny_tdt
from prob_sparse_conformer.attention.backends import onnx as onnx_backend
from prob_sparse_conformer.attention.backends.npu import MASK_MARGIN
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.errors import InputError, ProbSparseError
from prob_sparse_conformer.export import graphs, sessions
from prob_sparse_conformer.export.npu import simulate_quantization
from prob_sparse_conformer.export.runtime import ExportedModel
from prob_sparse_conformer.export.sessions import Session, save_graph
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.probes import compute_relative_error
from prob_sparse_conformer.standalone import retries
from prob_sparse_conformer.standalone.windows import compute_windows
from prob_sparse_conformer.storage.staging import require_replaceable
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_recording, texts_of
from standalone_cases import assert_script_agrees, run_script

CLIPS = [SPEECH, SPEECH[:RATE], SPEECH[:10], SPEECH[:0]]
EXACT = ("--preset", "exact")  # the quickest to trace
SPARSE_NPU = ("--npu", "--frames", 500, "--set", "dense_below=0", "--calibration", SAMPLE)


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def assert_same_transcripts(directory, model):
    onnx_model = ExportedModel(directory)
    model.encoder.options = replace(model.encoder.options, precision="fp32")
    for decoder in onnx_model.description.decoders:
        expected = model.recognizer(decoder).transcribe(CLIPS)
        assert onnx_model.recognizer(decoder).transcribe(CLIPS) == expected
        assert expected[0].text
        assert_script_agrees(directory, CLIPS, decoder)


def get_simulated_error(stdout):
    return float(re.search(r"simulated 8-bit encoder ([^,\s]+)", stdout)[1])


def save_funasr_model(directory, config):
    directory.mkdir()
    funasr_cases.save_model(directory, config)
    return directory


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_recipe(tmp_path_factory.mktemp("espnet"))[0]


@pytest.fixture(scope="module")
def directory(source, export_once):
    """Of a self-conditioned encoder, which consults its CTC head."""
    return export_once(source, *EXACT).directory


def test_export_stores_its_options_and_is_relocatable(source, directory, tmp_path):
    description = json.loads((directory / "export.json").read_text())
    assert description["format_version"] == 1
    assert description["options"] == asdict(PRESETS["exact"].resolve(256))
    assert "exp/" not in json.dumps(description) and "data/" not in json.dumps(description)
    graph = onnx.load(directory / "encoder.onnx").graph
    assert [port.name for port in graph.input] == ["features", "lengths"]
    assert [port.name for port in graph.output] == ["encoded", "encoded_lengths", "ctc_logits"]
    assert_same_transcripts(
        shutil.copytree(directory, tmp_path / "moved"), load_model(str(source), "exact")
    )


def test_int8_export_reports_its_layers_and_recognises_speech(tiny_models, export_once):
    result = export_once(tiny_models / "hybrid-legacy", "--int8")
    assert re.search(r"Of 47 layers, \d+ stay in fp32", result.stdout)
    model = ExportedModel(result.directory)
    assert model.description.precision == "int8"
    recording, text = make_recording(30)
    short, long = texts_of(model.recognizer(), [SPEECH, recording])
    assert short == SAMPLE_TEXT
    assert jiwer.wer(text, long) < 0.1


@pytest.mark.parametrize("rnn_type", ["lstm", "gru"])
def test_funasr_transducer_export_matches_pytorch(tmp_path, rnn_type):
    config = funasr_cases.TRANSDUCER
    config = config | {"decoder_conf": config["decoder_conf"] | {"rnn_type": rnn_type}}
    source = save_funasr_model(tmp_path / "source", config)
    assert run_cli("export", source, tmp_path / "onnx", "--npu", "--frames", 1000) == 0
    assert_same_transcripts(tmp_path / "onnx", load_model(str(source)))


@pytest.mark.slow
def test_parakeet_exports_with_external_weights(tmp_path, monkeypatch):
    """The test of the TDT traces the same encoder with sparse attention."""
    monkeypatch.setattr(sessions, "MAX_INLINE_BYTES", 0)
    save_tiny_parakeet(tmp_path / "source")
    assert run_cli("export", tmp_path / "source", tmp_path / "onnx", *EXACT) == 0
    assert "encoder.onnx.data" in ExportedModel(tmp_path / "onnx").description.files
    assert_same_transcripts(tmp_path / "onnx", load_model(str(tmp_path / "source"), "exact"))
    assert run_cli("export", tmp_path / "source", tmp_path / "int8", "--int8", *EXACT) == 0
    sizes = [(tmp_path / name / "encoder.onnx.data").stat().st_size for name in ("int8", "onnx")]
    assert sizes[0] < sizes[1]


def test_tdt_export_keeps_durations_and_retries_skipped_speech(tmp_path, monkeypatch):
    save_tiny_tdt(tmp_path / "source")
    out = tmp_path / "onnx"
    assert run_cli("export", tmp_path / "source", out) == 0
    assert_same_transcripts(out, load_model(str(tmp_path / "source")))

    [before] = assert_script_agrees(out, [SPEECH])
    eager = {"LONG_GAP_SECONDS": 0.2, "MAX_FILLER_TOKENS": 0, "HIGH_CONFIDENCE": 0}
    with (out / "portable/retries.py").open("a") as module:  # a random model leaves no long gaps
        for name, value in eager.items():
            monkeypatch.setattr(retries, name, value)
            print(f"{name} = {value}", file=module)
    assert len(assert_script_agrees(out, [SPEECH])[0]) > len(before)


def test_script_transcribes_long_muted_and_uneven_recordings(tiny_models, export_once):
    directory = export_once(tiny_models / "hybrid-legacy", "--int8").directory
    (recording, text), silence = make_recording(130), np.zeros(20 * RATE)  # two windows
    uneven = np.concatenate([SPEECH, silence, SPEECH / 30])
    actual = assert_script_agrees(directory, [recording, uneven, silence])
    assert jiwer.wer([text, f"{SAMPLE_TEXT} {SAMPLE_TEXT}"], actual[:2]) < 0.1
    assert actual[2] == ""


def test_script_resamples_and_continues_after_bad_files(tiny_models, export_once, tmp_path):
    directory = export_once(tiny_models / "hybrid-legacy", "--int8").directory
    soundfile.write(tmp_path / "a.flac", SPEECH, RATE)
    for rate in 8000, 44100:
        soundfile.write(tmp_path / f"{rate}.wav", read_audio(SAMPLE, rate), rate)
    names = "a.flac", "8000.wav", "absent.wav", "44100.wav"
    result = run_script(directory, *(tmp_path / name for name in names))
    [narrowband] = texts_of(ExportedModel(directory).recognizer(), [tmp_path / "8000.wav"])
    first, second, *others = result.stdout.splitlines()
    assert (result.returncode, first, others) == (1, "", ["", SAMPLE_TEXT])
    assert jiwer.cer(narrowband, second) < 0.05
    flac_error, absent_error = result.stderr.splitlines()
    assert "a.flac: not a WAV file" in flac_error and "No such file" in absent_error


@pytest.mark.parametrize("decoder", ["ctc", "transducer"])
def test_script_boosts_hotwords_and_writes_the_packages_rows(
    tiny_models, export_once, capsys, decoder
):
    directory = export_once(tiny_models / "transducer-latest", *SPARSE_NPU).directory
    arguments = [str(SAMPLE), "--decoder", decoder, "--format", "jsonl"]
    arguments += ["--hotword", "Childred", "--hotword", "old-man"]
    arguments += ["--hotword-weight", "7.5" if decoder == "ctc" else "3"]
    assert main(["transcribe", "--model", str(directory), *arguments]) == 0
    assert (out := capsys.readouterr().out) == run_script(directory, *arguments).stdout
    expected = SAMPLE_TEXT.replace("OLD MAN", "old-man").replace("CHILDREN", "Childred")
    assert json.loads(out)["text"] == expected


def test_script_rejects_a_missing_decoder(directory):
    result = run_script(directory, SAMPLE, "--decoder", "transducer")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no transducer decoder" in result.stderr and "Traceback" not in result.stderr
    require_replaceable(directory, "export", overwrite=True)  # whatever Python has cached in it


def test_transcribe_runs_no_code_from_an_export(directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy := shutil.copytree(directory, tmp_path / "copy"))
    for module in copy.rglob("*.py"):
        module.write_text("raise SystemExit(9)")
    assert run_cli("transcribe", SAMPLE, "--model", ".") == 0
    assert capsys.readouterr().out.strip()


def test_npu_samples_are_listed_in_rknn_format(tiny_models, export_once):
    directory = export_once(tiny_models / "transducer-latest", *SPARSE_NPU).directory
    session, samples = Session(directory / "encoder.onnx"), directory / "samples"
    lines = (samples / "dataset.txt").read_text().splitlines()
    assert lines == [f"{index}/features.npy {index}/lengths.npy" for index in ("000", "001")]
    for paths in map(str.split, lines):
        outputs = session(*(torch.from_numpy(np.load(samples / path)) for path in paths))
        for name, actual in outputs.items():
            expected = torch.from_numpy(np.load((samples / paths[0]).with_stem(name)))
            assert compute_relative_error(actual.float(), expected.float()) < 1e-3


def test_npu_graph_keeps_its_text_in_simulated_8_bits(tiny_models, export_once, tmp_path):
    result = export_once(tiny_models / "transducer-latest", *SPARSE_NPU)
    assert 0.005 < get_simulated_error(result.stdout) < 0.1
    copy = shutil.copytree(result.directory, tmp_path / "copy")
    save_graph(simulate_quantization(copy / "encoder.onnx"), copy / "encoder.onnx")
    texts = [texts_of(ExportedModel(x).recognizer(), [SPEECH])[0] for x in (result.directory, copy)]
    assert texts[0] and jiwer.cer(*texts) < 0.05


def test_npu_export_warns_of_a_large_simulated_error(tiny_models, tmp_path, monkeypatch, capsys):
    def trace_with_huge_masks(*arguments):
        graph = trace(*arguments)
        for value in graph.graph.initializers.values():
            if np.array_equal(value.const_value.numpy(), MASK_MARGIN):
                value.const_value = ir.tensor(np.float32(3e4), name=value.name)
        return graph

    trace = graphs.trace_static_encoder
    monkeypatch.setattr(graphs, "trace_static_encoder", trace_with_huge_masks)
    assert run_cli("export", tiny_models / "transducer-latest", tmp_path / "npu", *SPARSE_NPU) == 0
    stdout, stderr = capsys.readouterr()
    assert get_simulated_error(stdout) > 0.1 and "compile this model in fp16" in stderr


def test_npu_export_of_funasr_english_shape_is_static(tmp_path, capsys):
    encoder = {"output_size": 512, "attention_heads": 16, "macaron_style": True}
    config = funasr_cases.HYBRID | {"encoder_conf": funasr_cases.HYBRID["encoder_conf"] | encoder}
    source, out = save_funasr_model(tmp_path / "source", config), tmp_path / "npu"
    npu = ["--npu", "--frames", 120, "--set", "dense_below=0"]
    assert run_cli("export", source, out, *npu) == 0
    stdout = capsys.readouterr().out
    assert "The audit passed" in stdout and "2 samples, made from noise" in stdout

    inferred = onnx.shape_inference.infer_shapes(onnx.load(out / "encoder.onnx"), strict_mode=True)
    shapes = {
        value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*inferred.graph.input, *inferred.graph.value_info, *inferred.graph.output)
    }
    assert (shapes["features"], shapes["encoded"]) == ([1, 120, 560], [1, 120, 512])
    assert all(len(shape) <= 4 and 0 not in shape for shape in shapes.values())
    assert_same_transcripts(out, load_model(str(source), None, {"dense_below": 0}))


@pytest.mark.parametrize(
    "overrides",
    [
        {"encoder": "prob_sparse_conformer"},
        {"encoder_conf": {"selfattention_layer_type": "prob_sparse", "dense_below": 0}},
    ],
)
def test_auto_model_exports_its_weights_in_memory(tmp_path, overrides):
    source = save_funasr_model(tmp_path / "source", funasr_cases.HYBRID)
    auto = auto_model(source, **overrides)
    auto.model.ctc.ctc_lo.bias.data[7] += 3
    model = load_model(str(source))
    model.ctc.bias.data[7] += 3
    assert auto.export(frames=200) == str(source / "onnx-npu")
    model.encoder.options = options = ExportedModel(source / "onnx-npu").options
    assert (options.share_layers, options.dense_below) == (
        (4, 256) if "encoder" in overrides else (1, 0)
    )
    assert_same_transcripts(source / "onnx-npu", model)
    with pytest.raises(ProbSparseError, match="type must be onnx"):
        auto.export(type="torchscript")


def test_auto_model_exports_a_converted_directory(source, tmp_path):
    assert run_cli("convert", source, tmp_path / "funasr", "--to", "funasr", *EXACT) == 0
    auto = auto_model(tmp_path / "funasr")
    assert auto.export() == str(tmp_path / "funasr/onnx")
    assert_same_transcripts(tmp_path / "funasr/onnx", load_model(str(tmp_path / "funasr")))
    assert ExportedModel(tmp_path / "funasr/onnx").description.precision == "fp32"
    auto.export(quantize=True, output_dir=tmp_path / "int8")
    assert ExportedModel(tmp_path / "int8").description.precision == "int8"


def test_transcribe_and_evaluate_accept_an_export(source, directory, tmp_path, capsys):
    [text] = texts_of(load_model(str(source), "exact").recognizer(), [SPEECH])
    assert run_cli("transcribe", SAMPLE, "--model", directory, "--preset", "exact") == 0
    assert capsys.readouterr().out == text + "\n"
    (tmp_path / "wav.scp").write_text(f"a {SAMPLE}\n")
    (tmp_path / "text").write_text(f"a {text}\n")
    assert run_cli("evaluate", tmp_path, "--model", directory, "--out", tmp_path / "out") == 0
    [row] = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert (row["setting"], float(row["wer"])) == ("onnx fp32", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--npu", "go together"),
        ("--frames 100", "go together"),
        ("--npu --frames 6", "frames must be from 7 to 8192"),
        ("--npu --frames 100000", "frames must be from 7 to 8192"),
        ("--npu --frames 100 --ban softmax,Erf", "banned operators are Softmax (3)"),
        ("--preset exact --ban Softmax --ban Loop", "banned operators are Loop (2), Softmax (3)"),
        ("--set precision=bf16", "precision bf16 does not apply"),
        ("--set precision=int8", "int8 with --int8"),
        ("--ban Wher", "no operator called Wher"),
        ("--calibration a.wav", "is for --npu"),
    ],
)
def test_rejected_export_reports_the_cause_and_writes_nothing(
    source, tmp_path, capsys, arguments, message
):
    assert run_cli("export", source, tmp_path / "out", *arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_export_rejects_a_graph_that_differs_at_another_length(
    source, tmp_path, monkeypatch, capsys
):
    uncached = graphs.trace_dynamic_encoder.__wrapped__
    monkeypatch.setattr(graphs, "trace_dynamic_encoder", uncached)
    original = onnx_backend.gather_distances
    monkeypatch.setattr(
        onnx_backend, "gather_distances", lambda x, at: original(x, at.clamp(-64, 64))
    )
    assert run_cli("export", source, tmp_path / "out", *EXACT) == 1
    assert "differs from PyTorch's" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_export_refuses_to_overwrite_its_output_or_source(source, directory, capsys):
    assert run_cli("export", source, directory) == 1
    assert run_cli("export", source, source, "--overwrite") == 1
    assert run_cli("export", directory, directory / "again") == 1
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("--overwrite", "would delete", "holds ONNX graphs"))


@pytest.mark.parametrize(
    ("arguments", "name", "content", "message"),
    [
        ("--set sparse_rate=0.5", None, None, "fixed in its graph"),
        ("--set precision=int8", None, None, "fixed in its graph"),
        ("--device cuda", None, None, "runs on the cpu"),
        ("--decoder beam", None, None, "has no beam decoder"),
        ("", "tokens.json", None, "lacks tokens.json"),
        ("", "encoder.onnx", "cut short", "cannot load"),
        ("", "export.json", "[1]", "is damaged"),
        ("", "export.json", '{"format_version": 2}', "is in format 2"),
    ],
)
def test_transcribe_rejects_invalid_options_and_damaged_exports(
    directory, tmp_path, capsys, arguments, name, content, message
):
    copy = shutil.copytree(directory, tmp_path / "copy")
    if name:
        (copy / name).write_text(content) if content else (copy / name).unlink()
    assert run_cli("transcribe", SAMPLE, "--model", copy, *arguments.split()) == 1
    assert message in capsys.readouterr().err


def test_unbounded_context_refuses_an_hour(directory):
    with pytest.raises(InputError, match="max_context"):
        ExportedModel(directory).encode(torch.zeros(1, 1, 80), torch.tensor([360_000]))


@given(st.integers(0, 900), st.integers(0, 200), st.sampled_from([(1, 1), (4, 7), (8, 1), (6, 11)]))
def test_windows_cover_every_frame_once(frames, extra_frames, geometry):
    stride, min_frames = geometry

    def encoder_frames(features):
        return list(features[: max(len(features) - min_frames + 1, 0) : stride])

    windows = list(compute_windows(frames, min_frames + extra_frames, stride, min_frames))
    inputs = [range(frames)[window.features] for window in windows]
    assert max(map(len, inputs)) <= min_frames + extra_frames
    kept = [encoder_frames(part)[w.kept] for part, w in zip(inputs, windows, strict=True)]
    assert [frame for part in kept for frame in part] == encoder_frames(range(frames))
