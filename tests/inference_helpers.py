"""Inputs and results that the tests of several inference packages share."""

from functools import cache
from unittest.mock import patch

from helpers import COMMANDS, OPTIMIZER, run_command, split_arguments, write_lines

from fairseq.cli.parsing import parse_arguments

DE_EN = {"source_lang": "de", "target_lang": "en"}


def parse_flags(command, text):
    """Return the values that `command` parses from the command line `text`, by field name."""
    with patch.object(COMMANDS[command].config_type, "validate"):  # `text` may omit required arguments
        return parse_arguments(COMMANDS[command], split_arguments(text)).flag_values


@cache
def generate_de_fa(data_bin, checkpoint):
    """Return the result of fairseq-generate on the de-fa test set. It is cached: do not modify it."""
    return run_command("generate", data_bin, "--path", checkpoint, "-s de -t fa")


def prepare_bilingual_test_set(golden, directory, sources, targets):
    """Binarize subword text to `directory`/bin; return the flags that translate it with upstream's bilingual model."""
    write_lines(directory / "test.de", sources)
    write_lines(directory / "test.en", targets)
    path_flags = f"--testpref {directory}/test --destdir {directory}/bin"
    run_command("preprocess", f"-s de -t en --joined-dictionary --srcdict {golden}/text/dict.txt", path_flags)
    return f"{directory}/bin --path {golden}/models/bilingual.pt"


def get_best_scores(result):
    """Return the score of the best hypothesis of every sentence in a `CommandResult`."""
    return [float(hypotheses[0][0]) for hypotheses in result.get_lines("H").values()]


def train_domain_adapters(data_bin, parent, directory, domain, extra_flags):
    """Train adapters for `domain` and export them to `directory`/`domain`.safetensors."""
    optimizer_flags = OPTIMIZER.replace("--lr 0.01", "--lr 0.2")
    flags = f"--finetune --domain {domain} --lang-pairs de-en --max-update 3 --disable-validation {extra_flags}"
    save_directory = directory / domain
    run_command("train", data_bin, optimizer_flags, flags, f"--finetune-from-model {parent} --save-dir", save_directory)
    run_command(
        "adapters", f"export {save_directory}/checkpoint_last.pt --domain {domain} -o {directory}/{domain}.safetensors"
    )
