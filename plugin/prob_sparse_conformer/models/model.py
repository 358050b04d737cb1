"""The interface of a model, the PyTorch model on our encoder, and the shared ways to build one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.common.checks import require_choice
from prob_sparse_conformer.decoding.base import Decoder, SentenceDecoder
from prob_sparse_conformer.decoding.beam import BeamDecoder, BeamSearch
from prob_sparse_conformer.decoding.ctc import CtcDecoder, PromptedDecoder
from prob_sparse_conformer.decoding.options import DEFAULT_OPTIONS, DecodingOptions
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer, TransducerDecoder
from prob_sparse_conformer.decoding.transducer_beam import TransducerBeamSearch
from prob_sparse_conformer.engine.encoder import Encoder
from prob_sparse_conformer.engine.heads import Head, Probe
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.modeling.subsampling import PromptInput
from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.standalone.vocabulary import Vocabulary


class SpeechModel(ABC):
    """What a PyTorch model and an exported one have in common, and all that recognising takes."""

    features: Features
    vocabulary: Vocabulary
    # What creates each decoder from the model, by its name for `--decoder`. `auto` is the first.
    decoders: dict[str, Callable[[Any], Decoder]]

    @property
    @abstractmethod
    def subsampling(self) -> int:
        """Frames of features from one encoder frame to the next."""

    @abstractmethod
    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Features [B, T, F] and lengths -> the encoder's output [B, L, D] and lengths."""

    @property
    @abstractmethod
    def fills_gaps(self) -> bool:
        """True for a TDT, unless it runs as `exact`, whose text is to be that of its source."""

    @property
    def languages(self) -> tuple[str, ...]:
        """What `with_language` takes. Most models have no such input."""
        return ()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def runs_on_cpu_kernels(self) -> bool:
        """Whether the features, encoder and greedy search leave PyTorch only small operations."""
        return False

    @property
    def frame_seconds(self) -> float:
        return self.subsampling * self.features.hop / self.features.sample_rate

    def recognizer(
        self, decoder: str = "auto", options: DecodingOptions = DEFAULT_OPTIONS
    ) -> Recognizer:
        """It shares this model's encoder, so it follows later changes to the encoder's options."""
        if not self.decoders:
            raise ModelError("this model has no head or decoder that we can run")
        name = next(iter(self.decoders)) if decoder == "auto" else decoder
        if name not in self.decoders:
            raise ModelError(f"this model has no {name} decoder; it has {', '.join(self.decoders)}")
        instance = self.decoders[name](self)
        instance.validate(options)
        stages = self.features, self.encode, instance, self.vocabulary
        keeps_team = self.runs_on_cpu_kernels and not isinstance(instance, SentenceDecoder)
        return Recognizer(
            *stages, self.frame_seconds, self.fills_gaps, options, self.device, keeps_team
        )


@dataclass
class Model(SpeechModel):
    directory: ModelDirectory
    network: nn.ModuleDict  # every part that has weights, under the checkpoint's names
    features: Features
    vocabulary: Vocabulary
    encoder: Encoder
    decoders: dict[str, Callable[[Any], Decoder]] = field(default_factory=dict)
    # The layers that run in the encoder's precision, by the name of their greedy decoder.
    heads: dict[str, Any] = field(default_factory=dict)
    sentence_ends: tuple[int, int] | None = None  # an attention decoder's start and end symbols
    # The settings, such as "frontend: s3prl", whose parts only the toolkit can build and run.
    toolkit_parts: list[str] = field(default_factory=list)
    # For the searches that ESPnet builds on demand. By then the checkpoint may have been replaced.
    head_weights: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    prompts: dict[str, PromptInput] = field(default_factory=dict)  # SenseVoice's, by language
    language: str = "auto"
    _packed_heads: dict[str, Head] = field(default_factory=dict, init=False, repr=False)

    @property
    def ctc(self) -> nn.Module | None:
        return self.heads.get("ctc")

    @property
    def transducer(self) -> RecurrentTransducer | None:
        return self.heads.get("transducer")

    @property
    def subsampling(self) -> int:
        postencoder = getattr(self.network, "postencoder", None)
        return self.encoder.subsampling * getattr(postencoder, "length_adaptor_ratio", 1)

    @property
    def fills_gaps(self) -> bool:
        return bool(self.directory.durations) and not self.encoder.options.is_exact

    @property
    def runs_on_cpu_kernels(self) -> bool:
        is_int8 = getattr(self.encoder, "precision", None) == "int8"  # a stock encoder has none
        return is_int8 and self.device.type == "cpu" and not self.toolkit_parts

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(self.prompts)

    def with_language(self, language: str) -> "Model":
        """A model that is told the language. It shares this one's weights and packed layers."""
        require_choice("language", language, self.languages)
        model = copy(self)
        model.language = language
        return model

    def add_prompt(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """An utterance that has no frames gets no prompt."""
        if (prompt := self.prompts.get(self.language)) is None:
            return features, lengths
        return prompt(features), prompt.output_length(lengths) * (lengths > 0)

    @property
    def device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    def to(self, device: torch.device) -> "Model":
        """Move all but the features, which not every frontend can compute on a GPU."""
        for name, part in self.network.items():
            if name not in ("frontend", "normalize", "preencoder"):
                part.to(device)
        return self

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        weight = next(self.encoder.parameters())
        ctc = getattr(self.network, "ctc", None)  # a self-conditioned encoder consults it
        features, lengths = self.add_prompt(features.to(weight), lengths)
        encoded, *_ = self.encoder(features, lengths, ctc=ctc)
        # The encoder's own are on its device, and reading them would wait for it.
        lengths = self.encoder.embed.output_length(lengths).clamp(min=0)
        return self.apply_postencoder(
            encoded[0] if isinstance(encoded, tuple) else encoded, lengths
        )

    def apply_postencoder(self, encoded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Run any post-encoder, on each utterance alone, since it need not mask its padding."""
        if "postencoder" not in self.network:
            return encoded, lengths
        postencoder: Any = self.network["postencoder"]
        min_length, rows = self.subsampling // self.encoder.subsampling, []
        for row, length in zip(encoded, lengths, strict=True):
            if length < min_length:
                rows.append(row.new_zeros(0, postencoder.output_size()))
            else:
                rows.append(postencoder(row[None, :length], length[None])[0][0])
        return pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))

    def require_convertible(self, command: str) -> None:
        """`convert` and `export` must restate every part, so they take only those that we know."""
        obstacles = [f"`{setting}`" for setting in self.toolkit_parts]
        if command == "convert" and (self.prompts or "paraformer" in self.heads):
            obstacles.append("a prompt" if self.prompts else "a Paraformer's decoder")
        if not self.heads:
            obstacles.append("neither a CTC head nor a transducer")
        if obstacles:
            raise ModelError(
                f"{command} takes a model of log-mel or filterbank features, the encoder, and a "
                f"CTC head or a transducer. This one has {' and '.join(obstacles)}; "
                "run it with transcribe, or in its toolkit"
            )

    def get_head(self, name: str, probe: Probe | None = None) -> Head:
        """One for all recognizers, so that the layers are packed once."""
        if name not in self._packed_heads:
            self._packed_heads[name] = Head(self.heads[name], self.encoder, probe)
        return self._packed_heads[name]

    def create_greedy_decoder(self) -> Decoder | None:
        return next(
            (self.decoders[name](self) for name in self.heads if name != "paraformer"), None
        )

    def add_ctc(self, layer: nn.Module) -> None:
        self.heads["ctc"], self.decoders["ctc"] = layer, _create_ctc_decoder

    def add_transducer(self, embed: nn.Embedding, layers: nn.ModuleList, joint: nn.Module) -> None:
        self.heads["transducer"] = RecurrentTransducer(embed, layers, joint)
        self.decoders["transducer"] = _create_transducer_decoder

    def add_beam_search(self, create: "Callable[[Model, DecodingOptions], BeamSearch]") -> None:
        self.decoders["beam"] = partial(_create_beam_decoder, create)


def _create_ctc_decoder(model: Model) -> Decoder:
    decoder = CtcDecoder(model.get_head("ctc").get_inference_module, model.vocabulary.blank)
    prompt_frames = model.encoder.config.prompt_frames if model.prompts else 0
    return PromptedDecoder(decoder, prompt_frames) if prompt_frames else decoder


def _create_transducer_decoder(model: Model) -> Decoder:
    head = model.get_head("transducer")
    return TransducerDecoder(
        head.get_inference_module, model.vocabulary.blank, model.directory.durations
    )


def _create_beam_decoder(create_search: Callable[..., BeamSearch], model: Model) -> Decoder:
    special = {model.vocabulary.blank, *model.vocabulary.special}
    return BeamDecoder(partial(create_search, model), model.create_greedy_decoder(), special)


def create_transducer_search(model: Model, options: DecodingOptions) -> BeamSearch:
    blank, size = model.vocabulary.blank, min(options.beam_size, len(model.vocabulary.pieces) - 1)
    return model.get_head("transducer").create_search(
        TransducerBeamSearch, blank=blank, beam_size=size, score_hook=options.score_hook
    )


def create_model(directory: ModelDirectory, features: Features, vocabulary: Vocabulary) -> Model:
    """A model with its encoder, and as yet no heads and no weights."""
    conf = directory.get_section("encoder_conf") | asdict(directory.options)
    encoder = directory.encoder_spec.import_class()(features.size, **conf)
    if conf.get("interctc_use_conditioning"):
        encoder.conditioning_layer = nn.Linear(len(vocabulary.pieces), encoder.output_size())
    network = nn.ModuleDict({"encoder": encoder})
    if isinstance(features.normalize, nn.Module):
        network["normalize"] = features.normalize
    if isinstance(features.preencoder, nn.Module):
        network["preencoder"] = features.preencoder
    return Model(directory, network, features, vocabulary, encoder)
