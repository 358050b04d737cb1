"""A tiny stock ESPnet model with random weights."""

import io
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from espnet2.tasks.asr import ASRTask

from prob_sparse_conformer.audio import read_audio
from speech import RATE, SAMPLE, SAMPLE_TEXT

SPEECH = read_audio(SAMPLE, RATE)
EXPERIMENT = Path("exp/asr_train")
CONFIG, WEIGHTS = EXPERIMENT / "config.yaml", EXPERIMENT / "valid.acc.ave.pth"
STATISTICS, BPE = Path("exp/stats/feats_stats.npz"), Path("data/bpe/bpe.model")


def stock_texts(config, weights, waveforms, **options):
    stock = Speech2Text(config, weights, **options)
    return [" ".join(stock(samples)[0][0].split()) for samples in waveforms]


def save_recipe(directory, **changes):
    """What a recipe leaves behind: BPE, global statistics, and a self-conditioned encoder.

    Returns the directory, and ESPnet's own encoder output for `SPEECH`.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for path in (CONFIG, STATISTICS, BPE):
            path.parent.mkdir(parents=True)
        np.savez(STATISTICS, count=1, sum=np.full(80, -9.0), sum_square=np.linspace(85, 99, 80))
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([SAMPLE_TEXT]), model_writer=proto, vocab_size=28, minloglevel=2
        )
        BPE.write_bytes(proto.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(str(BPE)).id_to_piece(list(range(3, 28)))
        patch.setattr("sys.argv", ["asr_train"])  # or ESPnet would parse pytest's arguments
        config = ASRTask.get_default_config() | {
            "token_list": ["<blank>", "<unk>", *pieces, "<sos/eos>"],
            "token_type": "bpe",
            "bpemodel": str(BPE),
            "frontend_conf": {"fs": "16k"},
            "normalize": "global_mvn",
            "normalize_conf": {"stats_file": str(STATISTICS)},
            "model_conf": {"ctc_weight": 1.0, "interctc_weight": 0.3},
            "decoder": None,
            "encoder": "conformer",
            "encoder_conf": {
                **{"output_size": 16, "linear_units": 16, "num_blocks": 2},
                **{"interctc_layer_idx": [1], "interctc_use_conditioning": True},
            },
        }
        config |= changes
        CONFIG.write_text(yaml.safe_dump(config))
        torch.manual_seed(0)
        model = ASRTask.build_model(Namespace(**config)).eval()
        torch.save(model.state_dict(), WEIGHTS)
        (EXPERIMENT / "1epoch.pth").touch()
        with torch.no_grad():
            encoded, _ = model.encode(torch.tensor(SPEECH)[None], torch.tensor([len(SPEECH)]))
        return Path.cwd(), (encoded[0] if isinstance(encoded, tuple) else encoded)[0]
