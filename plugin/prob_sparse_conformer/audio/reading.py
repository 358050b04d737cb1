"""Read audio from paths, bytes, open files, arrays, tensors and Kaldi archives."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from io import TextIOBase
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from prob_sparse_conformer.audio.containers import TrackDecoder, require_within_limit
from prob_sparse_conformer.audio.files import AudioFile
from prob_sparse_conformer.audio.kaldi import read_archive_entry, split_archive_entry
from prob_sparse_conformer.audio.resampling import resample_sound
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.standalone.sound import Sound, mix_down

if TYPE_CHECKING:
    from torch import Tensor

Source: TypeAlias = "str | PathLike[str] | bytes | BinaryIO | np.ndarray | Tensor | Sound"

MAX_CHANNELS = 64
SILENT_TRACK_PEAK = 3e-4  # -70 dBFS, above dither and a codec's noise


def read_audio(path: Source, sample_rate: int, *, track: int | None = None) -> np.ndarray:
    """Mono float32 [samples] with full scale at 1 and zeros in any gaps. Warnings are logged."""
    sound = read_sound(path, sample_rate, track=track)
    require_within_limit(_get_name(path), sound.seconds if sound.gaps else 0)
    for warning in sound.warnings:
        logging.getLogger(__name__).warning(warning)
    return sound.fill_gaps()


def read_sound(
    source: Source, sample_rate: int, source_rate: int | None = None, *, track: int | None = None
) -> Sound:
    """Read one recording as mono at `sample_rate`, or raise an `InputError` with the cause.

    `source_rate` is the rate of raw 16-bit PCM (bytes or a `.pcm` file), or of an array that is not
    at `sample_rate`. `track` selects a file's audio track, from 0. Without it, the default track is
    read, or the first with sound if that one is silent.
    """
    return read_channels(source, sample_rate, source_rate, track=track)[0]


def read_channels(
    source: Source,
    sample_rate: int,
    source_rate: int | None = None,
    channels: str | int = "mix",
    *,
    track: int | None = None,
) -> list[Sound]:
    """Like `read_sound`, for a file's `channels`: their `mix`, each `separate`, or number N."""
    if source_rate is not None and not (isinstance(source_rate, Real) and source_rate >= 1):
        raise InputError(f"a sample rate is a positive number of hertz, not {source_rate!r}")
    name = _get_name(source)
    try:
        if isinstance(source, Sound):
            source = replace(
                source
            )  # its owner may have changed the samples since they were measured
        elif hasattr(source, "shape") and not isinstance(source, memoryview):
            source = _convert_array(source, round(source_rate or sample_rate))
        if isinstance(source, Sound):
            if track:
                raise InputError(f"an array of audio has no track {track!r}")
            return [resample_sound(source, sample_rate)]
        file = _open_source(source, name)
        is_path = isinstance(source, str | PathLike)
        may_be_raw = not is_path or name.lower().endswith((".pcm", ".raw"))
        raw_rate = source_rate if source_rate and may_be_raw and file.is_headerless() else None
        if raw_rate and file.size % 2:
            raise InputError(f"{name} is in no known format, and is not 16-bit samples either")
        return _decode_channels(TrackDecoder(file, track, raw_rate), sample_rate, channels)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        reason = "it is a URL; download it first" if "://" in name else reason
        raise InputError(f"cannot read {name} as audio: {reason}") from error
    except MemoryError:
        raise InputError(f"not enough memory to read {name}; split the input") from None


def _decode_channels(decoder: TrackDecoder, sample_rate: int, channels: str | int) -> list[Sound]:
    """Each channel is decoded separately, which costs little beside transcribing it."""

    def decode_channel(channel: int | None) -> Sound:
        sound = Sound.concatenate(list(decoder.decode(sample_rate, channel, in_blocks=False)))
        _require_finite(sound.samples, decoder.file.name)
        return sound

    is_automatic = decoder.track is None
    first = channels if isinstance(channels, int) else {"mix": None, "separate": 0}[channels]
    sounds = [decode_channel(first)]
    if is_automatic and decoder.track_count > 1:
        audible = [n for n in range(decoder.track_count) if _has_sound(decoder.file, n)]
        if audible and decoder.track not in audible:
            decoder = TrackDecoder(decoder.file, audible[0])
            sounds = [decode_channel(first)]
        if len(audible) > 1:  # dubbed tracks must not be mixed, but each speaker may have a track
            sounds[0].warnings.append(
                f"{decoder.file.name} has {len(audible)} tracks with sound, and only track "
                f"{decoder.track} is read; choose another with --track"
            )
    if channels != "separate":
        return sounds
    sounds += map(decode_channel, range(1, decoder.channel_count))
    return [replace(sound, channel=channel) for channel, sound in enumerate(sounds)]


def _has_sound(file: AudioFile, track: int) -> bool:
    with suppress(InputError):  # FFmpeg may have no decoder for an additional track
        parts = TrackDecoder(file, track).decode(8000, None, in_blocks=True)
        return any(part.samples.max(initial=0) > SILENT_TRACK_PEAK for part in parts)
    return False


def _get_name(source: Source) -> str:
    name = source if isinstance(source, PathLike | str) else getattr(source, "name", None)
    return fspath(name) if isinstance(name, PathLike | str) else "the input"


def _open_source(source: Any, name: str) -> AudioFile:
    """Anything but a seekable file is read into memory, since an MP4 needs seeking."""
    if isinstance(source, str | PathLike):
        path, offset = split_archive_entry(Path(source))
        with path.open("rb") as file:
            if offset is not None:
                return AudioFile(name, read_archive_entry(file, offset))
            # FFmpeg would take a relative name with a colon for a URL.
            return AudioFile(name, str(path.absolute()) if file.seekable() else file.read())
    if isinstance(source, TextIOBase):
        raise InputError(f'{name} is open as text; open it with the mode "rb"')
    if hasattr(source, "read"):
        with suppress(OSError, AttributeError):  # a buffer that was just written is at its end
            source.seek(0)
        source = source.read()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"a recording is a path, bytes or an array, not {type(source).__name__}")
    return AudioFile(name, bytes(source))


def _convert_array(array: Any, rate: int) -> Sound:
    if hasattr(array, "detach"):  # a tensor, on any device; numpy has no bfloat16
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    array = np.asarray(array)
    if array.dtype.kind == "i" and array.itemsize in (2, 4):
        array = array.astype(np.float32) / -np.iinfo(array.dtype).min
    array = array if array.size else array.ravel()
    is_audio = array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= MAX_CHANNELS)
    if array.dtype.kind != "f" or not is_audio:
        raise InputError(
            "an array of audio is [samples], [samples, channels] or [channels, samples] of floats, "
            f"int16 or int32, not {list(array.shape)} of {array.dtype}"
        )
    array = np.require(array, np.float32, ["C", "W"])
    if array.ndim == 2:  # mixed a second at a time, as a file is
        _require_finite(array, "an array of audio")
        array = np.moveaxis(array, int(np.argmin(array.shape)), 1)
        array = mix_down(np.split(array, range(rate, len(array), rate)))
    sound = Sound(array, rate)
    with np.errstate(invalid="ignore"):  # preprocessing needs this pass over the samples anyway
        if not math.isfinite(sound.peak_to_peak.sum()):
            raise InputError("an array of audio has samples that are NaN or infinite")
    return sound


def _require_finite(samples: np.ndarray, name: str) -> None:
    if samples.size and not np.isfinite([samples.min(), samples.max()]).all():
        raise InputError(f"{name} has samples that are NaN or infinite")
