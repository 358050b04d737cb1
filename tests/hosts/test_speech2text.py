"""`Speech2Text`'s searches for a model that names our encoder, beside those of a stock one."""

import copy

import jiwer
import numpy as np
import pytest
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text

from espnet_cases import CONFIG, SPEECH, WEIGHTS, save_recipe
from speech import RATE, SAMPLE_TEXT, first_minutes, say

EXACT = {"sparse_rate": 1.0, "max_context": None}


@pytest.fixture
def write_config(tiny_models, tmp_path):
    """A test model's config with our encoder in it, and its weights."""

    def write(name, models=tiny_models, **conf):
        config = yaml.safe_load((models / name / "config.yaml").read_text())
        config["encoder"] = "prob_sparse_conformer"
        config["encoder_conf"] |= conf
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return tmp_path / "config.yaml", models / name / "model.pth"

    return write


@pytest.mark.parametrize(
    ("name", "search"),
    [
        ("transducer-latest", {"beam_size": 1}),
        ("transducer-latest", {"beam_size": 4, "nbest": 3, "transducer_conf": {"nbest": 3}}),
        ("hybrid-legacy", {"beam_size": 4, "nbest": 3, "penalty": 0.3, "ctc_window_margin": 0}),
        ("hybrid-legacy", {"beam_size": 4, "nbest": 3, "ctc_window_margin": 5}),
        ("hybrid-legacy", {"beam_size": 2, "quantize_asr_model": True}),
    ],
)
def test_hypotheses_and_scores_match_espnet(write_config, name, search):
    sparse = Speech2Text(*write_config(name, **EXACT), **search)
    clips = [SPEECH, SPEECH[: 2 * RATE]]
    actual = sparse(clips)
    if transducer := sparse.beam_search_transducer:
        is_greedy = search["beam_size"] == 1
        stock = transducer.greedy_search if is_greedy else transducer.default_beam_search
        assert transducer.search_algorithm != stock
        transducer.search_algorithm = stock
    else:
        del sparse.beam_search.forward
    tolerance = 0.1 if "quantize_asr_model" in search else 1e-4  # its scales depend on the batch
    for results, clip in zip(actual, clips, strict=True):
        for result, expected in zip(results, sparse(clip), strict=True):
            assert result[3].score == pytest.approx(float(expected[3].score), rel=tolerance)
            assert tolerance > 1e-4 or result[:3] == expected[:3]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hybrid-legacy", {"ctc_weight": 0.0, "normalize_length": True, "nbest": 2}),
        ("hybrid-legacy", {"ctc_weight": 1.0, "maxlenratio": -5.0}),
        ("hybrid-legacy", {"maxlenratio": 0.9, "minlenratio": 0.1, "batch_size": 2}),
        ("hybrid-legacy", {"dtype": "float64"}),
        ("transducer-latest", {"transducer_conf": {"search_type": "alsd"}}),
        ("transducer-latest", {"transducer_conf": {"search_type": "maes", "nbest": 2}, "nbest": 2}),
    ],
)
def test_stock_call_gives_the_stock_results(tiny_models, name, options):
    paths = tiny_models / name / "config.yaml", tiny_models / name / "model.pth"
    plugin, clip = {"encoder": "prob_sparse_conformer", "encoder_conf": EXACT}, say(0, 5)[0]
    expected = Speech2Text(*paths, beam_size=2, **options)(clip)
    actual = Speech2Text(*paths, beam_size=2, **options, **plugin)(clip)
    assert [(*x[:3], type(x[3])) for x in actual] == [(*x[:3], type(x[3])) for x in expected] != []


def test_stock_model_keeps_espnet_searches(tiny_models):
    hybrid, transducer = (
        Speech2Text(directory / "config.yaml", directory / "model.pth", beam_size=1)
        for directory in (tiny_models / "hybrid-legacy", tiny_models / "transducer-latest")
    )
    assert type(hybrid) is type(transducer) is Speech2Text
    assert "forward" not in vars(hybrid.beam_search)
    search = transducer.beam_search_transducer
    assert search.search_algorithm == search.greedy_search


@pytest.mark.parametrize(
    ("name", "beam_size", "baseline_wer"),
    [("hybrid-legacy", 10, 0.4553), ("transducer-latest", 2, 0.3532)],
)
def test_beam_search_keeps_its_accuracy_on_a_long_recording(
    write_config, shared, name, beam_size, baseline_wer
):
    """`baseline_wer` is that of the same search on each utterance separately."""
    waveforms, references = first_minutes(shared, 6)
    speech2text = Speech2Text(*write_config(name, shared / "models"), beam_size=beam_size, nbest=2)
    text, tokens, ids, hypothesis = speech2text(np.concatenate(waveforms))[0]
    assert jiwer.wer(" ".join(references), text) <= 1.05 * baseline_wer
    assert len(tokens) == len(ids) == len(text) and list(hypothesis.yseq[1 : len(ids) + 1]) == ids


def test_long_recording_without_speech_gives_an_empty_result(write_config):
    speech2text = Speech2Text(*write_config("hybrid-legacy"), beam_size=2, ctc_weight=1.0)
    speech2text.asr_model.ctc.ctc_lo.bias.data[0] += 50
    assert speech2text(np.tile(SPEECH, 8))[0][:3] == ("", [], [])


def test_segments_keep_intermediate_ctc_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(save_recipe(tmp_path, encoder="prob_sparse_conformer")[0])
    speech2text = Speech2Text(CONFIG, WEIGHTS, beam_size=2, ctc_weight=1.0, nbest=2)
    _, short = speech2text(SPEECH)
    results, long = speech2text(torch.tensor(np.tile(SPEECH, 8)))
    assert len(results) == 2 and results[0][3].score >= results[1][3].score
    assert len(long[1]) > 6 * len(short[1]) > 0


def test_segment_length_accounts_for_a_subsampling_postencoder(tmp_path, monkeypatch):
    conf = {"postencoder": "length_adaptor", "postencoder_conf": {"length_adaptor_n_layers": 2}}
    conf |= {"encoder": "prob_sparse_conformer", "model_conf": {"ctc_weight": 1.0}}
    conf |= {"encoder_conf": {"output_size": 16, "linear_units": 16, "num_blocks": 1}}
    monkeypatch.chdir(save_recipe(tmp_path, **conf)[0])
    speech2text, speech = Speech2Text(CONFIG, WEIGHTS, ctc_weight=1.0), np.tile(SPEECH, 20)
    lengths = []
    frontend = speech2text.asr_model.frontend
    frontend.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))
    speech2text(speech)
    assert lengths[0] == len(speech) and max(lengths[1:]) < 16 * RATE


def test_batch_results_have_the_stock_structure(tmp_path, monkeypatch):
    """The model has intermediate CTC, whose tokens ESPnet omits from a batch's results."""
    monkeypatch.chdir(save_recipe(tmp_path)[0])
    options, clips = {"beam_size": 2, "ctc_weight": 1.0}, [SPEECH[:8000], SPEECH[:9000]]
    expected = Speech2Text(CONFIG, WEIGHTS, **options)(clips)
    actual = Speech2Text(CONFIG, WEIGHTS, encoder="prob_sparse_conformer", **options)(clips)
    assert [(type(x), len(x)) for x in actual] == [(type(x), len(x)) for x in expected]


def test_speech2text_subclass_can_override_call(write_config):
    class TextOnly(Speech2Text):
        def __call__(self, speech):
            return self.batch_decode([speech])[0][0][0]

    assert "RIVER" in TextOnly(*write_config("hybrid-legacy"), beam_size=10)(SPEECH)


@pytest.mark.parametrize(("name", "beam_size"), [("hybrid-legacy", 4), ("transducer-latest", 1)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gives_the_text_of_fp32(write_config, name, beam_size, dtype):
    [(text, _, _, hypothesis)] = Speech2Text(*write_config(name), beam_size=beam_size, dtype=dtype)(
        SPEECH
    )
    assert text == SAMPLE_TEXT and np.isfinite(float(hypothesis.score))


def test_explicit_ctc_window_margin_takes_effect(write_config):
    speech2text = Speech2Text(*write_config("hybrid-legacy"), beam_size=2, ctc_window_margin=5)
    speech2text(SPEECH[:RATE])
    assert speech2text.beam_search.scorers["ctc"].impl.margin == 5


def test_truncated_beam_search_warns(write_config):
    speech2text = Speech2Text(*write_config("hybrid-legacy"), beam_size=2, ctc_weight=0.0)
    speech2text.asr_model.decoder.output_layer.bias.data[speech2text.asr_model.eos] = -1e4
    with pytest.warns(UserWarning, match="the beam search ended unfinished"):
        speech2text(SPEECH[:RATE])


@pytest.mark.parametrize("name", ["hybrid-legacy", "transducer-latest"])
def test_speech2text_deepcopy_uses_its_own_weights(write_config, name):
    original = Speech2Text(*write_config(name), beam_size=1)
    copied, speech = copy.deepcopy(original), np.concatenate([np.zeros(9 * RATE), SPEECH])
    expected = original(speech)[0][0]
    for weight in original.asr_model.parameters():
        weight.data.zero_()
    assert isinstance(copied, Speech2Text) and copied(speech)[0][0] == expected


def test_encoder_keywords_override_the_config(tiny_models):
    directory = tiny_models / "hybrid-legacy"
    paths = {
        "asr_train_config": directory / "config.yaml",
        "asr_model_file": directory / "model.pth",
    }
    stock = Speech2Text(**paths, beam_size=2)
    sparse = Speech2Text.from_pretrained(
        **paths, beam_size=2, encoder="prob_sparse_conformer", encoder_conf={"sparse_rate": 0.5}
    )
    assert sparse.asr_model.encoder.options.sparse_rate == 0.5
    assert sparse(SPEECH)[0][0] == stock(SPEECH)[0][0]
    swapped = Speech2Text(**paths, encoder_conf={"selfattention_layer_type": "prob_sparse"})
    assert type(swapped.asr_model.encoder.encoders[0].self_attn).__name__ == "DropInAttention"
    assert type(Speech2Text(**paths).asr_model.encoder.encoders[0].self_attn) is type(
        stock.asr_model.encoder.encoders[0].self_attn
    )


@pytest.mark.parametrize(
    ("name", "beam_size"),
    [("transducer-latest", 1), ("transducer-latest", 3), ("hybrid-legacy", 3)],
)
def test_hotwords_apply_to_one_call(write_config, name, beam_size):
    speech2text = Speech2Text(*write_config(name), beam_size=beam_size)
    for speech in SPEECH, [SPEECH]:
        results = speech2text(speech, hotwords=["Childred"], hotword_weight=3)
        [best, *_] = results[0] if isinstance(speech, list) else results
        assert best[0].startswith(SAMPLE_TEXT.replace("CHILDREN THERE", "Childred"))
    assert speech2text(SPEECH)[0][0] == SAMPLE_TEXT
