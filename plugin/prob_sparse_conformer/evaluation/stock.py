"""The unpatched toolkit as a recognizer: its own frontend, encoder, search and language model.

Only the weights are loaded by us, since the toolkits skip missing ones and may unpickle anything.
"""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prob_sparse_conformer.attention.options import split_options
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.conversion.espnet import DEFAULTS as ESPNET_DEFAULTS
from prob_sparse_conformer.conversion.files import write_statistics
from prob_sparse_conformer.decoding.options import BEAM_SIZE
from prob_sparse_conformer.engine.drop_in import get_attention
from prob_sparse_conformer.errors import InputError, OptionError
from prob_sparse_conformer.models.espnet_parts import BIG_BLANKS, SEARCH_OPTIONS
from prob_sparse_conformer.models.load import import_quietly
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import MODEL_NAME
from prob_sparse_conformer.models.weights import load_weights
from prob_sparse_conformer.standalone.vocabulary import Transcript
from prob_sparse_conformer.storage.records import write_yaml

MAX_FRAMES = 2000  # the stock encoder keeps every layer's attention, which is gigabytes by then
MIN_SECONDS = 0.15  # the toolkits raise an error for shorter audio


class StockRecognizer(ABC):
    """Has the methods of `Recognizer` that an evaluation calls, and takes one utterance a call."""

    network: Any

    def __init__(self, model: Model, decoder: str, options: Mapping[str, Any]) -> None:
        self.model, self.decoder, self.sample_rate = model, decoder, model.features.sample_rate
        self.device = next(model.encoder.parameters()).device
        conf = split_options(model.directory.get_section("encoder_conf"))[1]
        conf.pop("training_graphs", None)
        conf = model.directory.encoder_spec.with_stock_attention(conf)
        options = {"beam_size": BEAM_SIZE if decoder == "beam" else 1, **options}
        config = {**model.directory.config, "encoder_conf": conf}
        with tempfile.TemporaryDirectory() as scratch:
            if config.get("normalize") in ("global_mvn", "GlobalMVN"):  # its file may have moved
                path = Path(scratch, write_statistics(model, Path(scratch)))
                config["normalize_conf"] = model.directory.get_section("normalize_conf")
                config["normalize_conf"]["stats_file"] = str(path)
            self._build(config, options, Path(scratch))
        load_weights(self.network, model.directory.weights_path)
        self.network.to(self.device).eval()

    @abstractmethod
    def _build(self, config: dict[str, Any], options: dict[str, Any], scratch: Path) -> None:
        """Set `network` from the model's `config` and the `options` of a decode config."""

    @abstractmethod
    def _encode(self, speech: Tensor, lengths: Tensor) -> Any:
        """Samples [1, N] -> the toolkit's encoder output [1, frames, width]."""

    @abstractmethod
    def _search(self, samples: np.ndarray) -> str:
        """Run the toolkit's own call from samples to text."""

    @torch.no_grad()
    def transcribe(self, sounds: Sequence[Sound]) -> list[Transcript]:
        texts = [self._decode(s.samples) if self._has_frames(s.samples) else "" for s in sounds]
        clear_attention_weights(self.network.encoder)
        return [Transcript(text, []) for text in texts]

    @torch.no_grad()
    def encode(self, waveforms: Sequence[np.ndarray]) -> list[Tensor]:
        outputs = []
        for samples in filter(self._has_frames, waveforms):
            output = self._encode(torch.tensor(samples)[None], torch.tensor([len(samples)]))
            outputs.append((output[0] if isinstance(output, tuple) else output)[0])
            clear_attention_weights(self.network.encoder)
        return outputs

    def _decode(self, samples: np.ndarray) -> str:
        if (peak := self.model.features.peak) and samples.any():  # the job of ESPnet's data loader
            samples = samples * (peak / np.abs(samples).max())
        if self.decoder != "ctc":
            return self._search(samples)
        # `Speech2Text` has no greedy CTC search, and `AutoModel` has one only for some models.
        head = getattr(self.network, "ctc_lin", None) or self.network.ctc.ctc_lo
        return self._detokenize(
            head(self.encode([samples])[0]).argmax(-1).unique_consecutive().tolist()
        )

    def _detokenize(self, ids: Sequence[int]) -> str:
        vocabulary = self.model.vocabulary
        special_ids = {vocabulary.blank, *vocabulary.special}
        return vocabulary.join([vocabulary.pieces[i] for i in ids if i not in special_ids])

    def _has_frames(self, samples: np.ndarray) -> bool:
        if (seconds := len(samples) / self.sample_rate) > MAX_FRAMES * self.model.frame_seconds:
            raise InputError(f"it is over {MAX_FRAMES} encoder frames, too long for --stock")
        return seconds >= MIN_SECONDS


class StockEspnet(StockRecognizer):
    def _build(self, config: dict[str, Any], options: dict[str, Any], scratch: Path) -> None:
        from espnet2.bin.asr_inference import Speech2Text

        source, conf = self.model.directory, self.model.directory.get_section("model_conf")
        if conf.get(BIG_BLANKS):
            options.setdefault("transducer_conf", {"search_type": "mbg"})
        if self.decoder == "ctc" or not config.get("decoder"):
            config |= {"decoder": None, "model": "espnet"}
            conf["ctc_weight"] = 1.0
        if conf.get("ctc_weight") in (0, 1):  # the model has one head
            options.setdefault("ctc_weight", float(conf["ctc_weight"]))
        config = ESPNET_DEFAULTS | config | dict.fromkeys(("init", "specaug", "use_adapter"))
        config |= {
            "encoder": source.encoder_spec.stock_name,
            "model_conf": conf | {"report_cer": False, "report_wer": False},
            "ctc_conf": {},
            "token_list": list(self.model.vocabulary.pieces),
            "token_type": None,  # then it gives tokens, and needs no tokenizer's files
        }
        write_yaml(config, path := scratch / "config.yaml")
        options = {name: options[name] for name in SEARCH_OPTIONS if options.get(name) is not None}
        self.speech2text = Speech2Text(path, device=str(self.device), **options)
        self.network = self.speech2text.asr_model

    def _encode(self, speech: Tensor, lengths: Tensor) -> Any:
        return self.network.encode(speech.to(self.device), lengths.to(self.device))[0]

    def _search(self, samples: np.ndarray) -> str:
        results = self.speech2text(samples)
        results = results[0] if isinstance(results, tuple) else results  # with intermediate CTC
        return self._detokenize(results[0][2] if results else [])


class StockFunasr(StockRecognizer):
    def _build(self, config: dict[str, Any], options: dict[str, Any], scratch: Path) -> None:
        source = self.model.directory
        if config["model"] == MODEL_NAME:
            raise OptionError("--stock: FunASR cannot run a converted model; name its source")
        frontend: dict[str, Any] = source.get_section("frontend_conf") | {"dither": 0.0}
        if frontend.get("cmvn_file"):
            frontend["cmvn_file"] = str(source.find_file(frontend["cmvn_file"]))
        tokenizer: dict[str, Any] = {"token_list": list(self.model.vocabulary.pieces)}
        tokenizer["unk_symbol"] = tokenizer["token_list"][0]
        if source.has_bpe_model:
            tokenizer["bpemodel"] = str(source.bpe_model)
        config |= {
            "encoder": source.encoder_spec.stock_class,
            "model_conf": source.get_section("model_conf"),  # with this key, no hub is asked
            "frontend_conf": frontend,
            "tokenizer_conf": tokenizer,
            "batch_size": 1,  # above 1, the search is greedy CTC
            "device": str(self.device),
            "ncpu": torch.get_num_threads(),
        }
        # A saved config also has its run's paths, and may name code or other models to download.
        unused = ("_model", "remote_code", "init_param", "output_dir", "fp16", "bf16")
        config |= {name: None for name in config if name.endswith(unused)}
        if "decoder" not in self.model.network:
            config["decoder"] = None
        config |= {"disable_update": True, "disable_pbar": True, "log_level": "WARNING"}
        self.auto_model = import_quietly("funasr").AutoModel(**config | options)
        self.network = self.auto_model.model
        logging.root.setLevel(logging.WARNING)  # it would log every search

    def _encode(self, speech: Tensor, lengths: Tensor) -> Any:
        features, lengths = self.auto_model.kwargs["frontend"](speech, lengths)
        inputs = self.model.add_prompt(features.to(self.device), lengths.to(self.device))
        return (self.network.encoder if self.model.prompts else self.network.encode)(*inputs)[0]

    def _search(self, samples: np.ndarray) -> str:
        results = self.auto_model.generate(samples, fs=self.sample_rate)
        result: Any = results[0] if results else {"text": ""}
        return self.model.vocabulary.join(result["token"]) if "token" in result else result["text"]


def build_stock_recognizer(
    model: Model, decoder: str, options: Mapping[str, Any]
) -> StockRecognizer:
    """`decoder` is a `--decoder` other than `auto`, and `options` are those of a decode config."""
    classes: dict[str, Any] = {"espnet": StockEspnet, "funasr": StockFunasr}
    if model.directory.toolkit not in classes:
        raise OptionError("--stock needs an ESPnet or FunASR model")
    try:
        return classes[model.directory.toolkit](model, decoder, options)
    except (TypeError, ValueError, AttributeError) as error:
        raise OptionError(f"--stock: the toolkit cannot run this model: {error}") from error


def clear_attention_weights(module: Any) -> None:
    """Free the attention weights that a stock encoder, or one attention module, has kept."""
    attentions = [get_attention(block) for block in getattr(module, "encoders", [])]
    for attention in attentions or [module]:
        vars(attention).pop("attn", None)
