"""Installing the package as a user would, on Python 3.15 with the latest tokenizers and without transformers."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
from helpers import (
    ROOT,
    CommandResult,
    read_directory,
    read_lines,
    run_command,
    run_process,
    split_arguments,
    write_lines,
)
from tiny_berts import write_bert
from tiny_pretrained import CODES
from tiny_recipe import TINY_RECIPE_FLAGS

TRAINING_FLAGS = "--max-update 2 --max-tokens 400 --lr 0.01 --fp32 --no-epoch-checkpoints"
# Non-Latin and unknown characters, special tokens as text, and punctuation that only recent Unicode tables list.
UNUSUAL_LINE = "Der \ufb01nale </s> Preis: 3\u00bd \u20ac f\u00fcr \u4e2d\u6587 [SEP] Hund\u061dKatze \U0001f600 <unk>"


def install_package(source, user_environment, directory):
    """Make `directory` a virtual environment that has the package, and imports the rest from `user_environment`."""
    run_process([user_environment / "bin/python", "-m", "venv", "--without-pip", directory])
    site_packages = next(directory.glob("lib/*/site-packages"))
    write_lines(site_packages / "dependencies.pth", user_environment.glob("lib/*/site-packages"))
    source_directory = directory / "source"
    shutil.copytree(
        ROOT, source_directory, ignore=shutil.ignore_patterns(".*", "*-run", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        # This builds the wheel from the sdist, so it checks both.
        run_process([sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, source_directory])
        url = next(directory.glob("*.whl")).as_uri()
    else:
        for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m all"):
            run_process(["git", *split_arguments(command)], cwd=source_directory)
        url = f"git+{source_directory.as_uri()}"
    # Without an index, pip fails unless `user_environment` satisfies every requirement of both extras.
    pip_arguments = split_arguments("-m pip install --no-index --no-build-isolation")
    run_isolated(directory, ["python", *pip_arguments, f"fairseq-adapters[hub,evaluate] @ {url}"], directory)
    shutil.rmtree(source_directory)


def run_isolated(environment, arguments, cwd, stdin=""):
    variables = {"PATH": f"{environment}/bin:/usr/bin:/bin", "PYTHONPATH": ""}
    return run_process(arguments, stdin=stdin, env=variables, cwd=cwd)


def run_commands(environment, commands, cwd):
    stdin = json.dumps([split_arguments(command) for command in commands])
    return run_isolated(environment, ["python", ROOT / "tests/run_commands.py"], cwd, stdin)


@pytest.fixture(scope="session")
def get_environment(user_environment, cache_directory):
    return lambda source: cache_directory(f"installed-{source}", partial(install_package, source, user_environment))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_and_translates_outside_the_checkout(raw, prefixes, get_environment, tmp_path, source):
    environment = get_environment(source)
    probe = """
import importlib.util, sys, fairseq, tokenizers
assert sys.version_info >= (3, 15)
assert not tokenizers.__version__.startswith("0.")
assert importlib.util.find_spec("transformers") is None
print(fairseq.__file__)"""
    assert run_isolated(environment, ["python", "-c", probe], tmp_path).stdout.startswith(str(environment))

    train_command = f"train data-bin -s de -t en --arch transformer {TINY_RECIPE_FLAGS} --optimizer adam --log-format json --no-epoch-checkpoints"
    commands = [
        f"preprocess --lang-pairs de-en {prefixes} --vocab-size 600 --destdir data-bin",
        f"{train_command} --max-epoch 2 --save-dir parent",
        f"{train_command} --max-epoch 3 --save-dir adapted --finetune --restore-file parent/checkpoint_last.pt",
    ]
    losses = run_commands(environment, commands, tmp_path).get_metrics("valid_loss")
    assert len(losses) == 3
    assert losses[0] > losses[1] > losses[2]

    flags = split_arguments(
        "--beam 2 --max-len-b 10 --path", tmp_path / "adapted/checkpoint_last.pt", "--input", raw / "test.de"
    )
    result = run_isolated(environment, ["fairseq-translate", *flags], tmp_path)
    assert result.stdout == run_command("translate", *flags).stdout
    assert len(result.stdout.splitlines()) == 20


def prepare_preprocessing(raw, directory, codes, flags):
    """Write `directory/expected` with this process's tokenizers. Return the command that writes `directory/actual`."""
    for language, code in zip(("de", "en"), codes, strict=True):
        write_lines(directory / f"text.{code}", [*read_lines(raw / f"train.de-en.{language}")[:40], UNUSUAL_LINE])
    flags += f" -s {codes[0]} -t {codes[1]} --trainpref {directory}/text --validpref {directory}/text --destdir"
    run_command("preprocess", flags, directory / "expected")
    return f"preprocess {flags} {directory}/actual"


def read_data_bin(directory):
    return {name: content for name, content in read_directory(directory).items() if not name.endswith(".log")}


@pytest.mark.parametrize("family", ["bart", "nllb", "mbart"])
def test_published_models_give_the_same_results_with_the_latest_tokenizers(
    raw, get_pretrained_directory, get_environment, tmp_path, family
):
    model = shutil.copytree(get_pretrained_directory(family), tmp_path / "model")
    source, target = CODES[family]
    if family == "mbart":  # as transformers saves it: a unigram model in a tokenizer.json
        from transformers import MBart50Tokenizer

        (model / "special_tokens_map.json").unlink()
        MBart50Tokenizer.from_pretrained(model).save_pretrained(model)
    examples = torch.load(model / "expected.pt")
    write_lines(tmp_path / "input", [example["source"] for example in examples])
    translation_flags = f"-s {source} -t {target} --beam 1 --max-len-b 58 --input {tmp_path}/input"
    commands = [
        prepare_preprocessing(raw, tmp_path, CODES[family], f"--pretrained {model}"),
        f"translate {translation_flags} --path {model} --output parent.txt",
        f"train expected --finetune --finetune-from-model {model} --save-dir run {TRAINING_FLAGS}",
        f"translate {translation_flags} --path run/checkpoint_last.pt --output adapted.txt",
    ]
    run_commands(get_environment("wheel"), commands, tmp_path)
    assert read_data_bin(tmp_path / "actual") == read_data_bin(tmp_path / "expected")
    # The last example has out-of-vocabulary symbols, which transformers drops and fairseq-translate copies.
    assert read_lines(tmp_path / "parent.txt")[:-1] == [example["text"] for example in examples[:-1]]
    expected = run_command("translate", translation_flags, "--path", tmp_path / "run/checkpoint_last.pt")
    assert read_lines(tmp_path / "adapted.txt") == expected.stdout.splitlines()


def test_abnet_gives_the_same_results_with_the_latest_tokenizers(raw, get_environment, tmp_path):
    for language in ("de", "en"):
        lines = read_lines(raw / f"train.de-en.{language}")
        write_bert(tmp_path / language, language, lines, lowercase=language == "en", width=32)
    bert_flags = f"--bert-model-name {tmp_path}/de --decoder-bert-model-name {tmp_path}/en"
    architecture = "transformer_nat_ymask_bert_two_adapter_deep_small --adapter-dimension 16 --decoder-ffn-embed-dim 64"
    stored = ROOT / "tests/stored/2"
    stored_flags = f"--path {stored}/run/checkpoint_last.pt --input {stored}/data-bin/test.de-en.de.txt"
    commands = [
        prepare_preprocessing(raw, tmp_path, ("de", "en"), bert_flags),
        f"train expected --arch {architecture} {bert_flags} --save-dir run {TRAINING_FLAGS}",
        f"translate {stored_flags} --mask-pred-iter 2 --max-len-b 8 --output stored.txt",
    ]
    run_commands(get_environment("wheel"), commands, tmp_path)
    assert read_data_bin(tmp_path / "actual") == read_data_bin(tmp_path / "expected")
    expected = CommandResult(0, (stored / "expected.txt").read_text(encoding="utf-8"), "").get_texts()
    assert read_lines(tmp_path / "stored.txt") == expected


def test_evaluate_warns_once_and_succeeds_without_lingua(data, parent, get_environment, tmp_path):
    command = f"evaluate {data} --path {parent} --lang-pairs de-en --beam 1 --max-len-b 20 --results-path results"
    result = run_commands(get_environment("wheel"), [command], tmp_path)
    assert "| BLEU" in result.stdout
    assert (tmp_path / "results/heat-map.png").exists()
    assert result.stderr.count("Lingua is not installed; it needs Python 3.14 or earlier") == 1
