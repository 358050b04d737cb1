import pytest

from prob_sparse_conformer import load


@pytest.fixture(scope="package")
def transcriber(tiny_models):
    return load(tiny_models / "transducer-latest", device="cpu")
