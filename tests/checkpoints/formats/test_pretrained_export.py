"""An adapted pretrained model gives our greedy output in peft, transformers and CTranslate2."""

import json
import re
import shutil

import pytest
from helpers import get_error_message, read_directory, run_command
from library_helpers import (
    assert_same_translations,
    get_direction_flags,
    have_same_scores,
    load_tokenizer,
    read_sources,
    save_random_peft_adapter,
    translate_greedily,
    translate_with_export,
    translate_with_model,
)
from pretrained_support import TRAINING_FLAGS, write_small_data_bin
from safetensors.torch import load_file
from tiny_pretrained import CODES, SOURCE_PREFIXES

FORMATS = "peft", "transformers", "ctranslate2"
T5_SMALL = "google-t5/t5-small"


def train_adapters(data_bin, parent, directory, flags):
    parent_flags = f"--finetune --finetune-from-model {parent} --save-dir {directory} --disable-validation"
    run_command("train", data_bin, TRAINING_FLAGS, parent_flags, flags)
    return directory / "checkpoint_last.pt"


def assert_exports_match(model_flags, sources, expected, directory, formats=FORMATS):
    for format_name in formats:
        run_command("adapters", f"export {model_flags} --format {format_name} -o {directory}/{format_name}")
        assert_same_translations(translate_with_export(format_name, directory / format_name, sources), expected)


@pytest.mark.parametrize("family", ["nllb", "m2m", "mbart", "marian-multi", "bart", "t5", "mt5", "madlad"])
def test_lora_export_gives_our_output(raw, get_pretrained_directory, tmp_path, family):
    parent, sources = get_pretrained_directory(family), read_sources(raw)
    data_bin = write_small_data_bin(raw, parent, tmp_path, CODES[family])
    checkpoint = train_adapters(data_bin, parent, tmp_path / "run", "--lora-rank 3 --lora-alpha 5 --max-update 2")
    expected = translate_greedily(sources, tmp_path, "--path", checkpoint)
    parent_translations = translate_greedily(sources, tmp_path, get_direction_flags(family), "--path", parent)
    assert not have_same_scores(parent_translations, expected)

    assert_exports_match(checkpoint, [SOURCE_PREFIXES.get(family, "") + line for line in sources], expected, tmp_path)
    for format_name in FORMATS[:2]:
        model_flags = f"{get_direction_flags(family)} --path {tmp_path}/{format_name}"
        assert_same_translations(translate_greedily(sources, tmp_path, model_flags), expected)
    for format_name in FORMATS[1:]:
        contents = read_directory(tmp_path / format_name).values()
        assert not any(str(parent.parent).encode() in content for content in contents)


def test_stacked_adapters_become_one_peft_adapter(raw, nllb_directory, nllb_data_bin, tmp_path):
    language_flags = "--lora-rank 2 --max-update 2 --encoder-adapter-layers 1"
    adapted = train_adapters(nllb_data_bin, nllb_directory, tmp_path / "language", language_flags)
    domain_flags = "--domain news --lora-rank 3 --lora-alpha 7 --max-update 2"
    checkpoint = train_adapters(nllb_data_bin, adapted, tmp_path / "domain", domain_flags)
    expected = translate_greedily(read_sources(raw), tmp_path, "--domain news --path", checkpoint)
    assert_exports_match(checkpoint, read_sources(raw), expected, tmp_path)


def test_peft_round_trip_restores_modules_and_ranks(nllb_directory, tmp_path):
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "fc2"], "rank_pattern": {"fc2": 6}}
    save_random_peft_adapter(nllb_directory, tmp_path / "original", **settings)
    run_command("adapters", f"export {tmp_path}/original --format peft --base-model owner/name -o {tmp_path}/copy")
    shapes, expected_shapes = (
        {name: tensor.shape for name, tensor in load_file(tmp_path / name / "adapter_model.safetensors").items()}
        for name in ("copy", "original")
    )
    assert shapes == expected_shapes
    config = json.loads((tmp_path / "copy/adapter_config.json").read_bytes())
    assert (config["target_modules"], config["base_model_name_or_path"]) == (["fc2", "q_proj"], "owner/name")


def test_real_t5_small_round_trips(tmp_path):
    sources = ["The committee will publish its report next week.", "Two dogs are playing in the snow."]
    prefixed_sources = [f"translate English to German: {source}" for source in sources]
    settings = {"target_modules": ["q", "v", "wo"], "lora_alpha": 16, "use_rslora": True, "rank_pattern": {"wo": 4}}
    peft_model = save_random_peft_adapter(T5_SMALL, tmp_path / "client", up_std=0.01, **settings)
    model_flags = f"{T5_SMALL} --adapters {tmp_path}/client -s en -t de"
    expected = translate_greedily(sources, tmp_path, f"--path {model_flags}")
    assert_same_translations(translate_with_model(peft_model, load_tokenizer(T5_SMALL), prefixed_sources), expected)

    assert_exports_match(model_flags, prefixed_sources, expected, tmp_path)
    assert json.loads((tmp_path / "peft/adapter_config.json").read_bytes())["base_model_name_or_path"] == T5_SMALL
    for format_name in FORMATS[1:]:
        shutil.rmtree(tmp_path / format_name)  # 240 MB each


def test_bottleneck_is_rejected_with_a_working_remedy(raw, get_pretrained_directory, tmp_path):
    """The teacher learns to copy German, whereas the references of the student's data are English."""
    parent, sources = get_pretrained_directory("t5"), read_sources(raw)
    data_bin = write_small_data_bin(raw, parent, tmp_path)
    copy_flags = f"--pretrained {parent} -s de -t en --trainpref {tmp_path}/text --validpref {tmp_path}/text"
    shutil.copyfile(tmp_path / "text.de", tmp_path / "text.en")
    run_command("preprocess", copy_flags, f"--destdir {tmp_path}/copy-bin")
    teacher = train_adapters(tmp_path / "copy-bin", parent, tmp_path / "teacher", "--max-update 40 --dropout 0")
    message = get_error_message("adapters", f"export {teacher} --format peft -o {tmp_path}/peft")
    assert "cannot express the bottleneck adapter" in message
    assert not (tmp_path / "peft").exists()

    def train_student(flags, name):
        """Return the checkpoint, and its loss on the teacher's task."""
        flags = flags.replace("DATA", str(data_bin)).replace("PARENT", str(parent))
        run_command("train", flags.replace("DIRECTORY", str(tmp_path / name)), TRAINING_FLAGS, "--max-update 20")
        checkpoint = tmp_path / name / "checkpoint_last.pt"
        result = run_command("validate", f"{tmp_path}/copy-bin --log-format json --path {checkpoint}")
        return checkpoint, result.get_metrics("valid_loss")[0]

    remedy = message.partition("fairseq-train ")[2]
    student, loss = train_student(remedy, "student")
    _, loss_without_teacher = train_student(re.sub(r"--distil\S* \S+", "", remedy), "control")
    assert loss < loss_without_teacher - 1
    expected = translate_greedily(sources, tmp_path, "--path", student)
    assert_exports_match(student, [SOURCE_PREFIXES["t5"] + line for line in sources], expected, tmp_path, ["peft"])


def test_output_directory_never_replaces_other_files(copy_model, tmp_path):
    model_directory, output = copy_model("bart"), tmp_path / "output"
    (model_directory / "expected.pt").unlink()
    command = f"export {model_directory} --format transformers -o"
    assert "this command reads it" in get_error_message("adapters", command, model_directory, "--overwrite")
    for _ in range(2):  # the second export has the same content, so it needs no --overwrite
        run_command("adapters", command, output)
    original_files = read_directory(output)
    assert "add --overwrite" in get_error_message("adapters", command, output, "--format ctranslate2")
    assert "no LoRA adapter" in get_error_message("adapters", command, output, "--format peft --overwrite")
    assert read_directory(output) == original_files
    run_command("adapters", command, output, "--format ctranslate2 --overwrite")
    assert not (output / "model.safetensors").exists()
    (output / "notes.txt").write_text("")
    assert "contains notes.txt" in get_error_message("adapters", command, output, "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "output"]
