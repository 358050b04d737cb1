"""Train one of the tiny models from scratch, on samples/synthetic.wav alone.

    PYTHONPATH=tests python tests/tiny_models/train.py transducer-latest
    PYTHONPATH=tests python tests/tiny_models/train.py hybrid-legacy

Each is a dense, stock ESPnet model that knows the sample's 21 words and nothing else.
"""

import argparse
import random
import string
import sys

import numpy as np
import soxr
import torch
import torchaudio.functional as audio_functions
import yaml
from espnet2.tasks.asr import ASRTask
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from speech import PHRASES, RATE, TINY_MODELS, WORD_ENDS, WORDS, say

STEPS = 3000
BATCH_SECONDS = 24
TOKENS = ["<blank>", "<unk>", "<space>", "'", *string.ascii_uppercase, "<sos/eos>"]
COMMON = {
    "token_list": TOKENS,
    "token_type": "char",
    "frontend_conf": {"fs": RATE, "n_fft": 512, "win_length": 400, "hop_length": 160},
    "encoder": "conformer",
}
ENCODER = {
    "output_size": 32,
    "attention_heads": 2,
    "linear_units": 64,
    "num_blocks": 4,
    "dropout_rate": 0.0,
    "positional_dropout_rate": 0.0,
    "attention_dropout_rate": 0.0,
    "input_layer": "conv2d",
    "macaron_style": True,
    "cnn_module_kernel": 7,
}
MODELS = {
    "transducer-latest": {
        "encoder_conf": ENCODER | {"rel_pos_type": "latest"},
        "model_conf": {"ctc_weight": 0.3, "report_cer": False, "report_wer": False},
        "decoder": "transducer",
        "decoder_conf": {"rnn_type": "lstm", "num_layers": 1, "hidden_size": 32},
        "joint_net_conf": {"joint_space_size": 64},
    },
    "hybrid-legacy": {
        "encoder_conf": ENCODER,  # ESPnet's default positions are the legacy ones
        "model_conf": {"ctc_weight": 0.5, "lsm_weight": 0.1},
        "decoder": "transformer",
        "decoder_conf": {"attention_heads": 2, "linear_units": 64, "num_blocks": 1},
    },
}


def distort(samples):
    """The samples as another microphone, sample rate or codec might leave them."""
    if random.random() < 0.5:
        rate = random.choice([8000, 8000, 11025, 12000, 22050])
        samples = soxr.resample(soxr.resample(samples, RATE, rate), rate, RATE)
    if random.random() < 0.5:
        spectrum = np.fft.rfft(samples, 2**17)
        decibels = np.interp(np.linspace(0, 11, len(spectrum)), range(12), np.random.randn(12) * 5)
        samples = np.fft.irfft(spectrum * 10 ** (decibels / 20))[: len(samples)]
    if random.random() < 0.3:  # a lossy codec's error follows the level of the signal
        samples = samples * (1 + random.uniform(0, 0.2) * np.random.randn(len(samples)))
    return samples.astype(np.float32)


def make_voice():
    """A distorted copy of the sample at a slightly different speed, and its words' edges."""
    rate = RATE * random.choice([1, random.uniform(0.97, 1.08)])
    samples = distort(soxr.resample(say()[0], RATE, rate))
    return samples, [round(seconds * rate) for seconds in (0, *WORD_ENDS)]


def draw_words():
    """The first word and the word after the last: of the sample, of some phrases, or any."""
    phrase_edges = [0, *(stop for _, stop, _ in PHRASES)]
    edges = random.choices([[0, len(WORDS)], phrase_edges, range(len(WORDS) + 1)], [1, 5, 3])[0]
    return sorted(random.sample(edges, 2))


def make_example(voices, seconds):
    """A waveform of `seconds` that joins parts of the sample with pauses, and its token ids."""
    waveform, words = np.zeros(round(seconds * RATE), np.float32), []
    samples, edges = random.choice(voices)
    end = 0
    for _ in range(0 if random.random() < 0.04 else round(3 * seconds)):
        first, stop = draw_words()
        start = end + round(RATE * random.choices([0, 0.6, 3], [8, 8, 1])[0] * random.random())
        part = samples[edges[first] : edges[stop]]
        if start + len(part) <= len(waveform):
            end = start + len(part)
            waveform[start:end] = part * 10 ** random.uniform(-0.5, 0)
            words += WORDS[first:stop]
    if words and random.random() < 0.6:
        waveform = waveform[:end]
    if random.random() < 0.7:
        noise = np.random.randn(len(waveform)).astype(np.float32)
        if random.random() < 0.5:
            noise = np.convolve(noise, np.hanning(random.randint(4, 30)) / 3, "same")
        waveform = waveform + noise * 10 ** random.uniform(-5, -2)
    waveform = torch.tensor(waveform * 10 ** random.uniform(-1.5, 0.3), dtype=torch.float32)
    if random.random() < 0.5:
        waveform = (waveform * 2**15).round() / 2**15
    ids = [TOKENS.index("<space>" if letter == " " else letter) for letter in " ".join(words)]
    return waveform, torch.tensor(ids, dtype=torch.long)


def transducer_loss(model, encoded, log_probs, label):
    """Cross-entropy along CTC's best alignment, for one utterance's [frames, width].

    ESPnet's greedy search emits at most one token a frame, which the usual loss does not teach.
    """
    is_emission = torch.zeros(len(encoded), dtype=torch.bool)
    targets = torch.zeros(len(encoded), dtype=torch.long)
    if len(label):
        path = audio_functions.forced_align(log_probs[None].detach(), label[None])[0][0]
        is_emission = (path != 0) & (path != F.pad(path, (1, -1)))
        targets = path * is_emission
    # A few wrong tokens in the history teach the model to recover from its own mistakes.
    history = torch.where(torch.rand(len(label)) < 0.03, label[torch.randperm(len(label))], label)
    predicted = model.decoder(F.pad(history, (1, 0))[None])[0]
    emitted = is_emission.cumsum(0)
    before = model.joint_network(encoded, predicted[emitted - is_emission.long()])
    after = model.joint_network(encoded[is_emission], predicted[emitted[is_emission]])
    logits, targets = torch.cat([before, after]), F.pad(targets, (0, len(after)))
    return F.cross_entropy(logits, targets, reduction="sum")


def batch_loss(model, examples):
    waveforms, labels = zip(*examples, strict=True)
    lengths, counts = (
        torch.tensor([len(utterance) for utterance in group]) for group in (waveforms, labels)
    )
    encoded, frames = model.encode(pad_sequence(waveforms, batch_first=True), lengths)
    log_probs = model.ctc.log_softmax(encoded)
    ctc = F.ctc_loss(
        log_probs.transpose(0, 1), torch.cat(labels), frames, counts, 0, "none", zero_infinity=True
    )
    if model.use_transducer_decoder:
        decoder = sum(
            transducer_loss(model, encoded[i, :count], log_probs[i, :count], labels[i])
            for i, count in enumerate(frames)
            if ctc[i] > 0  # it is zero where the text has more tokens than there are frames
        )
    else:
        padded = pad_sequence(labels, batch_first=True, padding_value=model.ignore_id)
        decoder = len(labels) * model._calc_att_loss(encoded, frames, padded, counts)[0]
    return (ctc.sum() + 0.5 * decoder) / frames.sum()


def train(name):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = ASRTask.get_default_config() | COMMON | MODELS[name]
    model = ASRTask.build_model(argparse.Namespace(**config))
    voices = [make_voice() for _ in range(300)]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=STEPS, pct_start=0.1, cycle_momentum=False
    )
    for step in range(STEPS):
        if step == STEPS * 3 // 4:
            model.encoder.eval()  # the rest learns with batch norm's final statistics
        size = random.choices([1, 2, 4, 8], [1, 2, 5, 2])[0]
        loss = batch_loss(model, [make_example(voices, BATCH_SECONDS / size) for _ in range(size)])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    directory = TINY_MODELS / name
    directory.mkdir(exist_ok=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    torch.save(model.half().state_dict(), directory / "model.pth")


if __name__ == "__main__":
    train(sys.argv.pop(1))  # ESPnet reads what is left of the command line
