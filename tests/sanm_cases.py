"""Paraformer, SeACo and SenseVoice as FunASR's templates describe them, small and untrained."""

import io
import json

import numpy as np
import sentencepiece
import torch
import yaml
from funasr import AutoModel

from funasr_cases import PIECES
from speech import WORDS

WIDTH = 32
TAGS = ["<|en|>", "<|zh|>", "<|HAPPY|>", "<|Speech|>", "<|woitn|>"]
ENCODER = {"output_size": WIDTH, "attention_heads": 2, "linear_units": 64, "num_blocks": 2}
ENCODER |= {"input_layer": "pe", "pos_enc_class": "SinusoidalPositionEncoder", "sanm_shfit": 0}
DECODER = {"attention_heads": 2, "linear_units": 64, "num_blocks": 2, "att_layer_num": 1}
PREDICTOR = {"idim": WIDTH, "threshold": 1.0, "l_order": 1, "r_order": 1, "tail_threshold": 0.45}
PARAFORMER = {
    "model": "Paraformer",
    "model_conf": {"ctc_weight": 0.0, "predictor_weight": 1.0, "predictor_bias": 1},
    "encoder": "SANMEncoder",
    "encoder_conf": ENCODER,
    "decoder": "ParaformerSANMDecoder",
    "decoder_conf": DECODER,
    "predictor": "CifPredictorV2",
    "predictor_conf": PREDICTOR,
    "frontend": "WavFrontend",
    "frontend_conf": {"window": "hamming", "lfr_m": 7, "lfr_n": 6},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"unk_symbol": "<unk>", "split_with_space": True},
}
SEACO = PARAFORMER | {
    "model": "SeacoParaformer",
    "model_conf": PARAFORMER["model_conf"] | {"inner_dim": WIDTH, "NO_BIAS": 3},
    "seaco_decoder": "ParaformerSANMDecoder",
    "seaco_decoder_conf": DECODER | {"use_output_layer": False, "wo_input_layer": True},
    "predictor": "CifPredictorV3",
    "predictor_conf": PREDICTOR | {"upsample_times": 3, "upsample_type": "cnn_blstm"},
}
SENSE_VOICE = {
    "model": "SenseVoiceSmall",
    "model_conf": {"sos": 1, "eos": 2},
    "encoder": "SenseVoiceEncoderSmall",
    "encoder_conf": ENCODER | {"tp_blocks": 1},
    "frontend": "WavFrontend",
    "frontend_conf": PARAFORMER["frontend_conf"],
    "tokenizer": "SentencepiecesTokenizer",
    "tokenizer_conf": {"bpemodel": None, "unk_symbol": "<unk>"},
}
CONFIGS = {"paraformer": PARAFORMER, "seaco": SEACO, "sense_voice": SENSE_VOICE}
MARKS = ["<unk>", "_", "\uff0c", "\u3002", "\uff1f"]
PUNCTUATION = {  # its encoder is a SANM too, which must stay FunASR's
    "model": "CTTransformer",
    "model_conf": {"embed_unit": WIDTH, "att_unit": WIDTH, "punc_list": MARKS},
    "encoder": "SANMEncoder",
    "encoder_conf": ENCODER | {"input_size": WIDTH},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"unk_symbol": "<unk>"},
}
SPEAKER = {
    "model": "CAMPPlus",
    "model_conf": {"growth_rate": 4, "init_channels": 8},
    "frontend": "WavFrontend",
    "frontend_conf": {"fs": 16_000},
}


def save_model(directory, config):
    """A directory in the published layout, and stock FunASR running it without dither."""
    shifts, scales = (" ".join(map(str, np.linspace(*r, 560))) for r in [(-9, -14), (0.2, 0.3)])
    (directory / "am.mvn").write_text(
        f"<AddShift>\n<LearnRateCoef> 0 [ {shifts} ]\n<Rescale>\n<LearnRateCoef> 0 [ {scales} ]\n"
    )
    if config["tokenizer"] == "CharTokenizer":
        tokenizer_files = {"token_list": "tokens.json"}
        (directory / "tokens.json").write_text(json.dumps(PIECES))
    else:
        tokenizer_files, buffer = {"bpemodel": "spectok.bpe.model"}, io.BytesIO()
        options = {"vocab_size": 40, "model_type": "bpe", "user_defined_symbols": TAGS}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS), model_writer=buffer, minloglevel=2, **options
        )
        (directory / "spectok.bpe.model").write_bytes(buffer.getvalue())
    files = {"init_param": "model.pt", "config": "config.yaml", "tokenizer_conf": tokenizer_files}
    files["frontend_conf"] = {"cmvn_file": "am.mvn"}
    (directory / "configuration.json").write_text(json.dumps({"file_path_metas": files}))
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save({}, directory / "model.pt")
    stock = AutoModel(
        model=str(directory),
        frontend_conf={"dither": 0.0},
        device="cpu",
        ncpu=torch.get_num_threads(),
        disable_update=True,
        disable_pbar=True,
    )
    if config["model"] == "SenseVoiceSmall":
        teach_tags(stock.model, stock.kwargs["tokenizer"].sp)
    torch.save(stock.model.state_dict(), directory / "model.pt")
    return stock


def teach_tags(network, tokenizer):
    """Train the prompt's embeddings alone, so that its frames give tags, and `zh` its own."""
    optimizer = torch.optim.Adam(network.embed.parameters(), lr=0.3)
    prompts = torch.tensor([[0, 1, 2, 15], [3, 1, 2, 15]])
    labels = torch.tensor([tokenizer.piece_to_id([tag, *TAGS[2:]]) for tag in TAGS[:2]])
    for _ in range(40):
        features = torch.cat([network.embed(prompts), torch.randn(2, 30, 560)], 1)
        logits = network.ctc.ctc_lo(network.encoder(features, torch.tensor([34, 34]))[0][:, :4])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, labels).backward()
        optimizer.step()
