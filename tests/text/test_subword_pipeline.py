"""Applying subword models to input text, and joining subwords in the output."""

import shutil

import pytest
from helpers import BILINGUAL, get_error_message, read_lines, run_command, write_lines

from fairseq.models.transformer import TransformerModel
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subwords import join_subwords_by_style


@pytest.mark.parametrize(
    ("style", "subwords", "expected"),
    [
        ("sentencepiece", "▁a b ▁ <0xD8> <0x9F> <0x0A> c", "ab ؟ c"),
        ("subword_nmt", "a@@ b c@@", "ab c"),
        ("@@ ", "a@@ b c", "ab c"),
        ("@@", "a@@ b c", "a b c"),
        ("wordpiece", "_a b _c", "ab c"),
        ("letter", "a b | c |", "ab c"),
        ("_EOW", "a b_EOW c_EOW", "ab c"),
        ("silence", "<SIL> a <SIL> b", "a b"),
        ("none", "a@@ ▁b", "a@@ ▁b"),
    ],
)
def test_subwords_are_joined_in_every_remove_bpe_style(style, subwords, expected):
    assert join_subwords_by_style(subwords, style) == expected


@pytest.mark.parametrize(
    ("bpe", "subwords"),
    [
        (None, "ab c"),
        ("sentencepiece", "▁a b ▁c"),
        ("subword_nmt", "a@@ b c"),
        ("fastbpe", "a@@ b c"),
        ("bert", "a ##b c"),
        ("tokenizers", "▁a b ▁ <0x63>"),
        ("byte_level", "a b \u0120c"),
    ],
)
def test_decoding_does_not_load_the_subword_model(bpe, subwords):
    assert TextPipeline(bpe=bpe, subword_model=b"malformed").join_subwords(subwords) == "ab c"


@pytest.mark.parametrize("bpe", ["subword_nmt", "fastbpe"])
def test_bpe_segmentation_matches_subword_nmt(test_data, tmp_path, bpe):
    corpus = test_data / "data/iwslt14"
    codes = read_lines(corpus / "bpe10k.codes")
    if bpe == "fastbpe":  # this format has no version header, and a count after every merge rule
        codes = [f"{rule} 7" for rule in codes[1:]]
    codes_path = write_lines(tmp_path / "codes", codes)
    bpe_flags = f"--bpe {bpe} --bpe-codes {codes_path}"
    run_command(
        "preprocess", f"-s de -t en {bpe_flags} --trainpref {corpus}/test500.bpe.de-en --destdir {tmp_path}/bin"
    )
    run_command("train", tmp_path / "bin", BILINGUAL, "--max-update 1 --disable-validation --save-dir", tmp_path)
    input_path = write_lines(tmp_path / "in", read_lines(corpus / "test.de-en.de")[:500])
    flags = f"--path {tmp_path}/checkpoint_last.pt --input {input_path} --beam 1 --max-len-b 2"
    result = run_command("interactive", flags)
    assert result.get_texts("S") == read_lines(corpus / "test500.bpe.de-en.de")
    assert not any("@@" in text for text in result.get_texts("D"))


def test_upstream_checkpoint_requires_its_subword_model_for_raw_text(golden, tmp_path):
    for path in (golden / "models/simple-epoch.pt", *golden.glob("data-bin/dict.*"), golden / "text/spm.model"):
        shutil.copy(path, tmp_path)
    lines = [join_subwords_by_style(line, "sentencepiece") for line in read_lines(golden / "text/test.fr")]
    flags = f"--path {tmp_path}/simple-epoch.pt -s fr -t en"
    expected = run_command("generate", golden / "data-bin", flags, "--remove-bpe sentencepiece").get_texts()

    input_path = write_lines(tmp_path / "in", lines)
    result = run_command("translate", flags, "--input", input_path, f"--sentencepiece-model {tmp_path}/spm.model")
    assert result.stdout.splitlines() == expected
    model = TransformerModel.from_pretrained(tmp_path, "simple-epoch.pt", bpe="sentencepiece")
    assert model.translate(lines, source_lang="fr") == expected

    write_lines(input_path, lines[:1])
    for command in ("translate", "interactive"):
        message = get_error_message(command, flags, "--input", input_path)
        assert "% of the tokens are <unk>" in message
        assert "--sentencepiece-model" in message


def test_flags_extend_a_partially_stored_text_pipeline(test_data, tmp_path):
    corpus = test_data / "data/iwslt14"
    path_flags = f"--trainpref {corpus}/test500.bpe.de-en --destdir {tmp_path}/bin"
    run_command("preprocess", "-s de -t en --tokenizer moses", path_flags)
    run_command("train", tmp_path / "bin", BILINGUAL, "--max-update 1 --disable-validation --save-dir", tmp_path)
    input_path = write_lines(tmp_path / "in", ["Wissen Sie, was?"])
    flags = f"--path {tmp_path}/checkpoint_last.pt --input {input_path} --max-len-b 2"
    result = run_command("interactive", flags, f"--lowercase --bpe-codes {corpus}/bpe10k.codes")
    assert result.get_texts("S") == ["wissen sie , was ?"]


def test_mismatched_subword_model_or_dictionary_is_rejected(golden, test_data, data, tmp_path):
    lines = [*read_lines(test_data / "data/multi30k/val.de")[:9], "Mail an a@@ b"]
    input_path = write_lines(tmp_path / "in", lines)
    flags = f"{golden}/data-bin --path {golden}/models/simple-epoch.pt -s de -t en --input {input_path}"
    assert "looks like raw text" in get_error_message("translate", flags)
    for subword_flags in (
        f"--sentencepiece-model {data}/sentencepiece.model",
        f"--bpe-codes {test_data}/data/iwslt14/bpe10k.codes",
    ):
        assert "does not contain the subwords" in get_error_message("translate", flags, subword_flags)
    reversed_dictionary = write_lines(tmp_path / "dict", read_lines(golden / "text/dict.txt")[::-1])
    message = get_error_message("translate", flags, "--fixed-dictionary", reversed_dictionary)
    assert "dict.de.txt is not the dictionary" in message


def test_score_rejects_raw_targets_without_a_subword_model(golden):
    model = TransformerModel.from_pretrained(golden / "models", "bilingual.pt", "../data-bin")
    with pytest.raises(ValueError, match=r"the translations: .* raw text"):
        model.score("▁Ein ▁Hund", "A dog runs.")
