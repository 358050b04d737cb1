"""Directories that an earlier release wrote open whole, and give the outputs that it gave."""

import json
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest
import torch

from converted_cases import auto_model, generated_texts
from espnet_cases import stock_texts
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.export.runtime import ExportedModel
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.storage.staging import require_replaceable
from speech import RATE, SAMPLE, texts_of

HERE = Path(__file__).parent
CLIP = read_audio(SAMPLE, RATE)[8000:40000]
TEXTS = json.loads((HERE / "texts.json").read_bytes())
FP32 = {"precision": "fp32"}  # the only precision that those releases had


@pytest.mark.parametrize("name", TEXTS)
@torch.inference_mode()
def test_encoder_and_decoders_give_the_stored_outputs(name):
    directory = HERE / name
    model = (
        ExportedModel(directory) if "export" in name else load_model(str(directory), settings=FP32)
    )
    features = model.features(torch.from_numpy(CLIP))
    [encoded], _ = model.encode(features[None], torch.tensor([len(features)]))
    expected = torch.from_numpy(np.load(HERE / "encoded.npz")[name])
    is_int8 = "int8" in name  # its rounding depends on the processor
    torch.testing.assert_close(encoded, expected, atol=0.1 if is_int8 else 1e-4, rtol=0)
    for decoder, text in TEXTS[name].items():
        [actual] = texts_of(model.recognizer(decoder), [CLIP])
        assert jiwer.cer(text, actual) <= (0.25 if is_int8 else 0)


@pytest.mark.parametrize("name", ["funasr-transducer", "funasr-ctc"])
def test_funasr_gives_the_stored_text(name):
    auto = auto_model(HERE / name, encoder_conf=FP32)
    for decoder, text in TEXTS[name].items():
        assert generated_texts(auto, CLIP, decoder=decoder) == [text]


def test_espnet_gives_the_stored_text():
    files = (HERE / "espnet-hybrid" / name for name in ("config.yaml", "model.pth"))
    assert stock_texts(*files, [CLIP], beam_size=10) == [TEXTS["espnet-hybrid"]["beam"]]


@pytest.mark.parametrize("name", TEXTS)
def test_directory_without_checksums_is_not_overwritten(name, tmp_path):
    copy = shutil.copytree(HERE / name, tmp_path / name)
    with pytest.raises(ProbSparseError, match="did not write"):
        require_replaceable(copy, "export" if "export" in name else "convert", overwrite=True)


def test_export_with_checksums_opens_and_may_be_overwritten(tmp_path):
    shutil.unpack_archive(HERE / "export-npu.tar.xz", tmp_path, filter="data")
    export = ExportedModel(tmp_path / "export-npu")
    source = load_model(str(HERE / "funasr-transducer"), settings=FP32)
    for decoder in "ctc", "transducer":
        [expected] = texts_of(source.recognizer(decoder), [CLIP[:RATE]])
        assert expected and texts_of(export.recognizer(decoder), [CLIP[:RATE]]) == [expected]
    require_replaceable(tmp_path / "export-npu", "export", overwrite=True)
