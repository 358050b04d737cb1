import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parakeet_cases import TDT_PIECES, save_tiny_parakeet, save_tiny_tdt
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.decoding.base import EncodedBatch
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.standalone.greedy import Token

SAMPLE = Path(__file__).parents[2] / "samples" / "synthetic.wav"


@pytest.mark.parametrize("with_gradients", [False, True])  # they take different paths
@pytest.mark.parametrize("samples", [1700, 16000, 16159, 16160, 330_001])
def test_exact_matches_transformers(tmp_path, samples, with_gradients):
    upstream_model, extractor = save_tiny_parakeet(tmp_path)
    model = load_model(str(tmp_path), "exact")
    waveform = np.resize(read_audio(SAMPLE, 16000)[8000:], samples)

    inputs = extractor(waveform, sampling_rate=16000, return_tensors="pt")
    features, frames = model.features(torch.from_numpy(waveform)), inputs.attention_mask.sum(1)
    torch.testing.assert_close(features, inputs.input_features[0, :frames], atol=1e-3, rtol=0)

    with torch.set_grad_enabled(with_gradients):
        encoded, (length,) = model.encode(inputs.input_features, frames)
    assert length == upstream_model.encoder(**inputs).attention_mask.sum()
    expected = upstream_model(**inputs).logits[0, :length]
    torch.testing.assert_close(model.ctc(encoded[0, :length]), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_exact_tdt_matches_transformers_tokens_and_frames(tmp_path):
    upstream_model, extractor = save_tiny_tdt(tmp_path)
    recognizer = load_model(str(tmp_path), "exact").recognizer()
    speech = read_audio(SAMPLE, 16000)
    waveforms = [speech, speech[8000:9700], speech[20_000:60_000], np.resize(speech, 200_001)]
    results = [best.tokens for [best] in recognizer.decode(waveforms, recognizer.options)]

    for waveform, tokens in zip(waveforms, results, strict=True):
        inputs = extractor(waveform, sampling_rate=16000, return_tensors="pt")
        steps = upstream_model.generate(**inputs, max_new_tokens=1000)
        starts = steps.durations[0].cumsum(0) - steps.durations[0]
        expected = zip(steps.sequences[0].tolist(), starts.tolist(), strict=True)
        assert [(token.id, token.start) for token in tokens] == [
            (label, start) for label, start in expected if label != len(TDT_PIECES)
        ]
    assert {token.end - token.start for token in results[-1]} >= {0, 2, 4}
    assert len({token.id for token in results[-1]}) > 3


def test_tdt_with_zero_durations_is_advanced(tmp_path):
    save_tiny_tdt(tmp_path, durations=[0])
    model = load_model(str(tmp_path))
    model.transducer.lin_out.bias[model.vocabulary.blank] = -100
    recognizer = model.recognizer()
    [[best]] = recognizer.decoder.decode(
        EncodedBatch(torch.randn(1, 3, 32), [3]), recognizer.options
    )
    assert [token.start for token in best.tokens] == [0] * 10 + [1] * 10 + [2] * 10


def test_only_a_non_exact_tdt_retries_skipped_speech(tmp_path):
    save_tiny_parakeet(tmp_path / "ctc")
    save_tiny_tdt(tmp_path / "tdt")
    cases = [("tdt", "default"), ("tdt", "exact"), ("ctc", "default")]
    results = [load_model(str(tmp_path / name), preset).recognizer() for name, preset in cases]
    assert [recognizer.fills_gaps for recognizer in results] == [True, False, False]


def test_added_digit_tokens_are_text(tmp_path):
    save_tiny_tdt(tmp_path)
    vocabulary = load_model(str(tmp_path)).vocabulary
    tokens = [Token(TDT_PIECES.index(piece), 0, 1) for piece in ["▁a", "<unk>", "7", "."]]
    assert vocabulary.transcript(tokens, 0.08).text == "a7."


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory map")
def test_weights_of_a_frozen_model_stay_mapped(tmp_path):
    save_tiny_tdt(tmp_path)
    model = load_model(str(tmp_path), frozen=True)
    lines = Path("/proc/self/maps").read_text().splitlines()
    # The mapped file is an unnamed copy of the checkpoint.
    spans = [line.split()[0].split("-") for line in lines if line.endswith("(deleted)")]
    for weight in (model.transducer.cells[1].weight_hh, model.encoder.embed.out.weight):
        assert any(int(low, 16) <= weight.data_ptr() < int(high, 16) for low, high in spans)


def test_unsupported_variant_is_refused_by_name(tmp_path):
    save_tiny_parakeet(tmp_path, hidden_act="gelu")
    with pytest.raises(ModelError, match="hidden_act is gelu; it must be silu"):
        load_model(str(tmp_path))


def test_missing_weight_is_named(tmp_path):
    save_tiny_parakeet(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["encoder.layers.1.self_attn.bias_u"]
    save_file(weights, tmp_path / "fewer.safetensors")
    with pytest.raises(
        ModelError, match=r"missing keys encoder\.encoders\.1\.self_attn\.pos_bias_u"
    ):
        load_model(str(tmp_path / "fewer.safetensors"))


@pytest.mark.slow
def test_default_model_transcribes_the_sample(capsys):
    """The README's first command. It fetches 2.4 GB, once."""
    assert main(["transcribe", str(SAMPLE)]) == 0
    assert capsys.readouterr().out == (
        "The old man walked down to the river in the morning, "
        "and he was very glad to see the children there.\n"
    )
