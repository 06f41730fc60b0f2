"""--glossary and --constraints, through the commands and the Python API."""

import pytest
from helpers import get_error_message, run_command, write_lines

from fairseq.models.transformer import TransformerModel

GLOSSARY = ["owner\tEigentümer", "change\tÄnderung", "car\tавтомобиль", "dog\tHund"]


@pytest.fixture(scope="module")
def t5_model():
    return TransformerModel.from_pretrained("google-t5/t5-small", source_lang="en", target_lang="de", beam=2)


def test_real_model_puts_each_term_once_where_its_translation_belongs(t5_model, tmp_path):
    path = write_lines(tmp_path / "terms.tsv", GLOSSARY)
    lines = ["The owner of the shop is old.", "This change is good.", "The car is red.", "The dog sleeps.", "It rains."]
    plain, actual = t5_model.translate(lines), t5_model.translate(lines, glossary=path)
    assert "Eigentümer" not in plain[0]
    for translation, term, ending in zip(
        actual, ["Eigentümer", "Änderung", "автомобиль"], ["alt.", "gut.", "rot."], strict=False
    ):
        assert (translation.split().index(term), translation.count(term)) == (1, 1)
        assert translation.endswith(ending)
    assert actual[3:] == plain[3:]
    tagged = t5_model.translate("The <b>owner</b> is old.", glossary=path, tag_handling="html")
    assert tagged == "Der <b>Eigentümer</b> ist alt."


def test_model_that_cannot_copy_gets_terms_from_constrained_search(parent, german_sentences, tmp_path):
    lines = german_sentences[:6]
    source_word, flags = lines[0].split()[1], f"-s de -t en --beam 1 --path {parent} --input"
    input_path = write_lines(tmp_path / "input", lines)
    plain = run_command("translate", flags, input_path).stdout.splitlines()
    target_word = "teacher"
    assert target_word not in plain[0]
    path = write_lines(tmp_path / "terms.tsv", [f"{source_word}\t{target_word}"])
    actual = run_command("translate", flags, input_path, "--glossary", path).stdout.splitlines()
    assert target_word in actual[0]
    for line, translation, plain_translation in zip(lines, actual, plain, strict=True):
        assert source_word.lower() in line.lower() or translation == plain_translation
    assert "absent.tsv" in get_error_message("translate", flags, input_path, "--glossary", tmp_path / "absent.tsv")


@pytest.mark.parametrize("flag", ["--constraints", "--constraints unordered"])
def test_interactive_reads_and_prints_constraints(parent, german_sentences, tmp_path, flag):
    first, second = "teacher", "white boat"
    lines = [
        f"{german_sentences[0]}\t{first}\t\t{second}",
        f"{german_sentences[0]}\t{second}\t{first}",
        german_sentences[1],
    ]
    flags = f"-s de -t en --remove-bpe sentencepiece --path {parent} --input {write_lines(tmp_path / 'input', lines)}"
    result = run_command("interactive", flag, flags)
    constraint_lines = [line for line in result.stdout.splitlines() if line.startswith("C-")]
    assert constraint_lines == [f"C-0\t{first}", f"C-0\t{second}", f"C-1\t{second}", f"C-1\t{first}"]
    texts = result.get_texts()
    assert all(first in text and second in text for text in texts[:2])
    if flag == "--constraints":
        assert second in texts[0].partition(first)[2]
        assert first in texts[1].partition(second)[2]
        assert texts[2] == run_command("interactive", flags).get_texts()[2]
        assert "does not go with --sampling" in get_error_message("interactive", flag, "--sampling", flags)
        assert "use --glossary" in get_error_message("translate", flag, flags)
    else:
        assert texts[0] == texts[1]
