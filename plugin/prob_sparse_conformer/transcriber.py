"""The Python API: load a model in one call, and transcribe with another."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from prob_sparse_conformer.audio import Sound, Source, read_sound
from prob_sparse_conformer.common.checks import require_choice, require_onnx
from prob_sparse_conformer.decoding import DECODERS
from prob_sparse_conformer.engine.scheduler import get_batch_seconds, map_overlapped
from prob_sparse_conformer.export.description import is_exported
from prob_sparse_conformer.models.hub import DEFAULT_MODEL, find_model
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.model import Model, SpeechModel
from prob_sparse_conformer.pipeline.recognizer import as_list
from prob_sparse_conformer.pipeline.transcription import GROUP_RECORDINGS, group_by_duration
from prob_sparse_conformer.standalone.vocabulary import Transcript

if TYPE_CHECKING:
    from prob_sparse_conformer.export.runtime import ExportedModel

FIRST_GPU_GROUP = 16  # recordings; a GPU is idle until its first group has been preprocessed


class Transcriber:
    """A loaded model, as `load` returns it. Any number of threads may use it at once."""

    def __init__(self, model: SpeechModel, decoder: str = "auto") -> None:
        self.model, self.recognizer = model, model.recognizer(decoder)
        # The first pass packs the weights. Threads that came at once would each pack a copy.
        self.transcribe(np.random.default_rng(0).uniform(-0.1, 0.1, self.sample_rate))

    @property
    def sample_rate(self) -> int:
        """The model's sample rate. Audio at any other is resampled."""
        return self.recognizer.sample_rate

    @overload
    def transcribe(  # type: ignore[overload-overlap]  # a str is a sequence too
        self,
        audio: Source,
        sample_rate: int | None = None,
        *,
        track: int | None = None,
        hotwords: Sequence[str] | None = None,
        hotword_weight: float | None = None,
    ) -> Transcript: ...

    @overload
    def transcribe(
        self,
        audio: Sequence[Source],
        sample_rate: int | None = None,
        *,
        track: int | None = None,
        hotwords: Sequence[str] | None = None,
        hotword_weight: float | None = None,
    ) -> list[Transcript]: ...

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        track: int | None = None,
        hotwords: Sequence[str] | None = None,
        hotword_weight: float | None = None,
    ) -> Any:
        """Return the transcript of a recording, or a list of them for a list or a tuple.

        Args:
            audio: the path or the bytes of an audio or video file, a file that is open in binary
                mode, or an array or a tensor of samples. [channels, samples] goes in a list.
            sample_rate: the rate of an array, if it is not the model's, or of raw 16-bit bytes.
            track: the sound track of a file, from 0. By default, as `read_sound` chooses it.
            hotwords: up to 20,000 phrases to boost in this call, and to write as they are listed.
            hotword_weight: the strength of the boost, from 0 to 10. The default is 1.

        Raises:
            InputError: a recording cannot be read. The message says why.
            OptionError: `hotwords` or `hotword_weight` is invalid.
        """
        recognizer = self.recognizer.with_hotwords(hotwords, hotword_weight)
        rates, sources, device = (self.sample_rate, sample_rate), as_list(audio), recognizer.device
        sounds = (("", read_sound(source, *rates, track=track)) for source in sources)

        def transcribe_group(group: list[tuple[str, Sound]]) -> list[Transcript]:
            results = recognizer.recognize([sound for _, sound in group])
            return list(map(recognizer.build_transcript, results))

        if len(sources) == 1:  # there is nothing to overlap
            transcripts = transcribe_group(list(sounds))
        else:  # a long list is never all in memory
            first_size = GROUP_RECORDINGS if device.type == "cpu" else FIRST_GPU_GROUP
            groups = group_by_duration(sounds, first_size, get_batch_seconds(device))
            transcripts = [x for xs in map_overlapped(transcribe_group, groups, device) for x in xs]
        return transcripts if isinstance(audio, list | tuple) else transcripts[0]


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    decoder: str = "auto",
    preset: str | None = None,
    **options: Any,
) -> Transcriber:
    """Load a model for transcribing.

    Args:
        model: a directory, a checkpoint or a hub id, as `prob-sparse transcribe --model` takes it.
            The default is Parakeet TDT v3, which is downloaded once.
        device: `cpu`, `cuda`, `cuda:1` and so on. `auto` is an NVIDIA GPU if there is one.
        decoder: `auto`, `ctc`, `transducer`, `paraformer` or `beam`.
        preset: `default`, `exact` or `paper`, in place of the model's own sparse options.
        **options: sparse options on top of those, such as `precision="fp32"`.

    Raises:
        ModelError: the model cannot be found or run, or has no such decoder.
        OptionError: an option is unknown, or has a value outside its range.

    Example:
        >>> load().transcribe("samples/synthetic.wav").text
        'The old man walked down to the river in the morning, and he was very glad to see ...'
    """
    require_choice("decoder", decoder, DECODERS)
    name = DEFAULT_MODEL if model is None else os.fspath(model)
    return Transcriber(load_runnable(name, preset, options, device), decoder)


def load_runnable(
    name: str, preset: str | None, settings: Mapping[str, Any], device: str
) -> "Model | ExportedModel":
    """Like a frozen `load_model`, but also accepts an exported directory."""
    if not is_exported(path := find_model(name)):
        return load_model(str(path), preset, settings, device, frozen=True)
    require_onnx("an exported directory")
    from prob_sparse_conformer.export.runtime import ExportedModel

    return ExportedModel(path, preset, settings, "cpu" if device == "auto" else device)
