"""One server process that the tests share. A test changes only adapters and glossaries that it has created."""

import shutil
from functools import partial

import deepl
import pytest
from adapter_helpers import export_checkpoint
from helpers import OPTIMIZER, read_lines, run_command
from server_helpers import KEYS, SEARCH, start_server, translate_with_command

KEY_FILE = f"""
[admin]
key = "{KEYS["admin"]}"
adapters = ["*"]
glossaries = ["*"]

[default]
key = "{KEYS["default"]}"
default_adapter = "acme"
default_glossary = "acme-terms"

[rival]
key = "{KEYS["rival"]}"
adapters = ["rival*"]

[uploader]
key = "{KEYS["uploader"]}"
"""
LIMITS = "--max-body-bytes 20000 --max-texts 30 --max-glossaries 4 --max-glossary-bytes 50000"


@pytest.fixture(scope="session")
def client_adapters(data, parent, cache_directory):
    """acme is a bottleneck adapter for de-en and fa-en, and rival is LoRA for de-en."""

    def write_adapters(directory):
        for name, flags in (("acme", "de-en,fa-en --adapter-latent-size 16"), ("rival", "de-en --lora-rank 4")):
            run_directory = directory / "runs" / name
            training_flags = f"{OPTIMIZER} --finetune --lr 0.2 --max-update 8 --disable-validation --lang-pairs {flags}"
            run_command("train", data, training_flags, "--finetune-from-model", parent, "--save-dir", run_directory)
            export_checkpoint(run_directory / "checkpoint_last.pt", directory / f"{name}.safetensors")

    return cache_directory("served-adapters", write_adapters)


@pytest.fixture(scope="session")
def lines(raw):
    return read_lines(raw / "test.de")[:8]


@pytest.fixture(scope="session")
def term(lines):
    """A glossary entry that applies to the first of `lines`."""
    return max(lines[0].rstrip(".").split(), key=len), "Zebra"


@pytest.fixture(scope="session")
def translate_offline(parent, tmp_path_factory):
    return partial(translate_with_command, tmp_path_factory.mktemp("offline"), parent)


@pytest.fixture(scope="session")
def expected(translate_offline, client_adapters, lines):
    """The output of fairseq-translate for `lines`, by adapter name."""
    translations = {"none": translate_offline(lines)}
    for name in ("acme", "rival"):
        translations[name] = translate_offline(lines, "--adapters", client_adapters / f"{name}.safetensors")
    assert len(set(map(tuple, translations.values()))) == 3
    return translations


@pytest.fixture(scope="session")
def server(parent, client_adapters, term, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    shutil.copytree(client_adapters, directory / "adapters", ignore=shutil.ignore_patterns("runs"))
    (directory / "keys.toml").write_text(KEY_FILE, encoding="utf-8")
    (directory / "glossaries").mkdir()
    (directory / "glossaries/acme-terms.de-en.tsv").write_text("\t".join(term), encoding="utf-8")
    paths = "--adapter-dir", directory / "adapters", "--glossary-dir", directory / "glossaries"
    access = "--api-keys", directory / "keys.toml", "--allowed-hosts mt.example --allowed-origins https://cat.example"
    with start_server(directory, "--path", parent, SEARCH, LIMITS, *paths, *access) as running_server:
        yield running_server


@pytest.fixture
def create_deepl_client(server):
    return lambda account="admin": deepl.DeepLClient(KEYS.get(account, account), server_url=server.url)
