"""Sparse attention costs a dense checkpoint almost nothing, with no retraining."""

import jiwer
import pytest

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
from prob_sparse_conformer.models.load import load_model
from speech import DENSE_WER, RATE, read_test_clean, texts_of


@pytest.mark.parametrize("name", DENSE_WER)
def test_exact_gives_the_text_of_stock_espnet(shared, name):
    waveforms = read_test_clean(shared)[0][::30]
    model = load_model(str(shared / "models" / name), "exact")
    stock, sounds = build_stock_recognizer(model, "ctc", {}), [Sound(x, RATE) for x in waveforms]
    expected = [" ".join(text.split()) for text in texts_of(stock, sounds)]
    assert texts_of(model.recognizer("ctc"), waveforms) == expected and all(expected)


@pytest.mark.parametrize("name", DENSE_WER)
def test_default_is_within_one_percent_of_dense_on_test_clean(shared, name):
    waveforms, references = read_test_clean(shared)
    assert len(references) == 330
    model = load_model(str(shared / "models" / name), "default")
    texts = texts_of(model.recognizer("ctc"), waveforms)
    assert jiwer.wer(references, texts) <= 1.01 * DENSE_WER[name]

    # Only the utterances that ran dense can change, so only they are transcribed again.
    max_samples = (model.encoder.options.dense_below + 2) * model.frame_seconds * RATE
    short = [index for index, waveform in enumerate(waveforms) if len(waveform) < max_samples]
    model.encoder.options = SparseOptions(dense_below=0)
    sparse_texts = texts_of(model.recognizer("ctc"), [waveforms[index] for index in short])
    changes = dict(zip(short, sparse_texts, strict=True))
    always_sparse = [changes.get(index, text) for index, text in enumerate(texts)]
    assert always_sparse != texts
    assert jiwer.wer(references, always_sparse) <= 1.02 * DENSE_WER[name]
