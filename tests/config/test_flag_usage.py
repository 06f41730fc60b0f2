"""Every flag that a command accepts is read by it, rejected, or listed in docs/upstream.md as having no effect."""

import argparse
import re

import pytest
import torch
from flag_reads import record_flag_reads
from helpers import COMMANDS, ROOT, SIZES, load_checkpoint, read_lines, run_command, write_lines
from tiny_berts import write_bert

from fairseq.cli.parsing import create_parser
from fairseq.config.distributed import ClusterConfig
from fairseq.config.flags import format_flag, get_flag_fields

TRAIN = f"{{data}} -s de -t en {SIZES} --fp32 --batch-size 8 --save-dir {{out}}"
EVAL_BLEU = "--eval-bleu --eval-bleu-args '{{\"max_len_b\": 2}}'"
MAX_LENGTH = "--max-len-b 3"
# Every decoding command runs these: beam search, sampling, mask-predict, and a pretrained Marian model.
SEARCH_COMMAND_LINES = [
    f"{{data}} --path {{model}} {MAX_LENGTH} --fast",
    f"{{data}} --path {{model}} {MAX_LENGTH} --sampling --fixed-dictionary {{data}}/dict.de.txt",
    f"{{bert_data}} --path {{abnet}} {MAX_LENGTH}",
    f"{{marian_data}} --path {{marian}} {MAX_LENGTH} --beam 1",
]
# Together, the command lines of a command cover every code path on which it reads a flag.
COMMAND_LINES = {
    "preprocess": [
        "--lang-pairs de-en --trainpref {text} --vocab-size 300 --workers 1 --destdir {out}",
        "-s de -t en --trainpref {text} --validpref {text} --workers 1 --destdir {out}",
        "-s de -t en --trainpref {text} --pretrained {marian} --workers 1 --destdir {out}",
        "-s de -t en --corpus {corpus}.de {corpus}.en --pretrained {marian} --workers 1 --destdir {out}",
        "-s de -t en --trainpref {text} {berts} --workers 1 --destdir {out}",
    ],
    "train": [
        f"{TRAIN} --max-update 2 --lr-scheduler cosine --warmup-updates 1 --sampling-method temperature {EVAL_BLEU} "
        "--save-interval-updates 1 --keep-interval-updates 1 --log-interval 1",
        f"{TRAIN.replace('--fp32', '--fp16 --backend reference')} --max-update 2 --lr-scheduler polynomial_decay --restore-file {{model}}",
        f"{TRAIN} --max-epoch 1 --force-anneal 1 --finetune --finetune-from-model {{model}}",
        f"{{data}} {SIZES} --task translation_multi_simple_epoch --lang-pairs de-en,en-de --decoder-langtok --fp32 "
        "--denoise de --max-update 2 --no-save",
        "{marian_data} --finetune --finetune-from-model {marian} --device-id 0 --max-update 1 --no-save --disable-validation",
        "{bert_data} {berts} --arch {abnet_preset} --max-update 1 --fp32 --no-save",
    ],
    "generate": SEARCH_COMMAND_LINES,
    "interactive": [f"{flags} --input {{text}}.de" for flags in SEARCH_COMMAND_LINES],
    "translate": [f"{flags} --input {{text}}.de --tag-handling xml" for flags in SEARCH_COMMAND_LINES],
    "evaluate": [f"{flags} --gen-subset valid" for flags in SEARCH_COMMAND_LINES],
    "serve": [f"{flags} --port 0" for flags in SEARCH_COMMAND_LINES],
    "validate": [
        f"{{data}} --path {{model}} {EVAL_BLEU} --fast",
        "{bert_data} --path {abnet}",
        "{marian_data} --path {marian}",
    ],
    "adapt": ["--model {marian} --corpus {corpus}.de {corpus}.en -s de -t en --max-epoch 1 --workers 1 --output {out}"],
    "score": ["--sys {text}.en --ref {text}.en"],
    "average_checkpoints": ["--inputs {run} --num-epoch-checkpoints 1 --output {out}"],
    "adapters info": ["{marian}", "{abnet}", "{denoiser} --lang-pairs de-en"],
    "adapters export": [
        "{marian} -o {out}",
        "{marian} --format transformers -o {out}",
        "{abnet} -o {out}",
        "{denoiser} --lang-pairs de-en --data {data} -o {out}",
    ],
}
# Flags whose code paths need a cluster, a terminal, existing output or similar, and the source files that read them.
READ_ON_OTHER_PATHS = {
    "train": dict.fromkeys(get_flag_fields(ClusterConfig), "distributed/*.py")
    | dict.fromkeys(["backtranslate_via", "distil_via"], "training/synthetic_data.py")
    | {
        "min_loss_scale": "training/trainer.py",
        "no_progress_bar": "config/output.py",
        "continue_with_new_data": "training/identity.py",
    },
    "serve": dict.fromkeys(["adapter_cache_count", "adapter_cache_mb"], "inference/adapter_store.py"),
    "generate": {"no_progress_bar": "config/output.py"},
    "adapt": {"no_progress_bar": "config/output.py"},
}


@pytest.fixture(scope="session")
def placeholders(raw, get_pretrained_directory, cache_directory):
    """The values of the placeholders in COMMAND_LINES: four lines of text, and models that were trained on them."""

    def get_placeholders(root):
        return {
            "text": root / "text",
            "corpus": raw / "train.de-en",
            "data": root / "data",
            "run": root / "run",
            "model": root / "run/checkpoint1.pt",
            "denoiser": root / "denoiser.pt",
            "berts": f"--bert-model-name {root}/de --decoder-bert-model-name {root}/en",
            "bert_data": root / "bert-data",
            "abnet": root / "abnet/checkpoint_last.pt",
            "abnet_preset": "transformer_nat_ymask_bert_two_adapter",
            "marian": get_pretrained_directory("marian"),
            "marian_data": root / "marian-data",
        }

    def write_inputs(root):
        for language in ("de", "en"):
            lines = read_lines(raw / f"train.de-en.{language}")[:4]
            write_lines(root / f"text.{language}", lines)
            write_bert(root / language, language, lines, lowercase=False, width=32)
        values = get_placeholders(root)
        corpus_flags = "--lang-pairs de-en --trainpref {text} --validpref {text} --testpref {text} --workers 1"
        for command, template in (
            ("preprocess", f"{corpus_flags} --destdir {{data}} --vocab-size 300"),
            ("preprocess", f"{corpus_flags} --destdir {{bert_data}} {{berts}}"),
            ("preprocess", f"{corpus_flags} --destdir {{marian_data}} --pretrained {{marian}}"),
            ("train", f"{{data}} {SIZES} --fp32 --max-epoch 1 --save-dir {{run}}"),
            ("train", f"{{bert_data}} {{berts}} --arch {{abnet_preset}} --fp32 --max-epoch 1 --save-dir {root}/abnet"),
        ):
            run_command(command, template.format(**values))
        # Upstream's denoising pretraining writes checkpoints without a translation direction.
        checkpoint = load_checkpoint(values["model"])
        denoising_args = argparse.Namespace(**vars(checkpoint["args"]) | {"task": "denoising"})
        torch.save({"args": denoising_args, "model": checkpoint["model"]}, values["denoiser"])

    return get_placeholders(cache_directory("flag-usage", write_inputs))


def read_documented_no_ops(command_name):
    """Return the flags that docs/upstream.md lists as having no effect on the command."""
    section = (ROOT / "docs/upstream.md").read_text(encoding="utf-8").partition("### Flags without effect")[2]
    flags = set()
    for line in section.splitlines():
        if line.startswith("| `"):
            commands_cell, flags_cell = line.split("|")[1:3]
            if f"`{command_name}`" in commands_cell:
                flags.update(re.findall(r"--[\w-]+", flags_cell))
    return flags


def is_accessed_in_source(field_name, glob_pattern):
    paths = (ROOT / "fairseq").glob(glob_pattern)
    return any(f".{field_name}" in path.read_text(encoding="utf-8") for path in paths)


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_effective_flag_is_read(placeholders, monkeypatch, tmp_path, command_name):
    read_names = record_flag_reads(monkeypatch)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # fairseq-serve would wait for a signal
    module_name, *subcommand = command_name.split()
    for index, template in enumerate(COMMAND_LINES[command_name]):
        run_command(module_name, *subcommand, template.format(**placeholders, out=tmp_path / str(index)))
    for field_name, glob_pattern in READ_ON_OTHER_PATHS.get(command_name, {}).items():
        if is_accessed_in_source(field_name, glob_pattern):
            read_names.add(field_name)
    read_names.add("optimizer")  # the parser rejects every value except adam
    unread_names = sorted(COMMANDS[command_name].effective_flags - read_names)
    assert not unread_names, " ".join(unread_names)


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_ineffective_flag_is_rejected_or_documented(command_name):
    command = COMMANDS[command_name]
    ineffective_names = get_flag_fields(*command.sections).keys() - command.effective_flags
    ignored_names = ineffective_names - command.refused_flags.keys()
    assert set(map(format_flag, ignored_names)) == read_documented_no_ops(command_name)


@pytest.mark.parametrize("command_name", COMMANDS)
def test_help_lists_exactly_the_effective_flags(command_name):
    command = COMMANDS[command_name]
    help_text = create_parser(command, explains_all=True).format_help()
    listed_flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text, re.MULTILINE)) - {"--help"}
    assert listed_flags == set(map(format_flag, command.effective_flags - {command.positional_name}))
