"""The comparisons of a recipe's systems, and the one that it recommends."""

import csv

import pytest

from prob_sparse_conformer.evaluation import scoring
from prob_sparse_conformer.recipes.experiments import choose_systems
from prob_sparse_conformer.recipes.results import Results, SetScores
from prob_sparse_conformer.recipes.verdict import Verdict

KEYS = [str(number) for number in range(100)]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(scoring, "RESAMPLES", 400)


def make_scores(errors, frames=1000, is_transcribed=True, **changes):
    """Each system gets that many of 100 one-word utterances wrong."""
    systems = choose_systems(errors, "paper", changes, {}, "tuned")
    texts = {
        system: {key: "no" if int(key) < count else "yes" for key in KEYS}
        for system, count in zip(systems, errors.values(), strict=True)
    }
    references = dict.fromkeys(KEYS, "yes")
    return systems, SetScores("dev", texts, references, [frames] * 100, "WER", is_transcribed)


@pytest.mark.parametrize(
    ("errors", "choice", "worse", "phrase"),
    [
        ({"B0": 10, "E1": 21}, "B0", ["E1"], "E1 is clearly worse than B0: +11.00 (+"),
        ({"B0": 10, "E1": 11}, "B0", [], "E1 against B0 is inconclusive: +1.00"),
        ({"B0": 10, "E1": 10, "default": 9}, "default", [], "E1 loses at most 0.5 points to B0"),
        ({"B0": 10, "B1": 30, "E1": 25}, "B0", ["B1", "E1"], "B1 is clearly worse than B0"),
        ({"B0": 30, "B1": 10, "E1": 25}, "B1", ["B0", "E1"], "E1 is clearly worse than B1"),
        ({"E0": 50}, "E0", [], "No dense model was trained"),
    ],
)
def test_verdict_compares_with_the_better_dense_model(errors, choice, worse, phrase):
    verdict = Verdict(make_scores(errors)[1], max_loss=0.5)
    assert [name for name in errors if verdict.is_clearly_worse(name)] == worse
    assert phrase in verdict.format_text() and verdict.format_text().endswith(f"Use {choice}.")


def test_verdict_accepts_a_loss_within_max_loss():
    verdict = Verdict(make_scores({"B0": 10, "E1": 21})[1], max_loss=12)
    assert (
        verdict.choice == "E1" and "times as much speech would settle it" in verdict.format_text()
    )


def test_verdict_states_the_limits_of_its_evidence():
    def format_text(*arguments, **options):
        return Verdict(make_scores(*arguments, **options)[1], max_loss=0.5).format_text()

    assert "Use none of these" in format_text({"B0": 100, "E1": 100})
    assert "No utterance was long enough" in format_text({"B0": 5, "default": 5}, frames=100)
    assert "No utterance was long enough" not in format_text({"B0": 5, "default": 5})
    unlabelled = format_text({"B0": 0, "E1": 20}, is_transcribed=False)
    assert "E1 differs from B0" in unlabelled and "clearly worse" not in unlabelled


def test_results_compare_each_pair_that_was_run(tmp_path):
    def read_comparisons(errors, **changes):
        systems, test = make_scores(errors, **changes)
        results = Results(systems, [test], None)
        results.write_files(tmp_path, results.format_tables())
        with (tmp_path / "comparisons.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert all(
            float(row["low"]) <= float(row["difference"]) <= float(row["high"]) for row in rows
        )
        assert all(
            f"{row['system']} - {row['baseline']}" in results.format_tables() for row in rows
        )
        return {(row["system"], row["baseline"]): float(row["difference"]) for row in rows}

    errors = {"B0": 10, "B1": 9, "E0": 40, "E1": 20, "E2": 23, "default": 11, "taught": 14}
    assert read_comparisons(errors | {"default-untuned": 70}) == {
        ("E1", "B1"): 11,
        ("E1", "E2"): -3,
        ("E1", "E0"): -20,
        ("B1", "B0"): -1,
        ("default", "B1"): 2,
        ("taught", "E1"): -6,
    }
    pair = ("E1+sparse_rate=0.3", "E2+sparse_rate=0.3")
    assert read_comparisons({"E1": 5, "E2": 7}, sparse_rate=0.3) == {pair: -2}
