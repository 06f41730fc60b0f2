"""Training, exporting and translating with adapters."""

import random

from helpers import OPTIMIZER, read_lines, run_command
from training_helpers import LAST_CHECKPOINT

SHORT_SEARCH = "--beam 2 --max-len-b 20"
# The task and the architecture come from the parent checkpoint.
FINETUNE_ANY_PARENT = f"{OPTIMIZER} --finetune --adapter-latent-size 16 --no-epoch-checkpoints --dropout 0"


def train_adapters(data, parent, save_directory, *flags):
    """Fine-tune adapters on `parent` and return the path of the last checkpoint."""
    run_command(
        "train",
        data,
        FINETUNE_ANY_PARENT,
        "--max-update 12 --finetune-from-model",
        parent,
        "--save-dir",
        save_directory,
        *flags,
    )
    return save_directory / LAST_CHECKPOINT


def export_checkpoint(checkpoint, output_path, *flags):
    run_command("adapters", "export", checkpoint, "-o", output_path, *flags)
    return output_path


def export_language_adapters(checkpoint, cache_directory):
    """Return a directory with `de.safetensors`, `en.safetensors` and `fa.safetensors`, written once per session."""

    def write_files(directory):
        for language in ("de", "en", "fa"):
            export_checkpoint(checkpoint, directory / f"{language}.safetensors", "--lang", language)

    return cache_directory("adapter-files", write_files)


def run_generate(data, checkpoint, pair, *flags):
    return run_command("generate", data, SHORT_SEARCH, f"--lang-pairs {pair} --path", checkpoint, *flags)


def get_scores(result):
    """Return the score of the best hypothesis of every sentence."""
    return [hypotheses[0][0] for hypotheses in result.get_lines("H").values()]


def create_mixed_inputs(raw, directions):
    """Return shuffled (source language, target language, text) tuples, four per direction."""
    inputs = []
    for source, target in directions:
        inputs += [(source, target, text) for text in read_lines(raw / f"test.{source}")[:4]]
    return random.Random(0).sample(inputs, len(inputs))


def translate_individually(model, inputs):
    return [model.translate(text, source_lang=source, target_lang=target) for source, target, text in inputs]


def translate_as_batch(model, inputs):
    sources, targets, texts = zip(*inputs, strict=True)
    return model.translate(texts, source_lang=sources, target_lang=targets)
