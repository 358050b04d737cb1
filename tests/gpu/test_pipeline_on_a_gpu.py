"""The path from samples to words on a real GPU: its kernels, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pipeline_cases import (
    FEATURES,
    CyclingHook,
    assert_same_tokens,
    build_head,
    make_encoded_batch,
    make_waveforms,
)
from prob_sparse_conformer import load
from prob_sparse_conformer.decoding import batched_search
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.decoding.transducer import TransducerDecoder
from prob_sparse_conformer.models.probes import PROBE

pytestmark = pytest.mark.gpu

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("name", FEATURES)
def test_features_match_the_cpus_and_never_wait_for_the_gpu(name):
    features, waveforms = FEATURES[name](), make_waveforms()
    expected, expected_lengths = features.compute_batch(waveforms, CPU)
    features.compute_batch(waveforms, GPU)  # it uploads the filters
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            actual, lengths = features.compute_batch(waveforms, GPU)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert lengths.equal(expected_lengths)
    torch.testing.assert_close(actual.cpu(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("hook", [None, CyclingHook()], ids=["plain", "hook"])
@pytest.mark.parametrize(
    ("durations", "rnn_class", "activation", "count", "search_name"),
    [
        ([0, 1, 2], nn.LSTM, nn.ReLU, 3, "FusedSearch"),
        ([0, 1, 2], nn.LSTM, nn.ReLU, 70, "FusedSearch"),
        ([], nn.LSTM, nn.Tanh, 3, "FusedSearch"),
        ([0, 1, 2], nn.GRU, nn.ReLU, 3, "BatchedSearch"),
    ],
    ids=["tdt", "tdt-70", "transducer", "gru"],
)
def test_search_gives_the_cpus_tokens(durations, rnn_class, activation, count, search_name, hook):
    head = build_head(durations, rnn_class, activation)
    decoder, options = TransducerDecoder(lambda: head, 0, durations), DecodingOptions(hook)
    batches = [make_encoded_batch(torch.randint(50, [count]).tolist()) for _ in range(2)]
    expected = [[best.tokens for [best] in decoder.decode(x, options)] for x in batches]
    head.to(GPU)
    for batch, tokens in zip(batches, expected, strict=True):  # the second reuses the graph
        results = decoder.decode(batch._replace(frames=batch.frames.to(GPU)), options)
        assert_same_tokens([best.tokens for [best] in results], tokens)
    assert type(batched_search._pools[head].idle[0]).__name__ == search_name


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    """Parakeet TDT's shape with one block, and utterances of speech."""
    from prob_sparse_conformer.evaluation.benchmark import pipeline

    pipeline.write_random_parakeet(directory := tmp_path_factory.mktemp("parakeet"), 1, GPU)
    return directory, pipeline.make_utterances(minutes=15)


def count_equal_beginnings(actual, expected):
    """With random weights, one token that rounding changes alters all the later ones."""
    return sum(x.tokens[:3] == y.tokens[:3] for x, y in zip(actual, expected, strict=True))


def test_auto_device_is_the_gpu(parakeet):
    assert load(parakeet[0]).recognizer.device.type == "cuda"
    assert load(parakeet[0]).transcribe(PROBE).words


def test_bf16_text_is_close_to_the_cpus(parakeet):
    directory, utterances = parakeet[0], parakeet[1][:10]
    expected = load(directory, device="cpu", preset="exact").transcribe(utterances)
    assert count_equal_beginnings(load(directory).transcribe(utterances), expected) >= 6


def test_workers_and_threads_give_the_text_of_a_single_batch(parakeet):
    transcriber, utterances = load(parakeet[0]), parakeet[1]
    expected = transcriber.recognizer.transcribe(utterances)
    with ThreadPoolExecutor(3) as executor:
        for actual in executor.map(transcriber.transcribe, [utterances] * 6):
            assert count_equal_beginnings(actual, expected) >= 0.9 * len(utterances)


def test_hotwords_run_in_the_graph(parakeet):
    transcriber, clip = load(parakeet[0]), parakeet[1][0]
    first, second = (transcriber.transcribe(clip, hotwords=["abc def"]) for _ in range(2))
    assert first.words and first == second
