import functools

import pytest

from prob_sparse_conformer.conversion.convert import convert_model


@pytest.fixture(scope="session")
def converted(tiny_models, tmp_path_factory):
    """A tiny model's converted directory, made once. A test that changes it makes a copy."""

    @functools.cache
    def convert(name, toolkit="funasr"):
        directory = tmp_path_factory.mktemp("converted") / name
        convert_model(str(tiny_models / name), directory, toolkit)
        return directory

    return convert
