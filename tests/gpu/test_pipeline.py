"""The path from samples to words that a GPU takes, on a simulated device and in the interpreter."""

import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parakeet_cases import save_tiny_tdt
from pipeline_cases import (
    FEATURES,
    CyclingHook,
    assert_same_tokens,
    build_head,
    make_encoded_batch,
    make_waveforms,
)
from prob_sparse_conformer import load
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.common.devices import choose_device
from prob_sparse_conformer.decoding import batched_search
from prob_sparse_conformer.decoding.batched_search import GRAPH_STEPS, FusedSearch, search_batch
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.decoding.transducer import TransducerDecoder
from prob_sparse_conformer.engine.scheduler import map_overlapped, prefetch_items, run_in_batches
from prob_sparse_conformer.errors import InputError, ModelError
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models.funasr.build import wrap_features
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.standalone import greedy
from simulated_device import CPU, DEVICE, SimulatedDevice, is_on_device
from speech import RATE, say

SPEECH = say()[0]


def test_simulated_device_counts_reads_and_refuses_mixed_devices():
    with SimulatedDevice() as simulation:
        x = torch.ones(3).to(DEVICE) * 2
        assert (x.device, x.tolist(), x.cpu().tolist()) == (DEVICE, [2] * 3, [2] * 3)
        with pytest.raises(AssertionError, match="mixes devices"):
            x + torch.ones(3)
    assert (simulation.read_count, simulation.upload_sizes) == (2, [3])


def assert_batch_matches_each_utterance(features: Features):
    waveforms = make_waveforms()
    expected, expected_lengths = features.compute_batch(waveforms, CPU)
    with SimulatedDevice() as simulation:
        actual, lengths = features.compute_batch(waveforms, DEVICE)
    assert is_on_device(actual) and not simulation.read_count
    assert lengths.equal(expected_lengths)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", FEATURES)
def test_batched_log_mel_matches_each_utterance_alone(name, monkeypatch):
    monkeypatch.setattr("prob_sparse_conformer.features.batched.TILE_FRAMES", 300)
    assert_batch_matches_each_utterance(FEATURES[name]())


@pytest.mark.parametrize(
    "conf", [{}, {"lfr_m": 7, "lfr_n": 6}, {"snip_edges": False, "window": "povey"}], ids=str
)
def test_batched_kaldi_features_match_funasrs(conf):
    from funasr.frontends.wav_frontend import WavFrontend
    from funasr.models.normalize.utterance_mvn import UtteranceMVN

    frontend = WavFrontend(dither=0.0, **conf)
    frontend.cmvn = torch.rand(2, frontend.output_size()) if conf else None
    assert_batch_matches_each_utterance(wrap_features(frontend, None if conf else UtteranceMVN()))


def assert_search_matches_the_cpus(head, lengths, durations, hook):
    batch, options = make_encoded_batch(lengths), DecodingOptions(score_hook=hook)
    expected = TransducerDecoder(lambda: head, 0, durations).decode(batch, options)
    with torch.inference_mode():
        actual = search_batch(head, batch, 0, durations, hook)
    assert_same_tokens(actual, [best.tokens for [best] in expected])


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=20).filter(any),
    rnn_class=st.sampled_from([torch.nn.LSTM, torch.nn.GRU]),
    durations=st.sampled_from([[], [0, 1, 2], [0], [1, 4]]),
    hook=st.sampled_from([None, CyclingHook()]),
    seed=st.integers(0, 1000),
)
def test_fixed_steps_give_the_cpus_tokens(lengths, rnn_class, durations, hook, seed):
    torch.manual_seed(seed)
    assert_search_matches_the_cpus(build_head(durations, rnn_class), lengths, durations, hook)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_pipeline_on_a_gpu.py runs the kernels")
@pytest.mark.parametrize(
    ("durations", "activation", "lengths"),
    [([0, 1, 2], torch.nn.ReLU, [5, 0, 4]), ([], torch.nn.Tanh, [3, 2]), ([0], torch.nn.ReLU, [1])],
    ids=["tdt", "transducer", "repeats"],
)
def test_fused_steps_give_the_cpus_tokens(durations, activation, lengths, monkeypatch, caplog):
    pytest.importorskip("triton")
    monkeypatch.setattr(batched_search, "can_use_triton", lambda *_: True)
    monkeypatch.setattr(batched_search, "GRAPH_STEPS", 3)  # the interpreter is slow
    for module in (batched_search, greedy):
        monkeypatch.setattr(module, "MAX_TOKENS_PER_FRAME", 3)
    head = build_head(durations, activation=activation)
    head.lin_out.bias.data[0] -= 9 * (durations == [0])
    assert_search_matches_the_cpus(head, lengths, durations, None)
    assert type(batched_search._pools[head].idle[0]) is FusedSearch, caplog.text


def test_search_falls_back_to_pytorch_if_the_kernels_are_wrong(monkeypatch, caplog):
    monkeypatch.setattr(batched_search, "can_use_triton", lambda *_: True)
    monkeypatch.setattr(FusedSearch, "compute_logits", lambda self: (torch.ones(()), self.state))
    assert_search_matches_the_cpus(build_head([]), [9, 4], [], None)
    assert "without Triton: its logits on a probe" in caplog.text


@pytest.fixture(scope="module")
def utterances():
    return [SPEECH, *(SPEECH[5000 * n : 5400 * n + RATE // 5] for n in range(15))]


@pytest.mark.parametrize("decoder", ["ctc", "transducer"])
def test_256_utterances_take_few_reads_and_give_the_cpus_text(tiny_models, utterances, decoder):
    path, settings = str(tiny_models / "transducer-latest"), {"precision": "fp32"}
    recognizer = load_model(path, settings=settings).recognizer(decoder)
    expected, [longest] = recognizer.transcribe(utterances), recognizer.encode([SPEECH])
    with SimulatedDevice() as simulation:
        recognizer = load_model(path, settings=settings, device=DEVICE.type).recognizer(decoder)
        simulation.read_count, simulation.upload_sizes = 0, []
        assert (
            recognizer.transcribe(utterances + 16 * utterances[1:]) == expected + 16 * expected[1:]
        )
    steps = len(longest) if decoder == "transducer" else 0
    assert 0 < simulation.read_count <= 10 + steps // GRAPH_STEPS
    assert len(simulation.upload_sizes) < 30  # a few for each batch, and none for each utterance


@pytest.mark.parametrize("name", ["transducer-latest", "hybrid-legacy"])
def test_beam_search_gives_the_cpus_text(tiny_models, name):
    path, settings = str(tiny_models / name), {"precision": "fp32"}
    clips, options = [SPEECH[:RATE], SPEECH[: RATE // 2]], DecodingOptions(beam_size=2)
    expected = load_model(path, settings=settings).recognizer("beam", options).transcribe(clips)
    with SimulatedDevice():
        model = load_model(path, settings=settings, device=DEVICE.type)
        assert model.recognizer("beam", options).transcribe(clips) == expected


@pytest.mark.parametrize("name", ["tdt", "paraformer", "sense_voice"])
def test_other_decoders_give_the_cpus_text_with_hotwords_too(name, tmp_path):
    if name == "tdt":
        save_tiny_tdt(tmp_path)
    else:
        from sanm_cases import CONFIGS, save_model

        save_model(tmp_path, CONFIGS[name])

    def transcribe(device):
        transcriber = load(tmp_path, device=device.type, precision="fp32")
        clips = [SPEECH[: RATE // 2], SPEECH[:RATE], SPEECH[:100]]
        word = (results := transcriber.transcribe(clips))[1].words[-1].text
        return [*results, transcriber.transcribe(clips[0], hotwords=[word], hotword_weight=5)]

    expected = transcribe(CPU)
    with SimulatedDevice():
        assert transcribe(DEVICE) == expected


def test_device_path_reports_overflow_and_damaged_weights(tiny_models):
    with SimulatedDevice():
        model = load_model(str(tiny_models / "transducer-latest"), device=DEVICE.type)
        recognizer, clip = model.recognizer(), SPEECH[:RATE]
        with pytest.raises(InputError, match="features overflow"):
            recognizer.transcribe([1e30 * clip])
        expected = recognizer.transcribe([clip])
        model.transducer.lin_out.bias[1] = torch.nan
        with pytest.raises(ModelError, match="transducer's output has values that are NaN"):
            recognizer.transcribe([clip])
    assert expected[0].text


def test_batch_that_exhausts_the_device_is_halved(tiny_models):
    recognizer = load_model(str(tiny_models / "transducer-latest")).recognizer()
    clips, sizes = [SPEECH[: RATE + 1000 * index] for index in range(5)], []

    def encode(features, lengths):
        sizes.append(len(lengths))
        if len(lengths) > 2:
            raise torch.OutOfMemoryError
        return recognizer.encoder(features, lengths)

    assert replace(recognizer, encoder=encode).transcribe(clips) == recognizer.transcribe(clips)
    assert sizes == [5, 2, 3, 1, 2]


def test_single_item_that_exhausts_the_device_raises():
    def run(_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        list(run_in_batches(run, ["ab", "c"], 10, CPU))


def test_next_item_is_produced_while_the_current_one_is_processed():
    produced = [threading.Event() for _ in range(4)]

    def produce_items():
        for index, event in enumerate(produced):
            event.set()
            yield index

    def process_item(index):
        return produced[index + 1].wait(60), produced[index + 2].is_set()

    results = map_overlapped(process_item, produce_items(), CPU)
    assert [next(results), next(results)] == [(True, False)] * 2


def test_prefetching_raises_an_error_in_its_position():
    items = prefetch_items((1 // number for number in (1, 0, 1)), 3)
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize(("free_bytes", "expected"), [(2**33, DEVICE), (2**29, CPU), (None, CPU)])
def test_auto_device_is_a_gpu_that_works_and_has_the_memory(free_bytes, expected, monkeypatch):
    def get_memory():
        if free_bytes is None:
            raise RuntimeError("no kernel image is available")
        return free_bytes, 2**34

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", lambda *_, device: SimpleNamespace(device=DEVICE))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", get_memory)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    assert choose_device(2**30) == expected


def test_bench_times_the_hosts_work_from_samples_to_words(capsys):
    assert main(["bench", "pipeline", "--minutes", "1"]) == 0
    assert re.search(r"8 utterances.*\nhost: [\d.]+ µs a second of audio", capsys.readouterr().out)
