"""A stored adapter is applied only on request, and only over the adapters that it was trained with."""

from helpers import get_error_message, run_command
from model_file_support import LAST_CHECKPOINT, SEARCH_FLAGS, export_checkpoint, finetune_adapters, generate_hypotheses

from fairseq.models.transformer import TransformerModel


def score_sentence_pair(checkpoint):
    model = TransformerModel.from_pretrained(checkpoint)
    return model.score("Ein Hund.", "A dog.", source_lang="de", target_lang="en")["score"]


def test_domain_applies_only_when_selected_by_name_or_file(data, adapted, domain_runs):
    acme_checkpoint = domain_runs / "acme" / LAST_CHECKPOINT
    beta_checkpoint = domain_runs / "beta" / LAST_CHECKPOINT
    acme_file = domain_runs / "acme.safetensors"
    beta_file = domain_runs / "beta.safetensors"
    base_hypotheses = generate_hypotheses(data, adapted)
    acme_hypotheses = generate_hypotheses(data, acme_checkpoint, "--domain acme")
    assert acme_hypotheses != base_hypotheses
    assert generate_hypotheses(data, acme_checkpoint) == base_hypotheses
    assert score_sentence_pair(acme_checkpoint) == score_sentence_pair(adapted)
    assert generate_hypotheses(data, beta_checkpoint, "--adapters", acme_file) == acme_hypotheses
    message = get_error_message("generate", data, SEARCH_FLAGS, "--path", adapted, "--adapters", acme_file, beta_file)
    assert "acme, beta, or none" in message


def test_adapter_file_is_rejected_over_adapters_from_another_run(
    data, parent, adapted, domain_runs, prefixes, tmp_path
):
    unrelated_checkpoint = finetune_adapters(data, parent, tmp_path / "unrelated")

    french_data_bin = tmp_path / "bin"
    new_language_flags = f"--pretrained {adapted} --new-langs fr --vocab-size 300 --lang-pairs fr-en"
    run_command("preprocess", new_language_flags, prefixes, "--destdir", french_data_bin)
    french_checkpoint = finetune_adapters(french_data_bin, adapted, tmp_path / "fr", lang_pairs="fr-en")
    french_file = export_checkpoint(french_checkpoint, tmp_path / "fr.safetensors", "--lang fr")

    english_file = export_checkpoint(adapted, tmp_path / "en.safetensors", "--lang en")
    persian_checkpoint = finetune_adapters(
        data, parent, tmp_path / "fa", "--adapters", english_file, lang_pairs="fa-en"
    )
    persian_file = export_checkpoint(persian_checkpoint, tmp_path / "fa.safetensors", "--lang fa")

    domain_checkpoint = finetune_adapters(data, parent, tmp_path / "bare", "--domain bare")
    domain_file = export_checkpoint(domain_checkpoint, tmp_path / "bare.safetensors", "--domain bare")

    for adapter_file in (domain_runs / "acme.safetensors", french_file, persian_file, domain_file):
        message = get_error_message("adapters", "info", unrelated_checkpoint, "--adapters", adapter_file)
        assert "was not trained over the adapters for" in message
    for adapter_file in (french_file, persian_file):
        result = run_command("adapters", "info", parent, "--adapters", english_file, adapter_file)
        assert "trained over en" in result.stdout


def test_domain_is_rejected_after_language_adapters_change(data, domain_runs, tmp_path):
    changed = finetune_adapters(data, domain_runs / "acme" / LAST_CHECKPOINT, tmp_path / "changed", "--domain none")
    assert "a later run changed" in get_error_message("generate", data, SEARCH_FLAGS, "--domain acme --path", changed)
    retrained = finetune_adapters(data, changed, tmp_path / "retrained", "--domain acme")
    assert generate_hypotheses(data, retrained, "--domain acme") != generate_hypotheses(data, changed)
