"""The scheduler runs on the test's own thread, so the order of its work is deterministic."""

from dataclasses import replace
from io import BytesIO

import pytest

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.server import scheduler as scheduler_module
from prob_sparse_conformer.server.admission import estimate_duration
from prob_sparse_conformer.server.protocol import CallOptions
from prob_sparse_conformer.server.scheduler import Job, Scheduler
from serve_cases import encode_audio, make_wav
from speech import SAMPLE, say

SHORT, LONG = SAMPLE.read_bytes(), make_wav(100)


class Harness:
    """Records the encoder's batch sizes, and each job's events in their order."""

    def __init__(self, recognizer):
        self.scheduler, self.events, self.batch_sizes = Scheduler(max_seconds=200), [], []
        self.on_encode = lambda features: None

        def encode(features, lengths):
            self.batch_sizes.append(len(lengths))
            self.on_encode(features)
            return recognizer.encoder(features, lengths)

        self.recognizer = replace(recognizer, encoder=encode)

    def submit_audio(self, name, audio, seconds=None, is_streamed=False, **options):
        seconds = estimate_duration(BytesIO(audio), 200) if seconds is None else seconds
        arguments = BytesIO(audio), seconds, CallOptions(**options), is_streamed
        job = Job(*arguments, lambda event: self.events.append((name, event)))
        self.scheduler.submit_job(job)
        return job

    def run_jobs(self, **by_language):
        """Return each job's transcript or error status, in order of completion."""
        recognizers = {None: self.recognizer, **by_language}
        self.scheduler.run_jobs(recognizers, lambda: bool(self.scheduler.queue))
        return {
            name: event.transcript if isinstance(event, Success) else event.status_code
            for name, event in self.events
            if not isinstance(event, str)
        }


@pytest.fixture
def harness(transcriber):
    return Harness(transcriber.recognizer)


def test_queued_jobs_share_a_batch_and_get_the_result_of_running_alone(harness, transcriber):
    files = [make_wav(2, seed) for seed in range(5)]
    for index, file in enumerate(files):
        harness.submit_audio(index, file)
    assert harness.run_jobs() == dict(enumerate(map(transcriber.transcribe, files)))
    assert harness.batch_sizes == [5]


def test_hotwords_apply_only_to_their_own_job(harness, transcriber):
    harness.submit_audio("before", SHORT)
    harness.submit_audio("boosted", SHORT, hotwords=("River",))
    harness.submit_audio("after", SHORT)
    results = harness.run_jobs()
    assert results["before"] == results["after"] == transcriber.transcribe(SHORT)
    assert results["boosted"] == transcriber.transcribe(SHORT, hotwords=["River"])
    assert results["boosted"] != results["before"]


def test_language_selects_its_recognizer(harness, transcriber):
    for language in (None, "en", "fr"):
        harness.submit_audio(language, SHORT, language=language)
    results = harness.run_jobs(en=transcriber.recognizer.with_hotwords(["River"]))
    assert [key for key, result in results.items() if "River" in result.text] == ["en"]
    assert [key for key, result in results.items() if result.warnings] == ["fr"]


def test_bad_jobs_fail_alone(harness, transcriber, caplog):
    def fail_on_short_features(features):
        if harness.batch_sizes[-1] > 1 or features.size(1) < 200:
            raise RuntimeError("injected")

    harness.on_encode = fail_on_short_features
    harness.submit_audio("unreadable", b"not audio")
    harness.submit_audio("crashing", encode_audio(say(0, 3)[0]))
    harness.submit_audio("good", SHORT)
    expected = {"unreadable": 400, "crashing": 500, "good": transcriber.transcribe(SHORT)}
    assert harness.run_jobs() == expected
    assert "injected" in caplog.text


def test_short_jobs_preempt_a_long_one_at_any_point(harness, transcriber, monkeypatch):
    """A job arrives at every 20th preemption point, from reading to decoding."""
    monkeypatch.setattr(scheduler_module, "RESUME_FRACTION", 0)
    short, allow_preemption, calls = encode_audio(say(0, 3)[0]), progress.allow_preemption, []
    expected_short, expected_long = transcriber.transcribe([short, LONG])
    handlers = []

    def submit_and_preempt():
        handlers[:] = handlers or [progress.preemption_handler.get()]
        if progress.preemption_handler.get() is handlers[0]:
            calls.append(None)
            if len(calls) % 20 == 0:
                harness.submit_audio(len(calls), short)
        allow_preemption()

    monkeypatch.setattr(progress, "allow_preemption", submit_and_preempt)
    harness.submit_audio("long", LONG)
    *short_results, long_result = harness.run_jobs().values()
    assert long_result == expected_long
    assert len(short_results) > 10
    assert all(result == expected_short for result in short_results)
    assert set(harness.batch_sizes) == {1}  # none waited for the next to arrive


def test_continuous_short_jobs_do_not_starve_a_long_one(harness):
    def submit_another(features):
        if "long" not in dict(harness.events):
            harness.submit_audio(len(harness.events), SHORT)

    harness.on_encode = submit_another
    harness.submit_audio("long", LONG)
    harness.submit_audio("first", SHORT)
    names = list(harness.run_jobs())
    assert names[0] == "first"
    assert names.index("long") < 200  # it has over 1,000 preemption points


def test_cancelled_jobs_stop(harness):
    running = harness.submit_audio("running", LONG)
    harness.scheduler.cancel_job(harness.submit_audio("queued", SHORT))
    stages = []

    def cancel_running(features):
        harness.scheduler.cancel_job(running)
        progress.allow_preemption()
        stages.append("encoded")

    harness.on_encode = cancel_running
    assert harness.run_jobs() == {}
    assert (harness.batch_sizes, stages) == ([1], [])


def test_underestimated_duration_bypasses_neither_the_order_nor_the_limit(harness):
    harness.submit_audio("overlong", make_wav(210), seconds=1)
    harness.submit_audio("long", LONG, seconds=1)
    harness.submit_audio("short", SHORT)
    results = harness.run_jobs()
    assert next(iter(results)) == "short"
    assert results["overlong"] == 413
    assert results["long"].text


def test_streamed_job_sends_prefixes_of_its_text(harness, transcriber):
    """A retrying recognizer segments at pauses, as the default model does."""
    harness.recognizer = replace(harness.recognizer, fills_gaps=True)
    harness.submit_audio("streamed", audio := make_wav(150), is_streamed=True)
    text = harness.run_jobs()["streamed"].text
    prefixes = {event for _, event in harness.events if isinstance(event, str)}
    assert text == harness.recognizer.transcribe(audio)[0].text
    assert len(prefixes - {"", text}) >= 1
    assert all(map(text.startswith, prefixes))
