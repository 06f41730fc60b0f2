"""Flags and helpers that the tests of pretrained models share."""

import json
from contextlib import contextmanager

from helpers import read_lines, run_command, write_lines
from safetensors.torch import load_file, save_file
from tiny_pretrained import CODES

BEST_CHECKPOINT = "checkpoint_best.pt"
GREEDY_SEARCH = {"beam": 1, "max_len_b": 58}
NLLB_DIRECTION = "-s deu_Latn -t eng_Latn"
TRAINING_FLAGS = (
    "--max-tokens 600 --lr 0.01 --warmup-updates 0 --lr-scheduler fixed --log-format json --no-epoch-checkpoints --fp32"
)


def write_data_bin(raw, model_directory, family, output_directory):
    """Binarize the de-en corpus with the language codes of `family`. The validation set is also the test set."""
    source, target = CODES[family]
    for split in ("train", "valid"):
        for language, code in (("de", source), ("en", target)):
            write_lines(output_directory / f"{split}.{code}", read_lines(raw / f"{split}.de-en.{language}"))
    data_bin = output_directory / "bin"
    prefixes = (
        f"--trainpref {output_directory}/train --validpref {output_directory}/valid --testpref {output_directory}/valid"
    )
    run_command("preprocess", f"--pretrained {model_directory} -s {source} -t {target} {prefixes} --destdir {data_bin}")
    return data_bin


def write_small_data_bin(raw, model_directory, output_directory, codes=("de", "en")):
    """Write eight sentence pairs to `text.<code>`, and binarize them as all three splits."""
    source, target = codes
    for language, code in (("de", source), ("en", target)):
        write_lines(output_directory / f"text.{code}", read_lines(raw / f"train.de-en.{language}")[:8])
    data_bin = output_directory / "bin"
    prefixes = " ".join(f"--{split}pref {output_directory}/text" for split in ("train", "valid", "test"))
    run_command("preprocess", f"--pretrained {model_directory} -s {source} -t {target} {prefixes} --destdir {data_bin}")
    return data_bin


def update_json(path, **changes):
    """Merge `changes` into the JSON object at `path`, which is created if it does not exist."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


@contextmanager
def edit_tensors(model_directory):
    """Yield the tensors of model.safetensors, and write them back on exit."""
    path = model_directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)
