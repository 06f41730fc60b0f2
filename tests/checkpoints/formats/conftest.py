"""Fixtures for the tests of pretrained models."""

import shutil
from functools import partial

import pytest
from pretrained_support import write_data_bin


@pytest.fixture(scope="session")
def nllb_directory(get_pretrained_directory):
    return get_pretrained_directory("nllb")


@pytest.fixture(scope="session")
def nllb_data_bin(raw, nllb_directory, cache_directory):
    return cache_directory("nllb-data", partial(write_data_bin, raw, nllb_directory, "nllb")) / "bin"


@pytest.fixture
def copy_model(get_pretrained_directory, tmp_path):
    """Return a function that copies a family's tiny model to `tmp_path / name`, where a test may modify it."""

    def copy_family(family, name="model"):
        return shutil.copytree(get_pretrained_directory(family), tmp_path / name)

    return copy_family
