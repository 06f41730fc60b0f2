"""Which adapters a direction uses: by language, pair, family, domain and layer."""

import pytest
import torch
from adapter_helpers import (
    FINETUNE_ANY_PARENT,
    export_checkpoint,
    export_language_adapters,
    get_scores,
    run_generate,
    train_adapters,
)
from helpers import MULTILINGUAL, assert_same_hypotheses, get_error_message, load_checkpoint, load_weights, run_command
from training_helpers import LAST_CHECKPOINT, find_changed_weights, load_adapter_weights


@pytest.fixture(scope="module")
def adapter_directory(adapted, cache_directory):
    return export_language_adapters(adapted, cache_directory)


def list_adapters(checkpoint):
    """Return the set of (layer, adapter name) tuples, such as ("encoder.layers.0", "de")."""
    adapters = set()
    for name in load_adapter_weights(checkpoint):
        layer, suffix = name.removeprefix("models.de-en.").split(".adapters.")
        adapters.add((layer, suffix.partition(".")[0]))
    return adapters


def test_zero_shot_uses_source_encoder_adapter_and_target_decoder_adapter(data, adapted, tmp_path):
    def score_references(zeroed_module=None):
        checkpoint = load_checkpoint(adapted)
        for name, tensor in checkpoint["model"].items():
            if zeroed_module and zeroed_module in name:
                checkpoint["model"][name] = torch.zeros_like(tensor)
        torch.save(checkpoint, tmp_path / "modified.pt")
        result = run_command("generate", data, "-s de -t fa --score-reference --path", tmp_path / "modified.pt")
        return result.get_lines("P")

    baseline_scores = score_references()
    modules = [
        f"{side}.layers.0.adapters.{language}" for side in ("encoder", "decoder") for language in ("de", "en", "fa")
    ]
    active_modules = [module for module in modules if score_references(module) != baseline_scores]
    assert active_modules == ["encoder.layers.0.adapters.de", "decoder.layers.0.adapters.fa"]


def test_pair_adapters_apply_only_to_their_pair(data, parent, adapter_directory, tmp_path):
    checkpoint = train_adapters(data, parent, tmp_path / "run", "--adapter-kind pair --lang-pairs de-en,fa-en")
    assert list_adapters(checkpoint) == {
        ("encoder.layers.0", "pair:de-en"),
        ("encoder.layers.0", "pair:fa-en"),
        ("decoder.layers.0", "pair:de-en"),
        ("decoder.layers.0", "pair:fa-en"),
    }
    expected = run_generate(data, checkpoint, "fa-en")
    assert get_scores(expected) != get_scores(run_generate(data, parent, "fa-en"))
    pair_file = export_checkpoint(checkpoint, tmp_path / "fa-en.safetensors", "--pair fa-en")
    assert_same_hypotheses(run_generate(data, parent, "fa-en", "--adapters", pair_file), expected, tolerance=0)

    assert "needs an adapter for pair:de-fa" in get_error_message("generate", data, "-s de -t fa --path", checkpoint)
    message = get_error_message(
        "generate", data, "--path", checkpoint, "--adapters", adapter_directory / "de.safetensors"
    )
    assert "do not go with those by pair" in message


def test_family_adapters_apply_to_untrained_languages_of_the_family(data, parent, tmp_path):
    flags = "--adapter-families germanic=de,en iranian=fa --lang-pairs en-fa,fa-en"
    checkpoint = train_adapters(data, parent, tmp_path / "run", flags)
    assert {name for _, name in list_adapters(checkpoint)} == {"family:germanic", "family:iranian"}
    assert get_scores(run_generate(data, checkpoint, "de-fa")) != get_scores(run_generate(data, parent, "de-fa"))


@pytest.mark.parametrize(
    ("families", "expected_error"),
    [("germanic=de,en", "fa is in no family"), ("a=de,en b=de,fa", "puts de into family:b, but it is in family:a")],
)
def test_every_language_must_be_in_exactly_one_family(data, parent, tmp_path, families, expected_error):
    flags = f"{FINETUNE_ANY_PARENT} --max-update 1 --finetune-from-model {parent} --save-dir {tmp_path}/rejected"
    assert expected_error in get_error_message("train", data, flags, "--adapter-families", families)


def test_domain_adapters_stack_on_frozen_language_adapters(data, parent, adapted, adapter_directory, tmp_path):
    news_checkpoint = train_adapters(data, adapted, tmp_path / "news", "--domain news --lang-pairs de-en")
    assert find_changed_weights(load_weights(adapted), load_weights(news_checkpoint)) == []
    without_domain = run_generate(data, adapted, "de-fa")
    assert_same_hypotheses(run_generate(data, news_checkpoint, "de-fa", "--domain none"), without_domain, tolerance=0)
    with_domain = run_generate(data, news_checkpoint, "de-fa", "--domain news")
    assert get_scores(with_domain) != get_scores(without_domain)

    news_file = export_checkpoint(news_checkpoint, tmp_path / "news.safetensors", "--domain news")
    from_files = run_generate(data, parent, "de-fa", "--adapters", news_file, *adapter_directory.iterdir())
    assert_same_hypotheses(from_files, with_domain, tolerance=0)
    message = get_error_message("generate", data, "--path", parent, "--adapters", news_file)
    assert "trained beside adapters by language" in message

    flags = f"{FINETUNE_ANY_PARENT} --finetune-from-model {news_checkpoint} --save-dir {tmp_path}/rejected"
    assert "specify the adapters to train" in get_error_message("train", data, flags)
    two_domains = train_adapters(data, news_checkpoint, tmp_path / "law", "--domain law --lang-pairs fa-en")
    assert "add --domain: news, law" in run_generate(data, two_domains, "de-fa").stderr
    assert_same_hypotheses(run_generate(data, two_domains, "de-fa", "--domain news"), with_domain, tolerance=0)


def test_adapters_are_added_only_to_selected_layers(data, tmp_path):
    run_command("train", data, MULTILINGUAL, f"--decoder-layers 3 --max-update 2 --save-dir {tmp_path}/parent")
    parent = tmp_path / "parent" / LAST_CHECKPOINT
    flags = "--lang-pairs de-en --encoder-adapter-layers none"
    checkpoint = train_adapters(data, parent, tmp_path / "run", flags, "--decoder-adapter-layers 0,2")
    assert list_adapters(checkpoint) == {("decoder.layers.0", "en"), ("decoder.layers.2", "en")}
    assert get_scores(run_generate(data, checkpoint, "de-en")) != get_scores(run_generate(data, parent, "de-en"))
    message = get_error_message("generate", data, "-s fa -t en --path", checkpoint)
    assert "needs an adapter for fa in the encoder" in message

    flags += f" {FINETUNE_ANY_PARENT} --finetune-from-model {parent} --save-dir {tmp_path}/rejected"
    assert "the last layer is 2" in get_error_message("train", data, flags, "--decoder-adapter-layers 3")
    assert "nothing to train" in get_error_message("train", data, flags, "--decoder-adapter-layers none")
