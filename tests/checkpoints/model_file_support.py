"""Helpers that fine-tune, export and decode with small checkpoints."""

from helpers import run_command

LAST_CHECKPOINT = "checkpoint_last.pt"
SEARCH_FLAGS = "-s de -t en --beam 1 --max-len-b 6"


def finetune_adapters(data_bin, base_model, save_directory, *flags, lang_pairs="de-en"):
    """Train adapters for two updates, and return the path of the checkpoint."""
    common_flags = "--finetune --max-update 2 --lr 0.02 --warmup-updates 0 --max-tokens 200 --disable-validation"
    run_flags = f"--lang-pairs {lang_pairs} --finetune-from-model {base_model} --save-dir {save_directory}"
    run_command("train", data_bin, common_flags, run_flags, *flags)
    return save_directory / LAST_CHECKPOINT


def export_checkpoint(checkpoint, output_path, *flags):
    run_command("adapters", "export", checkpoint, "-o", output_path, *flags)
    return output_path


def generate_hypotheses(data_bin, model_path, *flags):
    return run_command("generate", data_bin, SEARCH_FLAGS, "--path", model_path, *flags).get_lines("H")
