"""Results as lines of text, JSON rows or subtitles."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from prob_sparse_conformer.pipeline.cue_timing import DEFAULT_STYLE, SubtitleStyle
from prob_sparse_conformer.pipeline.sentences import find_sentence_ends
from prob_sparse_conformer.pipeline.subtitles import format_subtitles
from prob_sparse_conformer.pipeline.transcription import Failure, Success
from prob_sparse_conformer.standalone.rows import TIME_DIGITS, format_error_row, format_row
from prob_sparse_conformer.standalone.text import tidy_spaces
from prob_sparse_conformer.standalone.vocabulary import Transcript, Word

TURN_PAUSE_SECONDS = 1.0  # after a longer pause, or a sentence, the other side may have its turn


def render_results(
    results: Sequence[Success],
    form: str,
    with_key: bool = False,
    style: SubtitleStyle = DEFAULT_STYLE,
) -> str:
    """One recording in a `--format`. Several `results` are its channels, or its live parts."""
    if form == "jsonl":
        return "".join(f"{format_json_row(result)}\n" for result in results)
    results = list(map(_round_times, results))
    if form in ("srt", "vtt"):
        if len(results) > 1 and results[0].channel is None:
            joined = Transcript.joined([result.transcript for result in results])
            results = [replace(results[-1], transcript=joined)]
        return format_subtitles(results, style, is_vtt=form == "vtt")
    # Tabs and line breaks in the key are escaped.
    key = re.sub(r"[^\S ]", lambda match: ascii(match[0])[1:-1], results[0].key)
    is_mixed = results[0].channel is None
    lines = [result.transcript.text for result in results] if is_mixed else _format_turns(results)
    return "".join(f"{key}\t{line}\n" if with_key else f"{line}\n" for line in lines or [""])


def format_json_row(result: Success | Failure) -> str:
    if isinstance(result, Failure):
        return format_error_row(result.key, result.error)
    return format_row(result.key, result.transcript, result.seconds, result.channel)


def _round_times(result: Success) -> Success:
    """As a JSON row has them, so that `render` breaks the same lines as `transcribe`."""
    words = [
        Word(word.text, round(word.start, TIME_DIGITS), round(word.end, TIME_DIGITS))
        for word in result.transcript.words
    ]
    transcript = replace(result.transcript, words=words)
    return replace(result, transcript=transcript, seconds=round(result.seconds, TIME_DIGITS))


def _format_turns(results: Sequence[Success]) -> list[str]:
    """A line for each turn of a conversation. An interruption never splits a sentence."""
    spoken = sorted(sentence for result in results for sentence in _split_sentences(result))
    return [
        tidy_spaces(" ".join([f"[{channel}]", *(text for _, _, text in turn)]))
        for channel, turn in groupby(spoken, key=lambda sentence: sentence[1])
    ]


def _split_sentences(result: Success) -> Iterator[tuple[float, int | None, str]]:
    """The start, the channel and the text of each."""
    for part in split_sentences(result.transcript):
        yield part.words[0].start, result.channel, part.text


def split_sentences(transcript: Transcript) -> list[Transcript]:
    """A long pause ends a sentence too, since not every model writes punctuation."""
    words = transcript.words
    sentence_ends = find_sentence_ends([word.text for word in words])
    ends = [
        index + 1
        for index, (before, after) in enumerate(pairwise(words))
        if sentence_ends[index] or after.start - before.end > TURN_PAUSE_SECONDS
    ]
    return [part for part in transcript.split(ends) if part.words]
