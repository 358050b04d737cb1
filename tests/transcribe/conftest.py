import pytest

from prob_sparse_conformer.cli import main


@pytest.fixture
def model(tiny_models):
    return str(tiny_models / "transducer-latest")


@pytest.fixture
def transcribe(model, capsys):
    def run(*arguments):
        status = main(["transcribe", "--model", model, *map(str, arguments)])
        return status, *capsys.readouterr()

    return run
