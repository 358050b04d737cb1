"""What FFmpeg and sox write, and the ffmpeg command decodes, is read whole with no warning."""

import subprocess

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.audio import read_sound
from speech import RATE, SAMPLE

pytestmark = pytest.mark.slow  # needs the ffmpeg and sox commands

CODECS = {  # by muxer
    "adts": ["aac"],
    "ac3": ["ac3"],
    "aiff": ["pcm_s16be", "pcm_s24be"],
    "asf": ["wmav2"],
    "au": ["pcm_mulaw", "pcm_s16be"],
    "avi": ["mp3", "pcm_s16le"],
    "caf": ["pcm_s16le", "pcm_alaw", "alac"],
    "flac": ["flac"],
    "flv": ["aac", "mp3"],
    "matroska": ["aac", "flac", "libopus", "libvorbis", "pcm_s16le"],
    "mp3": ["mp3", "mp3 -q:a 5"],
    "mp4": ["aac", "mp3", "alac"],
    "mpeg": ["mp2"],
    "mpegts": ["aac", "mp2", "ac3"],
    "ogg": ["libvorbis", "libopus", "flac"],
    "w64": ["pcm_s24le"],
    "wav": ["pcm_s16le", "pcm_s24le", "pcm_mulaw", "adpcm_ms", "adpcm_ima_wav", "mp3"],
    "wv": ["wavpack"],
}
VIDEO_MUXERS = {"asf", "avi", "flv", "matroska", "mp4", "mpeg", "mpegts"}
PICTURE_MUXERS = {"aiff": "-write_id3v2 1", "flac": "", "mp3": "", "mp4": ""}
CUTS = ["", "-ss 1.3", "-t 2.7", "-ss 2.1 -t 60", "-output_ts_offset 40000", "first", "last"]
SOX_FORMATS = [
    *[f"wav -e {name}" for name in ("mu-law", "a-law", "ima-adpcm", "ms-adpcm", "gsm-full-rate")],
    *["wav -b 8", "wav -b 24", "wav -e float", "aiff", "aifc", "au", "sph", "flac", "ogg"],
]


def run_command(command, *arguments, **options):
    arguments = [*command.split(), *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, stdin=subprocess.DEVNULL, **options)


def write_with_ffmpeg(directory, muxer, codec, rate, channels, extra, cut, is_piped):
    """Encode the sample, then copy a part of it. Return None if FFmpeg refuses the combination."""
    inputs, options = f"-i {SAMPLE}", "-metadata title=Größe"
    if extra == "video" and muxer in VIDEO_MUXERS:
        inputs += " -f lavfi -i testsrc=size=32x32:rate=25:duration=7"
        options += f" -g 12 -c:v {'flv' if muxer == 'flv' else 'mpeg4'}"
    elif extra == "picture" and muxer in PICTURE_MUXERS:
        inputs += " -f lavfi -i testsrc=size=320x320:rate=1:duration=1 -map 0 -map 1"
        options += f" -c:v png -disposition:v attached_pic {PICTURE_MUXERS[muxer]}"
    encode = f"{inputs} -c:a {codec} -ar {rate} -ac {channels} {options} -f {muxer} whole"
    copy = f"-i whole -map 0 -c copy {cut} -f {muxer} {'-' if is_piped else 'part1'}"
    if cut in ("first", "last"):
        copy = f"-i whole -map 0 -c copy -f segment -segment_format {muxer} -segment_times 3 part%d"
    for step in (encode, copy):
        result = run_command(f"ffmpeg -y -v error {step}", cwd=directory)
        if result.returncode:
            return None
    path = directory / ("part0" if cut == "first" else "part1")
    if result.stdout:
        path.write_bytes(result.stdout)
    return path if path.exists() else None


def write_with_sox(directory, sox_format, rate, channels, is_piped):
    """The `silence` effect leaves sox unable to know the length in advance."""
    target = f"-r {rate} -c {channels} -t {sox_format} {'-' if is_piped else 'sox'}"
    result = run_command(f"sox -R {SAMPLE} {target} silence 1 0.01 0.1%", cwd=directory, check=True)
    if is_piped:
        (directory / "sox").write_bytes(result.stdout)
    return directory / "sox"


def assert_matches_ffmpeg(path):
    result = run_command(f"ffmpeg -v error -i {path} -vn -ac 1 -ar {RATE} -f f32le -")
    assume(result.stdout and not result.stderr)
    expected = np.frombuffer(result.stdout, np.float32)
    for source in (path, path.read_bytes()):
        sound = read_sound(source, RATE)
        assert sound.warnings == []
        assert len(sound.samples) == pytest.approx(len(expected), abs=0.15 * RATE)
        # Only the start may be late. FFmpeg applies an offset to an Ogg file from its second page.
        assert [seconds for index, seconds in sound.gaps if index and seconds < 40000] == []


RATES, CHANNELS = st.sampled_from([8000, 22050, 44100, 48000]), st.sampled_from([1, 2])


@settings(max_examples=30)
@given(
    st.sampled_from([(muxer, codec) for muxer in CODECS for codec in CODECS[muxer]]),
    RATES,
    CHANNELS,
    st.sampled_from(["", "picture", "video"]),
    st.sampled_from(CUTS),
    st.booleans(),
)
def test_output_of_ffmpeg(tmp_path_factory, encoding, rate, channels, extra, cut, is_piped):
    directory = tmp_path_factory.mktemp("ffmpeg")
    path = write_with_ffmpeg(directory, *encoding, rate, channels, extra, cut, is_piped)
    assume(path)
    assert_matches_ffmpeg(path)


@pytest.mark.parametrize("output", ["a.mkv", "a.mp4", "a.ogv", "a.wmv", "-muxrate 2M a.ts"])
def test_pause_in_the_audio_of_a_video(tmp_path, output):
    inputs = f"-i {SAMPLE} -f lavfi -i testsrc=size=32x32:rate=25:duration=7"
    pause = r"-af aselect=not(between(t\,2\,4))"
    run_command(f"ffmpeg {inputs} {pause} {output}", cwd=tmp_path, check=True)
    sound = read_sound(tmp_path / output.split()[-1], RATE)
    assert sound.warnings == []
    assert max(seconds for _, seconds in sound.gaps) == pytest.approx(2, abs=0.3)


@settings(max_examples=15)
@given(st.sampled_from(SOX_FORMATS), RATES, CHANNELS, st.booleans())
def test_output_of_sox(tmp_path_factory, sox_format, rate, channels, is_piped):
    directory = tmp_path_factory.mktemp("sox")
    assert_matches_ffmpeg(write_with_sox(directory, sox_format, rate, channels, is_piped))
