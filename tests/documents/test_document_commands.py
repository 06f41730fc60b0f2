"""fairseq-translate on documents, with a tiny model."""

import re

import pytest
from helpers import get_error_message, read_lines, run_command, write_lines

from fairseq import api

FLAGS = "-s de -t en --beam 1 --max-len-b 20 --path"


@pytest.fixture(scope="module")
def sentences(raw):
    return read_lines(raw / "test.de")[:3]


def test_document_gets_translations_of_plain_lines(parent, sentences, tmp_path):
    options = {"path": parent, "source_lang": "de", "target_lang": "en", "beam": 1, "max_len_b": 20}
    first, second, _ = (result.text for result in api.translate(sentences, **options))
    page = '\ufeff<html lang="{}">\r\n<p title="{}">{}</p><!-- {} -->'
    (path := tmp_path / "page.HTML").write_bytes(page.format("de", *sentences).encode("utf-16-le"))
    for _ in range(2):  # the second run replaces a UTF-16 file
        (result,) = api.translate(input=path, output=tmp_path / "out.html", **options)
    assert result.text == page.format("en", first, second, sentences[2])
    assert (tmp_path / "out.html").read_bytes() == result.text.encode("utf-16-le")


def test_inline_tags_and_glossary_apply(parent, sentences, tmp_path):
    first_word, other_words = sentences[0].split(maxsplit=1)
    path = write_lines(
        tmp_path / "a.xml",
        [
            f'<xliff><file><trans-unit><source><g id="1">{first_word}</g> {other_words}</source></trans-unit></file></xliff>'
        ],
    )
    glossary = write_lines(tmp_path / "terms.tsv", [f"{first_word}\tzebra"])
    output = run_command(
        "translate", FLAGS, parent, "--input-format xliff --input", path, "--glossary", glossary
    ).stdout
    target = re.search("<target[^>]*>(.*)</target>", output)[1]
    assert re.findall("<[^>]*>", target) == ['<g id="1">', "</g>"]
    assert "zebra" in target.lower()


def test_input_format_text_translates_lines(parent, sentences, tmp_path):
    path = write_lines(tmp_path / "lines.srt", sentences)
    assert "has no subtitle timing" in get_error_message("translate", FLAGS, parent, "--input", path)
    assert len(run_command("translate", FLAGS, parent, "--input-format text --input", path).stdout.splitlines()) == 3


def test_overlong_segment_is_reported_with_its_line(parent, sentences, tmp_path):
    lines = [f'msgid "{sentences[0]}"', 'msgstr ""', "", f'msgid "{"ab cd " * 2000}"', 'msgstr ""']
    flags = (
        FLAGS,
        parent,
        "--no-split-sentences --input",
        write_lines(tmp_path / "a.po", lines),
        "--output",
        tmp_path / "b.po",
    )
    assert re.search(r"a\.po, line 4: \d+ tokens", get_error_message("translate", *flags))
    assert not (tmp_path / "b.po").exists()
    assert "a.po, line 4: " in run_command("translate", *flags, "--skip-invalid-size-inputs-valid-test").stderr
    output_lines = read_lines(tmp_path / "b.po")
    assert (output_lines[0], output_lines[-3:]) == ("#, fuzzy", lines[-3:])
