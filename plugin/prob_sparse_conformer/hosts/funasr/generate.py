"""`generate` for an `AutoModel` that has our encoder.

FunASR passes every keyword to every model, and each reads those that it knows. So do we.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from prob_sparse_conformer.attention.options import OPTION_NAMES
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.common.checks import require_onnx
from prob_sparse_conformer.decoding import DECODERS
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.hosts.funasr.batches import (
    SEGMENT_TOKENS,
    SEGMENT_WARNINGS,
    Results,
    emit_result,
    list_inputs,
    read_batch,
)
from prob_sparse_conformer.hosts.funasr.single_pass import run_inference
from prob_sparse_conformer.hosts.funasr.stock_models import StockInference, is_supported
from prob_sparse_conformer.models.registry import MODEL_NAME
from prob_sparse_conformer.standalone.preprocessing import PreprocessedAudio, preprocess_audio
from prob_sparse_conformer.standalone.text import tidy_spaces


def bind_methods(auto: Any, request: Mapping[str, Any]) -> None:
    """Bind our methods to `auto`, whose model is ours. `request` is what built it."""
    auto.export = partial(_export, auto)
    if not _is_converted(auto):
        keeps_dither = "dither" in request.get("frontend_conf", {})
        if not is_supported(auto.model):
            auto.model.inference = partial(run_inference, auto.model, keeps_dither)
            return
        auto.model.inference = StockInference(auto.model, keeps_dither)
    auto.generate = partial(generate, auto)


def generate(auto: Any, input: Any, *args: Any, **options: Any) -> Results:
    """FunASR's `generate`, on recordings that our reader reads."""
    _reject_misplaced_options(auto, options)
    defaults = dict(auto.kwargs)
    try:
        settings = defaults | options
        if settings.get("data_type") not in (None, "sound"):
            return type(auto).generate(auto, input, *args, **options)
        inputs = list_inputs(input, settings)
        options.pop("key", None)
        if auto.vad_model is None:
            return type(auto).generate(auto, inputs, *args, **options)
        # One at a time, since older FunASR returns no result for a recording with no words.
        return [
            _generate_with_vad(auto, key, sound, settings.get("output_dir"), args, options)
            for key, sound in read_batch(inputs, [""] * len(inputs), settings)
        ]
    finally:
        auto.kwargs = defaults  # FunASR leaves a call's options there, and 1.2 reuses them


def _is_converted(auto: Any) -> bool:
    return auto.kwargs.get("model") == MODEL_NAME


def _reject_misplaced_options(auto: Any, options: Mapping[str, Any]) -> None:
    """Only this plugin's own options are checked, where they would have no effect."""
    if misplaced := [name for name in OPTION_NAMES if name in options]:
        raise OptionError(f"generate ignores {', '.join(misplaced)}; set that in encoder_conf")
    if options.get("decoder") in DECODERS and not _is_converted(auto):
        raise OptionError("decoder needs a converted model; run `prob-sparse convert --to funasr`")


def _generate_with_vad(
    auto: Any,
    key: str,
    sound: Sound,
    output_directory: object,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The VAD model gets the preprocessed samples too, or it would drop a quiet speaker."""
    audio, warnings = preprocess_audio(sound), list(sound.warnings)
    result: dict[str, Any] = {"key": key, "text": "", "timestamp": []}  # FunASR's, for no speech
    if audio.samples.size:
        # FunASR discards a recording if any segment has several results.
        overrides: dict[str, Any] = {"fs": sound.sample_rate, "nbest": 1, "output_dir": None}
        overrides[SEGMENT_WARNINGS] = warnings
        results = type(auto).generate(auto, audio.samples, *args, **{**options, **overrides})
        result = next(iter(results), result) | {"key": key}
    if _is_converted(auto):
        result = {"token": []} | result | {"text": tidy_spaces(result["text"])}
    for span in (result, *result.get("sentence_info", [])):
        if "timestamp" in span:
            span["timestamp"] = [_restore_times(audio, pair) for pair in span["timestamp"]]
        if "start" in span:
            span["start"], span["end"] = _restore_times(audio, [span["start"], span["end"]])
    tokens = result.pop(SEGMENT_TOKENS, [])
    return emit_result(auto.model, result, tokens, warnings, {"output_dir": output_directory})


def _restore_times(audio: PreprocessedAudio, milliseconds: list[int]) -> list[int]:
    """From times in the preprocessed samples to times in the original recording."""
    offsets = audio.get_time_offsets([time / 1000 for time in milliseconds]).tolist()
    return [time + round(1000 * offset) for time, offset in zip(milliseconds, offsets, strict=True)]


def _export(auto: Any, input: Any = None, **options: Any) -> str:
    require_onnx("export")
    from prob_sparse_conformer.hosts.funasr.export import export

    return export(auto, **options)
