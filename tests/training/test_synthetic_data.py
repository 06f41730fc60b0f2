"""Training for zero-shot directions: back-translation, distillation, denoising and adapter dropout."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import PAIRS, assert_same_weights, get_error_message, load_weights, read_lines, run_command, write_lines
from training_helpers import FINETUNE, LAST_CHECKPOINT, find_changed_weights

from fairseq.data.data_bin import DataBin
from fairseq.models.batch import Batch
from fairseq.models.transformer import TransformerModel
from fairseq.training.synthetic_data import Synthesizer
from fairseq.utils.ragged import Ragged

FLAGS = f"{FINETUNE} --no-epoch-checkpoints"
ONE_EPOCH = "--max-epoch 1 --sampling-method concat --disable-validation --no-save"


@pytest.fixture(scope="session")
def monolingual_data(raw, parent, prefixes, cache_directory):
    """A data-bin that also has 20 monolingual sentences in de and in fa, and a de-fa validation set."""

    def write_data_bin(directory):
        for language in ("de", "fa"):
            write_lines(directory / f"monolingual.{language}", read_lines(raw / f"valid.{language}-en.{language}"))
        flags = f"--pretrained {parent} --destdir {directory}/bin --lang-pairs"
        run_command("preprocess", flags, PAIRS, prefixes)
        run_command("preprocess", flags, f"de-de,fa-fa --trainpref {directory}/monolingual")
        run_command("preprocess", flags, f"de-fa --validpref {raw}/test")

    return cache_directory("monolingual-data", write_data_bin) / "bin"


@pytest.fixture
def recorded_examples(monkeypatch):
    """The examples of every batch built during the test, as {pair: [(source ids, target ids)]}."""
    examples = {}
    original_constructor = Batch.from_examples

    def record_batch(groups, *arguments):
        for group in groups:
            group_examples = zip(group.source.to_arrays(), group.target.to_arrays(), strict=True)
            examples.setdefault(str(group.lang_pair), []).extend(group_examples)
        return original_constructor(groups, *arguments)

    monkeypatch.setattr(Batch, "from_examples", record_batch)
    return examples


@pytest.mark.parametrize(
    ("method_flags", "languages"),
    [
        ("--backtranslate de-fa", ["fa", "de"]),
        ("--backtranslate de-fa --backtranslate-via en", ["fa", "en", "de"]),
        ("--distil de-fa", ["de", "en", "fa"]),
    ],
)
def test_synthetic_examples_pair_monolingual_text_with_model_output(
    monolingual_data, adapted, recorded_examples, method_flags, languages
):
    """`languages` is the translation path, from the monolingual side to the synthetic side."""
    run_command(
        "train", monolingual_data, FLAGS, ONE_EPOCH, "--lr 0 --fp32", method_flags, "--finetune-from-model", adapted
    )
    de_ids, fa_ids = zip(*recorded_examples["de-fa"], strict=True)
    ids_by_language = {"de": de_ids, "fa": fa_ids}
    monolingual_language, synthetic_language = languages[0], languages[-1]
    model = TransformerModel.from_pretrained(adapted, beam=1, max_len_a=2, max_len_b=5)

    sentences = list(ids_by_language[monolingual_language])
    actual_lines = [model.decode(ids, source_lang="en", target_lang=monolingual_language) for ids in sentences]
    monolingual_lines = read_lines(monolingual_data.parent / f"monolingual.{monolingual_language}")
    if "--distil" in method_flags:  # distillation drops some examples
        assert set(actual_lines) <= set(monolingual_lines)
    else:
        assert sorted(actual_lines) == sorted(monolingual_lines)

    for source, target in pairwise(languages):
        results = model.generate(sentences, source_lang=source, target_lang=target)
        sentences = [hypotheses[0]["tokens"] for hypotheses in results]
    assert [ids.tolist() for ids in ids_by_language[synthetic_language]] == [ids.tolist() for ids in sentences]


def test_distillation_drops_repetitive_translations(monolingual_data, adapted, recorded_examples, monkeypatch):
    repetitive_ids = [7, 8, 9, 7, 8, 9, 2]
    valid_ids = [7, 8, 7, 8, 2]

    def collect_examples(get_translation):
        """Train with `get_translation(source length)` as the teacher. Return (source length, target ids) tuples."""

        def mock_translate(_self, _directions, sources):
            return Ragged.from_arrays([np.array(get_translation(length)) for length in sources.lengths])

        recorded_examples.clear()
        monkeypatch.setattr(Synthesizer, "_translate", mock_translate)
        run_command("train", monolingual_data, FLAGS, ONE_EPOCH, "--distil de-fa --finetune-from-model", adapted)
        return [(len(source), target.tolist()) for source, target in recorded_examples["de-fa"]]

    all_examples = collect_examples(lambda _: valid_ids)
    assert len(all_examples) == 20

    retained_examples = collect_examples(lambda length: repetitive_ids if length % 2 else valid_ids)
    actual = [(length, ids) for length, ids in retained_examples if ids == valid_ids]
    expected = [(length, ids) for length, ids in all_examples if length % 2 == 0]
    assert sorted(actual) == sorted(expected)
    assert len(retained_examples) < 16

    # A batch cannot be empty, so it retains one example even if all are repetitive.
    assert 0 < len(collect_examples(lambda _: repetitive_ids)) < 10


@pytest.mark.parametrize("noise_rate", [0, 0.3])
def test_denoising_uses_parallel_and_monolingual_text(monolingual_data, parent, recorded_examples, noise_rate):
    flags = f"--denoise de --denoise-rate {noise_rate} --finetune-from-model {parent}"
    run_command("train", monolingual_data, FLAGS, ONE_EPOCH, flags)
    examples = recorded_examples["de-de"]
    assert len(examples) == 400 + 20

    dictionary = DataBin.open(monolingual_data).load_dictionary("de")
    denoising_targets = {dictionary.decode(target) for _, target in examples}
    parallel_targets = {dictionary.decode(target) for _, target in recorded_examples["en-de"]}
    assert denoising_targets > parallel_targets

    unchanged_count = sum(source.tolist() == target.tolist() for source, target in examples)
    if noise_rate == 0:
        assert unchanged_count == len(examples)
    else:
        assert unchanged_count < 40


def test_run_with_all_methods_resumes_exactly_and_validates_a_zero_shot_direction(monolingual_data, parent, tmp_path):
    flags = f"""{monolingual_data} {FLAGS} --finetune-from-model {parent} --denoise de,fa --backtranslate de-fa,fa-de
        --adapter-dropout 0.5 --distil de-fa --eval-lang-pairs de-en,de-fa --eval-bleu --eval-bleu-args '{{"beam": 1}}'
        --best-checkpoint-metric de-fa:loss"""
    result = run_command("train", flags, "--max-update 24 --save-dir", tmp_path / "uninterrupted")
    checkpoint = tmp_path / "uninterrupted" / LAST_CHECKPOINT
    bleu_keys = {key for key in result.get_records("valid_loss")[0] if key.endswith(":bleu")}
    assert bleu_keys == {"valid_de-en:bleu", "valid_de-fa:bleu"}

    for max_update in (11, 24):
        run_command("train", flags, f"--max-update {max_update} --save-dir", tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed" / LAST_CHECKPOINT, checkpoint)

    validation = run_command(
        "validate", monolingual_data, "--eval-lang-pairs de-fa --log-format json --path", checkpoint
    )
    assert validation.get_metrics("valid_loss") == pytest.approx(result.get_metrics("valid_de-fa:loss"), abs=0.03)
    assert "unseen directions: de-fa, fa-de" in run_command("adapters", "info", checkpoint).stdout


@pytest.mark.parametrize(("dropout_rate", "expect_change"), [(0.99, False), (0.01, True)])
def test_dropped_adapter_is_not_updated(monolingual_data, adapted, tmp_path, dropout_rate, expect_change):
    flags = f"--finetune-from-model {adapted} --max-update 2 --warmup-updates 0 --adapter-dropout {dropout_rate}"
    run_command("train", monolingual_data, FLAGS, flags, "--save-dir", tmp_path)
    changed_names = find_changed_weights(load_weights(adapted), load_weights(tmp_path / LAST_CHECKPOINT))
    assert bool(changed_names) == expect_change


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--backtranslate de-en", "needs text in en: preprocess it as the pair en-en"),
        ("--distil de-en", "--distil de-en cannot pivot through en"),
        ("--distil de-fa --distil-via xx", "cannot translate from xx"),
        ("--denoise xx", "has the languages de, en, fa"),
        ("--eval-lang-pairs de-en,de-de", "no valid set for de-de, of --eval-lang-pairs"),
        ("--lang-pairs de-en --eval-lang-pairs de-fa", "needs an adapter for fa in the decoder"),
    ],
)
def test_invalid_zero_shot_flags_are_rejected(monolingual_data, parent, tmp_path, flags, expected_error):
    run_flags = f"--finetune-from-model {parent} --max-update 1 --save-dir {tmp_path}"
    assert expected_error in get_error_message("train", monolingual_data, FLAGS, flags, run_flags)
