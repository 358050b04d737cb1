"""Converted directories under FunASR's own `AutoModel` and trainer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from funasr.bin import train
from omegaconf import OmegaConf
from scipy.signal import resample_poly

from converted_cases import auto_model, generated_texts
from espnet_cases import SPEECH, save_recipe, stock_texts
from funasr_cases import HYBRID, save_model
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.errors import InputError, ModelError, OptionError
from prob_sparse_conformer.models.funasr.build import build_vocabulary
from prob_sparse_conformer.models.funasr.tokenizer import TokenListTokenizer
from prob_sparse_conformer.models.load import load_model
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_utterances, texts_of

FINETUNE = Path(__file__).parents[2] / "conf/funasr/finetune.yaml"
CLIP = SPEECH[: 2 * RATE]
NEW_TEXT = SAMPLE_TEXT.replace("OLD MAN", "CHILD")  # the tiny models have yet to learn this


@pytest.fixture(scope="module")
def auto(converted):
    return auto_model(converted("transducer-latest"))


@pytest.mark.parametrize("name", ["transducer-latest", "hybrid-legacy"])
def test_converted_ctc_text_matches_espnet(tiny_models, converted, name, tmp_path):
    waveforms, _ = make_utterances(6)
    convert_model(str(tiny_models / name), tmp_path, "espnet", settings={"dense_below": 0})
    espnet = Speech2Text(tmp_path / "config.yaml", tmp_path / "model.pth")

    @torch.no_grad()
    def decode_with_espnet(samples):
        encoded, _ = espnet.asr_model.encode(
            torch.tensor(samples)[None], torch.tensor([len(samples)])
        )
        ids = espnet.asr_model.ctc.argmax(encoded)[0].unique_consecutive()
        pieces = espnet.converter.ids2tokens(ids[ids != 0].tolist())
        return " ".join(espnet.tokenizer.tokens2text(pieces).split())

    auto = auto_model(converted(name), decoder="ctc", encoder_conf={"dense_below": 0})
    assert generated_texts(auto, waveforms) == list(map(decode_with_espnet, waveforms))


@pytest.mark.parametrize(
    ("name", "decoder", "beam_size"),
    [
        ("transducer-latest", "auto", 1),
        ("transducer-latest", "beam", 3),
        ("hybrid-legacy", "beam", 3),
    ],
)
def test_converted_decoders_match_espnet_at_any_batch_size(converted, name, decoder, beam_size):
    waveforms = [
        waveform[::-1].copy() for waveform in make_utterances(4)[0]
    ]  # so the searches differ
    directory = converted(name, "espnet")
    files = (directory / "config.yaml", directory / "model.pth")
    expected = stock_texts(*files, waveforms, beam_size=beam_size)
    auto = auto_model(converted(name))
    for batch_size in (1, 3):
        options = {"decoder": decoder, "beam_size": beam_size, "batch_size": batch_size}
        assert generated_texts(auto, waveforms, **options) == expected
    assert generated_texts(auto, waveforms, beam_size=beam_size) == expected
    assert generated_texts(auto, waveforms, decoder="ctc") != expected


def test_generate_gives_the_same_result_for_every_input_type(auto, tmp_path):
    [expected] = auto.generate(str(SAMPLE))
    assert expected.keys() == {"key", "text", "token"} and expected["key"] == SAMPLE.stem
    assert expected["text"] == "".join(expected["token"]).replace("<space>", " ").strip()
    assert expected["text"].split()[:4] == SAMPLE_TEXT.split()[:4]

    pcm = soundfile.read(SAMPLE, dtype="int16")[0]
    pcm.tofile(tmp_path / "raw.pcm")
    stereo = np.stack([SPEECH, SPEECH])
    sources = [
        SAMPLE,
        SAMPLE.read_bytes(),
        tmp_path / "raw.pcm",
        SPEECH,
        SPEECH.astype(float),
        pcm,
    ]
    for source in (*sources, torch.tensor(SPEECH), stereo, stereo.T):
        assert generated_texts(auto, source) == [expected["text"]]
    assert generated_texts(auto, sources, batch_size=4) == [expected["text"]] * len(sources)
    assert generated_texts(auto, resample_poly(SPEECH, 3, 1), fs=3 * RATE) == [expected["text"]]


def test_generate_reads_wav_scp_with_bom_and_crlf(auto, tmp_path):
    soundfile.write(tmp_path / "empty clip.wav", np.zeros(0), RATE)
    listing = f"\ufeffone\t{SAMPLE}\r\n\r\n二 {tmp_path}/empty clip.wav\r\n"
    (tmp_path / "wav.scp").write_text(listing, newline="")
    one, two = auto.generate(tmp_path / "wav.scp", output_dir=str(tmp_path))
    assert (one["key"], two) == ("one", {"key": "二", "text": "", "token": []})
    assert (tmp_path / "1best_recog/text").read_text() == f"one {one['text']}\n二 \n"


@pytest.mark.parametrize(("options", "steps"), [({}, [3]), ({"batch_size": 1}, [1, 2, 3])])
def test_converted_model_batches_inputs_by_default(converted, options, steps):
    auto, done = auto_model(converted("transducer-latest"), **options), []
    auto.generate([CLIP] * 3, progress_callback=lambda count, _: done.append(count))
    assert done == steps


def test_output_timestamp_gives_word_times(auto):
    [result] = auto.generate(SPEECH, output_timestamp=True)
    assert result["words"] == result["text"].split()
    times = np.array(result["timestamp"])
    assert times.shape == (len(result["words"]), 2) and (np.diff(times.flat) >= 0).all()
    assert times[-1, 1] == pytest.approx(1000 * len(SPEECH) / RATE, abs=700)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("absent.wav", {}, InputError, "absent.wav"),
        (np.full(RATE, np.nan), {}, InputError, "NaN"),
        (np.zeros((200, 80)), {}, InputError, r"not \[200, 80\]"),
        (CLIP, {"decoder": "greedy"}, OptionError, "decoder must be one of"),
        (CLIP, {"sparse_rate": 0.5}, OptionError, "sparse_rate; set that in encoder_conf"),
        (CLIP, {"beam_size": 0}, OptionError, "beam_size"),
    ],
)
def test_generate_reports_invalid_input_and_options(auto, source, options, error, message):
    with pytest.raises(error, match=message):
        auto.generate(source, **options)


def test_converted_transducer_decodes_vad_segments(auto, converted):
    with_vad = auto_model(converted("transducer-latest"), vad_model="silero-vad")
    pause = np.zeros(2 * RATE, np.float32)
    twice, silence = with_vad.generate([np.concatenate([SPEECH, pause, SPEECH]), pause])
    assert twice["text"].count("TO THE RIVER IN THE MORNING") == 2
    assert "".join(twice["token"]).replace("<space>", "") == twice["text"].replace(" ", "")
    assert (silence["text"], silence["token"]) == ("", [])
    [resampled] = with_vad.generate(resample_poly(SPEECH, 3, 1), fs=3 * RATE)
    assert "TO THE RIVER IN THE MORNING" in resampled["text"]

    with_vad.model.joint_network.lin_out.bias.data[0] = 1e4  # it now emits only blanks
    assert [(result["key"], result["text"]) for result in with_vad.generate(SAMPLE)] == [
        (SAMPLE.stem, "")
    ]


def test_vad_segments_of_chinese_join_without_spaces(converted, tmp_path):
    directory = shutil.copytree(converted("hybrid-legacy"), tmp_path / "model")
    pieces = json.loads((directory / "tokens.json").read_text())
    chinese = [chr(0x4E00 + ord(piece)) if len(piece) == 1 else piece for piece in pieces]
    (directory / "tokens.json").write_text(json.dumps(chinese))
    recording = np.concatenate([CLIP, np.zeros(RATE, np.float32), CLIP])
    [text] = generated_texts(auto_model(directory, vad_model="silero-vad"), recording)
    assert len(text) > 20 and " " not in text


@pytest.mark.parametrize(
    ("token_type", "tokens", "text"),
    [
        ("word", ["he@@", "llo", "你", "好", "wor@@"], "hello 你好 wor"),
        ("pieces", ["▁he", "llo", "▁你", "▁好"], "hello 你好"),
        ("char", ["O", "K", "<space>", "你", "<space>", "好"], "OK 你好"),
    ],
)
def test_vocabulary_joins_each_token_type(token_type, tokens, text):
    tokenizer = TokenListTokenizer(token_type, token_list=["<unk>", *set(tokens)])
    assert build_vocabulary(tokenizer, {}).join(tokens) == text


def test_converted_tokenizer_matches_espnet(tiny_models, converted, tmp_path, monkeypatch):
    recipe, _ = save_recipe(tmp_path)
    convert_model(str(recipe), tmp_path / "bpe", "funasr")
    monkeypatch.chdir(recipe)
    for config, directory in (
        ("exp/asr_train/config.yaml", tmp_path / "bpe"),
        (tiny_models / "hybrid-legacy/config.yaml", converted("hybrid-legacy")),
    ):
        espnet = Speech2Text(config, ctc_weight=1.0)
        expected = espnet.converter.tokens2ids(espnet.tokenizer.text2tokens("THE OLD MAN é"))
        assert auto_model(directory).kwargs["tokenizer"].encode("THE OLD MAN é") == expected


def test_english_conformer_shape_accepts_encoder_overrides(tmp_path):
    """Its features, width, heads and decoder, with fewer blocks."""
    wide = {"attention_heads": 16, "linear_units": 1536}
    encoder = wide | {"output_size": 512, "num_blocks": 2, "input_layer": "linear"}
    config = HYBRID | {"encoder_conf": encoder, "decoder_conf": wide | {"num_blocks": 1}}
    stock = save_model(tmp_path, config)
    features = stock.kwargs["frontend"](torch.tensor(SPEECH)[None], [len(SPEECH)])
    assert features[0].shape[::2] == (1, 560)

    def run(**options):
        overrides = {"encoder": "prob_sparse_conformer", "encoder_conf": options}
        auto = auto_model(tmp_path, **overrides, frontend_conf={"dither": 0.0}, beam_size=2)
        with torch.no_grad():
            return auto.model.encode(*features)[0], generated_texts(auto, CLIP)

    exact, text = run(sparse_rate=1.0, max_context=None)
    assert text == generated_texts(stock, CLIP, beam_size=2)
    sparse, [text] = run(dense_below=0, near_frames=8, pool_frames=8)
    assert text and "@@" not in text
    assert sparse.shape == (1, features[0].size(1), 512)
    assert 0 < (sparse - exact).norm() < 0.1 * exact.norm()


@pytest.fixture
def fine_tune(tmp_path, monkeypatch):
    # FunASR never closes its TensorBoard log, which would then print errors as pytest exits.
    monkeypatch.setattr(train, "SummaryWriter", lambda directory: None)
    row = {"source": str(SAMPLE), "source_len": 560, "target": NEW_TEXT, "target_len": 98}
    (tmp_path / "data.jsonl").write_text(json.dumps({"key": "a"} | row))
    changes = {
        **{f"{part}_data_set_list": str(tmp_path / "data.jsonl") for part in ("train", "valid")},
        **{"output_dir": str(tmp_path / "exp"), "disable_update": True},
        "ncpu": torch.get_num_threads(),
        "dataset_conf": {"num_workers": 0},
        "train_conf": {"max_epoch": 3, "avg_nbest_model": 1, "keep_nbest_models": 1},
        "optim_conf": {"lr": 0.005},  # three steps must make a difference
        "scheduler_conf": {"warmup_steps": 3},
    }

    def run(directory):
        config = OmegaConf.merge(
            yaml.safe_load(FINETUNE.read_text()), changes, {"model": str(directory)}
        )
        train.main_hydra(config)
        return tmp_path / "exp"

    return run


@torch.no_grad()
def compute_sample_loss(auto):
    features, frames = auto.kwargs["frontend"](torch.tensor(SPEECH)[None], [len(SPEECH)])
    labels = torch.tensor([auto.kwargs["tokenizer"].encode(NEW_TEXT)])
    return auto.model(features, frames, labels, torch.tensor([labels.size(1)]))[0]


def test_converted_hybrid_fine_tunes_and_converts_again(converted, fine_tune, tmp_path):
    run = fine_tune(converted("hybrid-legacy"))
    before, after = auto_model(converted("hybrid-legacy")), auto_model(run)
    assert compute_sample_loss(after) < 0.9 * compute_sample_loss(before)
    convert_model(str(run), tmp_path / "tuned", "funasr")
    tuned = load_model(str(tmp_path / "tuned")).recognizer()
    assert texts_of(tuned, [SPEECH]) == generated_texts(after, SPEECH)


def test_fine_tuning_accepts_ctc_and_rejects_transducer(converted, fine_tune, tmp_path):
    with pytest.raises(ModelError, match="cannot train a transducer"):
        fine_tune(converted("transducer-latest"))
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/README.md").write_text("---\nlicense: mit\n---\n")
    convert_model(str(save_recipe(tmp_path / "recipe")[0]), tmp_path / "ctc", "funasr")
    run = fine_tune(tmp_path / "ctc")
    assert compute_sample_loss(auto_model(run)) < compute_sample_loss(auto_model(tmp_path / "ctc"))
    assert convert_model(str(run), tmp_path / "tuned", "funasr").source.license == "mit"
