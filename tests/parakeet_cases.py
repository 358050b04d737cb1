"""Tiny Parakeets with random weights, written by transformers itself."""

import json

import torch

from encoder_cases import perturb_vectors
from speech import RATE, say

PIECES = ["<unk>", *(f"▁{letter}" for letter in "abcde"), *"abcde"]
TDT_PIECES = [*PIECES, "7", "."]
ENCODER = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "subsampling_conv_channels": 8,
    "initializer_range": 0.15,
}


def save_tiny_parakeet(directory, **changes):
    """Returns transformers' model and feature extractor."""
    from transformers import ParakeetCTCConfig, ParakeetFeatureExtractor, ParakeetForCTC

    config = ParakeetCTCConfig(
        encoder_config=ENCODER | changes,
        vocab_size=len(PIECES) + 1,
        pad_token_id=len(PIECES),
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    model, extractor = perturb_vectors(ParakeetForCTC(config)).eval(), ParakeetFeatureExtractor()
    model.save_pretrained(directory)
    extractor.save_pretrained(directory)
    save_tokenizer(directory, PIECES, {0: "<unk>", len(PIECES): "<pad>"})
    return model, extractor


def save_tiny_tdt(directory, durations=(0, 1, 2, 3, 4)):
    """Laid out as the default model is. Returns transformers' model and feature extractor."""
    from transformers import ParakeetFeatureExtractor, ParakeetForTDT, ParakeetTDTConfig

    blank, absent = len(TDT_PIECES), ("attention_bias", "convolution_bias", "scale_input")
    config = ParakeetTDTConfig(
        encoder_config=ENCODER | {"num_mel_bins": 128} | dict.fromkeys(absent, False),
        vocab_size=blank + 1,
        blank_token_id=blank,
        pad_token_id=0,
        decoder_hidden_size=24,
        durations=list(durations),
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    model = perturb_vectors(ParakeetForTDT(config)).eval()
    extractor = ParakeetFeatureExtractor(feature_size=128)
    with torch.no_grad():  # so that the predictor's state counts, and every choice is made at times
        model.decoder.embedding.weight *= 10
        model.decoder.decoder_projector.weight *= 10
        inputs = extractor(say()[0], sampling_rate=RATE, return_tensors="pt")
        scores = model(**inputs, decoder_input_ids=torch.randint(blank, (1, 50))).logits
        model.joint.head.bias -= scores.mean((0, 1, 2))
        model.joint.head.bias[blank] += 0.5
    model.generation_config.decoder_start_token_id = blank
    model.generation_config.suppress_tokens = list(range(blank + 1, blank + 1 + len(durations)))
    model.save_pretrained(directory)
    settings = {"feature_extractor": json.loads(extractor.to_json_string())}
    (directory / "processor_config.json").write_text(json.dumps(settings))
    save_tokenizer(
        directory, TDT_PIECES, {0: "<unk>", TDT_PIECES.index("7"): "7", blank: "<blank>"}
    )
    return model, extractor


def save_tokenizer(directory, pieces, added):
    tokenizer = {
        "added_tokens": [{"id": index, "content": piece} for index, piece in added.items()],
        "model": {"vocab": {piece: index for index, piece in enumerate(pieces)}},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
