"""fairseq-score: multiple references, Unicode normalization, and scripts without spaces."""

import unicodedata

import pytest
import sacrebleu
from helpers import (
    FILE_VARIANTS,
    get_error_message,
    get_installed_command,
    read_lines,
    run_command,
    run_process,
    write_lines,
)

KHMER = ["ខ្ញុំចូលចិត្តអានសៀវភៅនៅពេលល្ងាច។", "ឆ្កែកំពុងដេកនៅក្នុងសួនច្បារធំ។"]
THAI = ["สุนัขกำลังนอนอยู่ในสวนหลังบ้าน", "ฉันชอบอ่านหนังสือในตอนเย็น"]
CHINESE = ["那只狗正在花园里睡觉。", "我喜欢在晚上用iPhone看书。"]
JAPANESE = ["犬は庭で寝ています。", "私は夜に本を読むのが好きです。"]


def test_multiple_references_match_sacrebleu(raw, tmp_path):
    hypotheses = read_lines(raw / "test.en")
    suffixes = [" ".join(line.split()[2:]) for line in hypotheses]
    prefixes = [" ".join(line.split()[:-2]) for line in hypotheses]
    references = [suffixes, prefixes]
    suffix_path = write_lines(tmp_path / "suffixes", suffixes)
    prefix_path = write_lines(tmp_path / "prefixes", prefixes)
    flags = f"--sys {raw}/test.en --ref {suffix_path} --ref {prefix_path}"

    result = run_command("score", flags, "--sacrebleu")
    assert result.last_line == str(sacrebleu.corpus_bleu(hypotheses, references))
    assert "nrefs:2" in result.stdout
    assert run_command("score", flags, "--scoring chrf").last_line == str(sacrebleu.corpus_chrf(hypotheses, references))
    expected = sacrebleu.sentence_bleu(hypotheses[-1], [suffixes[-1], prefixes[-1]])
    assert run_command("score", flags, "--sentence-bleu").last_line == f"19 {expected}"
    assert "short has 1;" in get_error_message("score", flags, "--ref", write_lines(tmp_path / "short", ["a"]))


def test_sentence_bleu_reads_hypotheses_from_stdin(raw):
    references = read_lines(raw / "test.en")
    hypotheses = [" ".join(line.split()[index % 5 :]) for index, line in enumerate(references)]
    arguments = get_installed_command("score", "--sentence-bleu --ref", raw / "test.en")
    result = run_process(arguments, stdin="\n".join(hypotheses))
    expected = [
        f"{index} {sacrebleu.sentence_bleu(hypothesis, [references[index]])}"
        for index, hypothesis in enumerate(hypotheses)
    ]
    assert result.stdout.splitlines()[1:] == expected
    assert "eff:yes" in result.stdout


def test_line_count_mismatch_is_rejected(raw, tmp_path):
    message = get_error_message("score", "--ref", raw / "test.en", "--sys", write_lines(tmp_path / "out", ["a"]))
    assert "out has 1 lines but" in message
    assert "test.en has 20" in message


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_line_endings_and_bom_do_not_change_scores(raw, tmp_path, variant):
    clean_path, variant_path = raw / "test.de", tmp_path / "variant"
    variant_path.write_bytes(FILE_VARIANTS[variant](clean_path.read_bytes()))
    assert "BLEU4 = 100.00" in run_command("score", "--sys", variant_path, "--ref", clean_path).last_line
    assert "BLEU = 100.00" in run_command("score", "--ref", variant_path, "--sys", clean_path, "--sacrebleu").last_line


def test_nfd_text_causes_a_warning_and_is_scored_unnormalized(raw, parent, tmp_path):
    nfc_path = raw / "test.de"
    nfc_lines = read_lines(nfc_path)
    nfd_lines = [unicodedata.normalize("NFD", line) for line in nfc_lines]
    nfd_path = write_lines(tmp_path / "test.de", nfd_lines)
    changed_line_count = sum(nfc != nfd for nfc, nfd in zip(nfc_lines, nfd_lines, strict=True))
    warning = f"{changed_line_count} lines are not in Unicode's composed form"

    result = run_command("score", "--sacrebleu --sys", nfc_path, "--ref", nfd_path)
    assert f"{nfd_path}: {warning}" in result.stderr
    assert "unicodedata.normalize" in result.stderr
    assert result.last_line == str(sacrebleu.corpus_bleu(nfc_lines, [nfd_lines]))
    assert f"{nfd_path}: {warning}" in run_command("score", "--ref", nfc_path, "--sys", nfd_path).stderr
    assert run_command("score", "--ref", nfd_path, "--sys", write_lines(tmp_path / "copy", nfd_lines)).stderr == ""

    write_lines(tmp_path / "test.en", read_lines(raw / "test.en"))
    assert warning in run_command("evaluate", f"--testpref {tmp_path}/test -s en -t de --beam 1 --path", parent).stderr


@pytest.mark.parametrize(
    ("references", "tokenizer"),
    [(KHMER, "char"), (THAI, "char"), (CHINESE, "zh"), (JAPANESE, "char")],
    ids=["khmer", "thai", "chinese", "japanese"],
)
def test_default_tokenizer_depends_on_the_script(tmp_path, references, tokenizer):
    hypotheses = [line[:-3] for line in references]
    hypothesis_path = write_lines(tmp_path / "sys", hypotheses)
    reference_path = write_lines(tmp_path / "ref", references)
    flags = f"--sys {hypothesis_path} --ref {reference_path}"
    expected = sacrebleu.corpus_bleu(hypotheses, [references], tokenize=tokenizer)
    assert expected.score > 50
    assert run_command("score", flags, "--sacrebleu").last_line == str(expected)
    assert f"tok:{tokenizer}" in run_command("score", flags).stdout
    assert f"tok:{tokenizer}" in run_command("score", flags, "--sentence-bleu").stdout
    assert "tok:13a" in run_command("score", flags, "--sacrebleu --sacrebleu-tokenizer 13a").stdout


def test_presegmented_chinese_is_tokenized_by_whitespace(tmp_path):
    path = write_lines(tmp_path / "text", ["那 只 狗 正在 花园 里 睡觉 。"])
    assert "reflen=8)" in run_command("score", "--sys", path, "--ref", path).last_line
