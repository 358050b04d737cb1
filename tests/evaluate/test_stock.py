import numpy as np
import pytest
import torch

from espnet_cases import stock_texts
from funasr_cases import HYBRID, TRANSDUCER, save_model
from prob_sparse_conformer.audio import read_sound
from prob_sparse_conformer.errors import InputError, OptionError
from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
from prob_sparse_conformer.models.load import load_model
from speech import RATE, SAMPLE, texts_of

SPEECH = read_sound(SAMPLE, RATE).crop(0, 2)


def list_foreign_modules(*roots):
    """The classes that belong neither to PyTorch nor to a toolkit, apart from the training loss."""
    classes = {type(module) for root in roots for module in root.modules()}
    toolkits = ("torch", "espnet", "funasr")
    return [
        c for c in classes if not c.__module__.startswith(toolkits) and "Loss" not in c.__name__
    ]


def test_espnet_row_is_speech2text_with_its_own_search(tiny_models):
    directory, options = tiny_models / "hybrid-legacy", {"beam_size": 2, "ctc_weight": 0.3}
    stock = build_stock_recognizer(load_model(str(directory)), "beam", options)
    search = stock.speech2text.beam_search
    assert not list_foreign_modules(stock.network, search) and "forward" not in vars(search)
    assert type(search.scorers["ctc"]).__module__.startswith("espnet")
    files = directory / "config.yaml", directory / "model.pth"
    assert texts_of(stock, [SPEECH]) == stock_texts(*files, [SPEECH.samples], **options)


@pytest.mark.parametrize("decoder", ["ctc", "transducer"])
def test_espnet_greedy_row_gives_the_dense_text(tiny_models, decoder):
    model = load_model(str(tiny_models / "transducer-latest"), "exact")
    stock, clips = build_stock_recognizer(model, decoder, {}), [SPEECH, SPEECH.crop(0, 0.01)]
    assert texts_of(stock, clips) == texts_of(model.recognizer(decoder), clips)
    with pytest.raises(InputError, match="too long for --stock"):
        stock.encode([np.zeros(90 * RATE, np.float32)])


@pytest.mark.parametrize(
    ("config", "decoder"), [(HYBRID, "ctc"), (HYBRID, "beam"), (TRANSDUCER, "transducer")]
)
def test_funasr_row_is_auto_model(tmp_path, config, decoder):
    upstream, model = save_model(tmp_path, config), load_model(str(tmp_path), "exact")
    stock = build_stock_recognizer(model, decoder, {"beam_size": 2})
    assert not list_foreign_modules(stock.network)
    expected = model.recognizer().encode([SPEECH.samples])
    torch.testing.assert_close(stock.encode([SPEECH.samples]), expected, atol=1e-4, rtol=0)
    [result] = upstream.generate(SPEECH.samples, beam_size=2, batch_size=1 + (decoder == "ctc"))
    assert texts_of(stock, [SPEECH]) == [result.get("text_postprocessed", result["text"])]


def test_model_converted_for_funasr_has_no_stock_row(tiny_models):
    model = load_model(str(tiny_models.with_name("stored") / "funasr-ctc"))
    with pytest.raises(OptionError, match="name its source"):
        build_stock_recognizer(model, "ctc", {})
