"""Fixtures for the tests of checkpoints and adapter files."""

import pytest
from model_file_support import export_checkpoint, finetune_adapters


@pytest.fixture(scope="session")
def domain_runs(data, adapted, cache_directory):
    """A directory with the runs `acme` and `beta`, and their domain adapters as `<name>.safetensors`.

    `acme` starts from the `adapted` checkpoint, and `beta` from the checkpoint of `acme`.
    """

    def train_domains(directory):
        checkpoint = adapted
        for domain in ("acme", "beta"):
            checkpoint = finetune_adapters(data, checkpoint, directory / domain, "--domain", domain)
            export_checkpoint(checkpoint, directory / f"{domain}.safetensors", "--domain", domain)

    return cache_directory("domains", train_domains)
