import gc
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import speech

# Prefixes of the test files that take longest, in descending order, from pytest's --durations.
LONGEST_FILES = (
    "tests/export/test_accuracy.py",
    "tests/recipe/test_runs.py",
    "tests/export/test_graphs.py",
    "tests/export/test_command.py",
    "tests/transcribe/test_long_audio.py",
    "tests/models/test_accuracy.py",
    "tests/gpu/",
    "tests/hosts/test_speech2text.py",
    "tests/test_bench.py",
    "tests/models/test_default_model.py",
    "tests/hosts/test_any_version.py",
    "tests/hosts/test_doctor.py",
    "tests/hosts/test_hook.py",
    "tests/export/",
    "tests/attention/",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported, by whatever test


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_configure(config):
    config.option.loadscopereorder = False  # or else xdist would undo `sort_longest_first`


def sort_longest_first(items):
    """Start the long files early, so that the workers end together on short ones."""
    test_counts = Counter(item.path for item in items)

    def get_rank(item):
        is_listed = [item.nodeid.startswith(prefix) for prefix in LONGEST_FILES]
        return [*is_listed, True].index(True), -test_counts[item.path]

    items.sort(key=get_rank)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test on real speech is slow, so `-m "not slow"` needs no data and `-m slow` is the rest."""
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    if "PYTEST_XDIST_WORKER" in os.environ:
        sort_longest_first(items)


def pytest_collection_finish():
    """Keep the toolkits' modules out of garbage collections, each of which would take 0.5 s."""
    gc.collect()
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None  # the commands call both, which would undo that
    gc.set_threshold(50_000)  # tracing makes millions of objects that live until it ends


def pytest_fixture_setup():
    """Seeds each fixture, since one that outlives a test is set up before `seeded` is."""
    seed_everything()


@pytest.fixture(autouse=True)
def seeded():
    """Every test draws the same numbers, whichever tests ran before it."""
    seed_everything()


@pytest.fixture(scope="session")
def tiny_models():
    """The directory of `transducer-latest` and `hybrid-legacy`, which know only the sample."""
    return speech.TINY_MODELS


@pytest.fixture(scope="session")
def librispeech_corpus(tmp_path_factory):
    """A small LibriSpeech made from the sample. A test that changes it makes a copy."""
    return speech.write_librispeech(tmp_path_factory.mktemp("corpus") / "LibriSpeech")


@pytest.fixture(scope="session")
def aishell_corpus(tmp_path_factory):
    """A small AISHELL-1 made from the sample. A test that changes it makes a copy."""
    return speech.write_aishell(tmp_path_factory.mktemp("corpus") / "data_aishell")


@pytest.fixture(scope="session")
def shared():
    """The directory of real speech and larger models. Only tests of error rates may need it."""
    directory = os.environ.get("PROB_SPARSE_TEST_DATA")
    if not directory:
        pytest.skip("PROB_SPARSE_TEST_DATA does not name the directory of real speech and models")
    return Path(directory).resolve()
