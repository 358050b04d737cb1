import json
import re
import sys

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import yaml

from audio_cases import SPEECH
from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.evaluation.measure import measure_peak_mib
from prob_sparse_conformer.models.load import load_model
from speech import (
    COMMAND,
    RATE,
    SAMPLE,
    first_minutes,
    make_recording,
    make_utterances,
    run_with_peak,
    texts_of,
)

CPU = torch.device("cpu")
# With dense attention and the default decoder, on each utterance separately.
TRANSDUCER_DENSE_WER = 0.3914  # of transducer-latest on test-clean, which fills the hour
LEGACY_DENSE_WER = 0.3874  # of hybrid-legacy on the first 8 minutes


@pytest.mark.parametrize("name", ["transducer-latest", "hybrid-legacy"])
def test_long_recording_keeps_its_words_and_times_and_shows_progress(
    tiny_models, name, tmp_path, capsys
):
    (waveform, reference), path = make_recording(300), tmp_path / "talk.wav"
    soundfile.write(path, waveform, RATE)
    assert main(["transcribe", str(path), f"--model={tiny_models / name}", "--format=jsonl"]) == 0
    out, err = capsys.readouterr()
    row = json.loads(out)
    assert jiwer.wer(reference, row["text"]) < 0.05
    assert row["words"][-1]["end"] == pytest.approx(len(waveform) / RATE, abs=1.5)
    assert all(f"talk: {stage}" in err for stage in ("features", "encoding"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_transcribe_keeps_its_accuracy_on_an_hour_in_bounded_memory(shared, tmp_path):
    waveforms, references = first_minutes(shared, 60)
    soundfile.write(path := tmp_path / "talk.wav", np.concatenate(waveforms), RATE)
    options = "--model", shared / "models/transducer-latest", "--format=jsonl"
    out, err, peak = run_with_peak(COMMAND, "transcribe", path, *options)
    row = json.loads(out)
    assert jiwer.wer(" ".join(references), row["text"]) <= 1.05 * TRANSDUCER_DENSE_WER
    assert row["words"][-1]["end"] == pytest.approx(soundfile.info(path).duration, abs=1.5)
    assert peak < 2
    assert all(f"talk: {stage}" in err for stage in ("features", "encoding", "decoding"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_auto_model_keeps_the_words_of_an_hour_in_bounded_memory(tiny_models, tmp_path):
    waveform, reference = make_recording(3600)
    soundfile.write(path := tmp_path / "talk.wav", waveform, RATE)
    convert_model(str(tiny_models / "transducer-latest"), model := tmp_path / "model", "funasr")
    script = (
        "from funasr import AutoModel; auto = AutoModel(model=sys.argv[1], ncpu=1, "
        "disable_update=True); print(auto.generate(sys.argv[2])[0]['text'])"
    )
    out, err, peak = run_with_peak(script, model, path)
    assert jiwer.wer(reference, out.splitlines()[-1]) < 0.05
    assert peak < 2 and "talk: encoding" in err


def test_legacy_positions_keep_their_accuracy(shared):
    model, (waveforms, references) = shared / "models/hybrid-legacy", first_minutes(shared, 8)
    [text] = texts_of(load_model(str(model)).recognizer(), [np.concatenate(waveforms)])
    assert jiwer.wer(" ".join(references), text) <= 1.05 * LEGACY_DENSE_WER


@pytest.fixture(params=["made", pytest.param("real", marks=pytest.mark.slow)])
def model_and_speech(request, tiny_models):
    if request.param == "made":
        return tiny_models / "hybrid-legacy", *make_utterances(10)
    shared = request.getfixturevalue("shared")
    return shared / "models/hybrid-legacy", *first_minutes(shared, 4)


def test_muted_spans_give_no_words_and_preserve_accuracy_and_times(model_and_speech):
    model, waveforms, references = model_and_speech
    recognizer = load_model(str(model)).recognizer()
    muted = np.zeros(15 * RATE, np.float32)
    with_mutes = np.concatenate([part for waveform in waveforms for part in (muted, waveform)])
    plain, transcript, silent = recognizer.transcribe(
        [np.concatenate(waveforms), with_mutes, muted]
    )
    assert silent.text == ""
    reference = " ".join(references)
    assert jiwer.wer(reference, transcript.text) <= 1.05 * jiwer.wer(reference, plain.text)
    assert transcript.words[0].start == pytest.approx(15 + plain.words[0].start, abs=0.2)
    offset_seconds = 15 * len(waveforms)
    assert transcript.words[-1].end == pytest.approx(offset_seconds + plain.words[-1].end, abs=0.2)


@torch.no_grad()
def test_memory_grows_no_faster_than_length():
    def measure_peak(minutes):
        features = torch.randn(1, minutes * 6000, FEATURES)
        encoder = build_small_encoder(num_blocks=1)
        return measure_peak_mib(lambda: encoder(features, torch.tensor([minutes * 6000])), CPU)

    assert measure_peak(60) <= 10 * measure_peak(6)


@pytest.mark.slow
@pytest.mark.parametrize("has_onednn", [True, False])
@torch.no_grad()
def test_encoder_keeps_few_copies_of_an_hours_activations(has_onednn, monkeypatch):
    """For Parakeet, whose blocks have this shape, one copy of an hour takes 176 MiB."""
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    conf = {"input_layer": None, "output_size": 64, "linear_units": 256, "num_blocks": 2}
    encoder = ProbSparseConformerEncoder(64, macaron_style=True, rel_pos_type="latest", **conf)
    features = torch.randn(1, 90_000, 64)
    peak = measure_peak_mib(lambda: encoder.eval()(features, torch.tensor([90_000])), CPU)
    assert peak < 5 * features.nbytes / 2**20


def test_unbounded_context_refuses_a_long_file_and_continues(tiny_models, tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", np.resize(SPEECH, 21 * 60 * RATE), RATE)
    files, model = [tmp_path / "long.wav", SAMPLE], tiny_models / "transducer-latest"
    status = main(["transcribe", *map(str, files), "--model", str(model), "--preset", "exact"])
    out, err = capsys.readouterr()
    assert status == 1 and out.startswith("synthetic\tTHE ")
    assert re.search("long: 31,499 encoder frames .* max_context: null.*set max_context", err)


def test_oversized_batch_is_refused_before_any_work():
    features = torch.zeros(1, 1, FEATURES).expand(1000, 100_000, FEATURES)
    encoder = build_small_encoder(sparse_rate=1.0, max_context=None).train()
    with pytest.raises(InputError, match=r"needs about \d+ GiB.*set max_context"):
        encoder(features, torch.full((1000,), 100_000))


def test_espnet_encodes_long_audio_for_our_models_only(tiny_models, tmp_path):
    from espnet2.bin.asr_inference import Speech2Text

    directory = tiny_models / "transducer-latest"
    config = yaml.safe_load((directory / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.dump(config | {"encoder": "prob_sparse_conformer"}))
    plugin_model, stock = (
        Speech2Text(
            config_directory / "config.yaml", directory / "model.pth", beam_size=1
        ).asr_model
        for config_directory in (tmp_path, directory)
    )

    def compute_features(model, samples, lengths=None):
        lengths = torch.tensor(lengths or [samples.size(1)])
        return model.normalize(*model.frontend(samples, lengths))[0]

    samples = torch.randn(2, 25 * RATE, generator=torch.Generator().manual_seed(0))
    batched = compute_features(plugin_model, samples, [25 * RATE, RATE])
    torch.testing.assert_close(batched[:1], compute_features(stock, samples[:1]))
    torch.testing.assert_close(batched[1:, :101], compute_features(stock, samples[1:, :RATE]))
    assert "forward" not in vars(stock.frontend) | vars(stock.normalize)
    minutes = torch.zeros(1, 600 * RATE)  # ESPnet's table alone would take 3,400 MiB
    assert measure_peak_mib(lambda: compute_features(plugin_model, minutes), CPU) < 100
