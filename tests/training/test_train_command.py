"""fairseq-train: convergence, input data, logging and flag validation."""

import os
import re

import pytest
from helpers import (
    FILE_VARIANTS,
    MULTILINGUAL,
    OPTIMIZER,
    PAIRS,
    SIZES,
    assert_same_weights,
    get_error_message,
    invoke_command,
    read_lines,
    run_command,
    write_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import LAST_CHECKPOINT, SHORT_EPOCHS

from fairseq.data.corpus import Corpus

LIST_FILE_VARIANTS = FILE_VARIANTS | {"blank lines": lambda content: content.replace(b"\n", b"\n\n")}


def test_parent_reaches_low_validation_loss(data, parent):
    result = run_command("validate", data, "--path", parent, "--log-format json")
    assert result.get_metrics("valid_nll_loss")[0] < 3


def test_epochs_cycle_through_shards(raw, data, tmp_path):
    for language in ("de", "en"):
        write_lines(tmp_path / f"train.{language}", read_lines(raw / f"train.de-en.{language}")[:100])
    flags = f"--lang-pairs de-en --sentencepiece-model {data}/sentencepiece.model --trainpref {tmp_path}/train"
    run_command("preprocess", flags, "--destdir", tmp_path / "shard")
    result = run_command("train", f"{data}:{tmp_path}/shard", SHORT_EPOCHS, "--max-epoch 3 --no-save")
    assert result.get_metrics("train_num_updates") == [4, 5, 9]


@pytest.mark.parametrize("variant", LIST_FILE_VARIANTS)
def test_language_list_files_match_the_equivalent_flags(data, tmp_path, variant):
    convert_content = LIST_FILE_VARIANTS[variant]
    (tmp_path / "languages").write_bytes(convert_content(b"fa\nen\nde\n"))
    (tmp_path / "pairs").write_bytes(convert_content(b"de-en\nen-fa\n"))
    flags = f"{data} --task translation_multi_simple_epoch {SIZES} --decoder-langtok --max-update 1"
    flags += f" --fixed-dictionary {data}/dict.de.txt"
    run_command(
        "train", flags, f"--lang-dict {tmp_path}/languages --lang-pairs {tmp_path}/pairs --save-dir {tmp_path}/files"
    )
    run_command("train", flags, f"--langs fa,en,de --lang-pairs de-en,en-fa --save-dir {tmp_path}/flags")
    assert_same_weights(tmp_path / "files" / LAST_CHECKPOINT, tmp_path / "flags" / LAST_CHECKPOINT)


def test_later_update_can_have_more_pairs_than_the_first(data, monkeypatch):
    pair_counts = []
    original_method = Corpus.get_pairs

    def record_pair_count(*arguments):
        pairs = original_method(*arguments)
        pair_counts.append(len(pairs))
        return pairs

    monkeypatch.setattr(Corpus, "get_pairs", record_pair_count)
    flags = f"--task translation_multi_simple_epoch --lang-pairs {PAIRS} --decoder-langtok {SIZES} {OPTIMIZER}"
    run_command("train", data, flags, "--max-update 40 --max-tokens 100 --no-save --disable-validation")
    assert len(pair_counts) == 40
    assert max(pair_counts) > pair_counts[0]


def test_log_formats_and_tensorboard_report_the_same_metrics(data, tmp_path):
    flags = f"{data} {MULTILINGUAL} --max-update 2 --log-interval 1 --no-save"
    json_result = run_command("train", flags, f"--tensorboard-logdir {tmp_path}/tensorboard")
    loss_pattern = re.escape(json_result.get_records("loss")[0]["loss"])
    valid_loss = json_result.get_records("valid_loss")[0]["valid_loss"]

    simple_log = run_command("train", flags, "--log-format simple --log-file", tmp_path / "log").stdout
    assert re.search(
        rf"\| train_inner \| epoch 001: +1 / \d+ loss={loss_pattern}, nll_loss=.*, ppl=.*, wps=.*, lr=", simple_log
    )
    assert f"| valid | epoch 001 | valid on 'valid' subset | loss {valid_loss} | " in simple_log
    assert (tmp_path / "log").read_text() == simple_log

    tqdm_result = run_command("train", flags, "--log-format tqdm")
    assert "epoch 001: " in tqdm_result.stderr
    assert "train_inner" not in tqdm_result.stdout
    assert "| train | epoch 001 | loss " in tqdm_result.stdout

    events = {
        name: EventAccumulator(str(tmp_path / "tensorboard" / name)).Reload()
        for name in ("train", "train_inner", "valid")
    }
    for name, accumulator in events.items():
        assert {"loss", "de-en/loss", "en-fa/nll_loss"} <= set(accumulator.Tags()["scalars"]), name
    expected_loss = json_result.get_metrics("valid_fa-en:loss")[0]
    assert events["valid"].Scalars("fa-en/loss")[0].value == pytest.approx(expected_loss, abs=0.001)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--restore-file typo.pt", "there is no checkpoint file typo.pt"),
        ("--lang-pairs de-en,xx-en", "has the languages de, en, fa"),
        ("--lang-pairs de-fa", "train.de-fa.de.bin"),
        ("--valid-subset dev", "dev.de-en.de.bin"),
        ("--best-checkpoint-metric bleu", "bleu is not computed"),
        ("--eval-bleu --eval-bleu-args '{\"bean\": 1}'", "there is no option bean"),
        ("--arch lstm", "not among its goals"),
        ("--task language_modeling", "not among its goals"),
        ("--user-dir plugins", "--user-dir plugins must be a .py file"),
        ("--task translation", "--task translation"),
        ("--optimizer nag", "--optimizer nag is not supported"),
        ("--encoder-layerdrop 0.1", "--encoder-layerdrop: not supported"),
        ("--store-ema", "--store-ema is not supported"),
        ("--warmup-update 3", "did you mean --warmup-updates?"),
        ("--dropout 1.5", "--dropout must be at most"),
        ("--lr nan", "finite"),
        ("--max-tokens 3", "no sentence within the length limit"),
        ("--encoder-attention-heads 5", "not a multiple"),
    ],
)
def test_invalid_flags_are_rejected_before_any_file_is_written(data, tmp_path, flags, expected_error):
    output_flags = f"--save-dir {tmp_path}/out --tensorboard-logdir {tmp_path}/logs"
    assert expected_error in get_error_message("train", data, MULTILINGUAL, flags, output_flags)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("flags", ["--eval-bleu --sacrebleu-tokenizer ja-mecab", "--tensorboard-logdir /dev/null/logs"])
def test_unusable_settings_fail_before_the_first_update(data, flags):
    result = invoke_command("train", data, SHORT_EPOCHS, flags, "--max-epoch 1 --log-interval 1 --no-save")
    assert result.status == 1
    assert not result.get_records("loss")
