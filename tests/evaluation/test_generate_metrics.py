"""The metrics that fairseq-generate prints, compared with sacrebleu."""

import pytest
import sacrebleu
from helpers import BILINGUAL, read_lines, run_command, write_lines
from inference_helpers import prepare_bilingual_test_set


@pytest.mark.parametrize("flags", ["", "--remove-bpe", "--remove-bpe sentencepiece"])
def test_output_lines_and_bleu_use_detokenized_text(raw, data, adapted, flags):
    result = run_command("generate", data, "--path", adapted, "-s en -t fa", flags)
    references = read_lines(raw / "test.fa")
    translations = result.get_texts("D")
    assert result.get_texts("S") == read_lines(raw / "test.en")
    assert result.get_texts("T") == references
    assert all("▁" not in text for text in translations)
    assert all(text.endswith(".") for text in translations)
    if flags:
        assert result.get_texts("H") == translations
    else:
        assert all("▁" in text for text in result.get_texts("H"))

    expected = sacrebleu.corpus_bleu(translations, [references], smooth_method="none")
    assert expected.counts[1] > 0
    precisions = "/".join(f"{precision:.1f}" for precision in expected.precisions)
    assert f"with beam=5: BLEU4 = {expected.score:.2f}, {precisions} (" in result.last_line
    signature = "BLEU|nrefs:1|case:mixed|eff:no|tok:13a|smooth:none"
    assert f"detokenized text, against the original references: {signature}" in result.stdout


@pytest.mark.parametrize(
    ("flags", "metric"),
    [
        ("--sacrebleu", sacrebleu.BLEU()),
        (
            "--scoring sacrebleu --sacrebleu-tokenizer char,de=intl --sacrebleu-lowercase",
            sacrebleu.BLEU(lowercase=True, tokenize="intl"),
        ),
        ("--scoring sacrebleu --sacrebleu-tokenizer char,zh=zh", sacrebleu.BLEU(tokenize="char")),
        ("--scoring chrf", sacrebleu.CHRF()),
    ],
)
def test_score_and_signature_match_sacrebleu(raw, data, parent, tmp_path, flags, metric):
    generate_result = run_command("generate", data, "--path", parent, "-s en -t de", flags)
    hypothesis_path = write_lines(tmp_path / "out", generate_result.get_texts())
    score_result = run_command("score", "--sys", hypothesis_path, "--ref", raw / "test.de", "-t de", flags)
    expected = metric.corpus_score(generate_result.get_texts(), [read_lines(raw / "test.de")])
    for result in (generate_result, score_result):
        assert result.last_line.endswith(str(expected))
        assert str(metric.get_signature()) in result.stdout


def test_lowercased_model_is_scored_case_insensitively(prefixes, tmp_path):
    data_bin = tmp_path / "bin"
    flags = "--lang-pairs de-en --vocab-size 400 --lowercase --tokenizer moses"
    run_command("preprocess", flags, prefixes, "--destdir", data_bin)
    run_command("train", data_bin, BILINGUAL, "--max-update 1 --save-dir", tmp_path)
    result = run_command("generate", data_bin, "--path", tmp_path / "checkpoint_last.pt", "--score-reference")
    references = result.get_texts("T")
    assert result.get_texts("D") == [text.lower() for text in references]
    assert result.get_texts("D") != references
    assert "BLEU4 = 100.00" in result.last_line
    assert "case:lc" in result.stdout


def test_references_keep_unknown_words_and_fall_back_to_ids_without_manifest(golden, tmp_path):
    flags = prepare_bilingual_test_set(golden, tmp_path, ["▁Ein ▁Mann ."], ["▁A ▁Zzyzx ▁man ."])
    flags += " --remove-bpe sentencepiece --sacrebleu"
    result = run_command("generate", flags)
    assert result.get_texts("T") == ["A Zzyzx man."]
    assert "the original references" in result.stdout

    (tmp_path / "bin/manifest.json").unlink()
    assert "references rebuilt from ids" in run_command("generate", flags).stdout
