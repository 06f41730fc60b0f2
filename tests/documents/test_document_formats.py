"""The document formats with a translator that converts to upper case, so that every other change is visible."""

import io
import re

import pytest
from babel.messages.pofile import read_po
from document_samples import DOCUMENT_SAMPLES, convert_to_upper_case, read_pairs, rewrite_file, split_sample
from lxml import etree

from fairseq.errors import UserError


@pytest.mark.parametrize(
    ("byte_order_mark", "encoding", "line_ending"),
    [("", "utf-8", "\n"), ("\ufeff", "utf-8", "\r\n"), ("\ufeff", "utf-16-le", "\r\n"), ("\ufeff", "utf-16-be", "\n")],
)
@pytest.mark.parametrize("name", DOCUMENT_SAMPLES)
def test_only_text_changes(tmp_path, name, byte_order_mark, encoding, line_ending):
    source, expected = (
        byte_order_mark + text.replace("\n", line_ending) for text in split_sample(DOCUMENT_SAMPLES[name])
    )
    (path := tmp_path / name).write_bytes(source.encode(encoding))
    assert rewrite_file(path).decode(encoding) == expected


@pytest.mark.parametrize("name", DOCUMENT_SAMPLES)
def test_skipped_units_leave_text_unchanged(tmp_path, name):
    source = split_sample(DOCUMENT_SAMPLES[name])[0]
    (path := tmp_path / name).write_text(source)
    lines = rewrite_file(path, translate=lambda unit, line_number: None).decode().split("\n")
    changed_lines = [line for line, original in zip(lines, source.split("\n"), strict=True) if line != original]
    assert all(re.match(r'<html|"(Language|Content-Type|Plural-Forms)', line) for line in changed_lines)


@pytest.mark.parametrize("name", ["version1.xlf", "version2.xlf", "messages.po"])
def test_machine_output_is_kept_but_not_trained_on(tmp_path, name):
    (path := tmp_path / name).write_text(expected := split_sample(DOCUMENT_SAMPLES[name])[1])
    assert rewrite_file(path, translate=lambda unit, line_number: "other").decode() == expected
    rejections = {rejection for _, target, rejection in read_pairs(path) if target.isupper()}
    assert rejections == {"fuzzy"}


@pytest.mark.parametrize(
    ("language", "expected"),
    [("ja", ["MANY"]), ("ru", ["ONE", "MANY", "MANY"]), ("ar", ["MANY", "ONE", "MANY", "MANY", "MANY", "MANY"])],
)
def test_template_gets_plural_forms_of_target_language(tmp_path, language, expected):
    (path := tmp_path / "a.po").write_text(
        'msgid ""\nmsgstr "MIME-Version: 1.0\\n"\n\nmsgid "one"\nmsgid_plural "many"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    )
    content = rewrite_file(path, f"en-{language}")
    catalog = read_po(io.BytesIO(content), abort_invalid=True)
    assert (list(catalog["one"].string), catalog.num_plurals, content.count(b"msgstr[")) == (
        expected,
        *[len(expected)] * 2,
    )


def test_legacy_encoding_is_kept(tmp_path):
    (path := tmp_path / "a.html").write_bytes(b'<meta charset="ISO-8859-1"><p>caf\xe9 &copy; \x80</p>')
    translated = rewrite_file(path, translate=lambda unit, line_number: "čaj é © €")
    assert translated == b'<meta charset="ISO-8859-1"><p>&#269;aj \xe9 &copy; \x80</p>'
    (path := tmp_path / "a.po").write_text(
        'msgid ""\nmsgstr ""\n"Content-Type: text/plain; charset=ISO-8859-1\\n"\nmsgid "tea"\nmsgstr ""'
    )
    with pytest.raises(UserError, match="cannot encode the translation's 'č'"):
        rewrite_file(path, translate=lambda unit, line_number: "čaj")


def test_subtitle_lines_of_one_sentence_are_translated_together(tmp_path):
    (path := tmp_path / "a.srt").write_text("00:00:01,000 --> 00:00:02,000\n- I saw Mr.\nSmith there.\n- Who?\n")
    translations = {"I saw Mr. Smith there.": "我在那里见到了史密斯先生。", "Who?": "谁？"}
    lines = rewrite_file(path, "en-zh", lambda unit, line_number: translations[unit.text]).decode().splitlines()
    assert lines[1:] == ["- 我在那里见到", "了史密斯先生。", "- 谁？"]


def test_document_in_another_language_is_refused(tmp_path):
    (path := tmp_path / "a.xlf").write_text(split_sample(DOCUMENT_SAMPLES["version2.xlf"])[1])
    with pytest.raises(UserError, match="declares en into de, and has no text from en into fr"):
        rewrite_file(path, "en-fr")


def test_other_tools_xliff_keeps_its_elements(test_data):
    for path in sorted((test_data / "data/samples").glob("xliff*/*")):
        languages = re.findall(r'(?:source-language|srcLang|target-language|trgLang)="([^"]+)"', path.read_text())
        original = etree.fromstring(path.read_bytes())
        translated = etree.fromstring(rewrite_file(path, ":".join([*languages, "de"][-2 - (len(languages) > 1) :][:2])))
        for name in ("source", "seg-source", "note", "alt-trans", "header"):
            before, after = (
                [etree.tostring(node, with_tail=False) for node in root.iter(f"{{*}}{name}")]
                for root in (original, translated)
            )
            assert before == after, path
        if "calibre" in path.name:  # its targets are copies of the sources
            assert "DEMONSTRATION OF DOCX SUPPORT" in "".join(translated.itertext())


def test_other_tools_catalogs_keep_their_translations(test_data):
    for path in sorted((test_data / "data/samples/po").glob("django*")):
        original, translated = (
            {(message.context, message.id): message for message in read_po(io.BytesIO(content)) if message.id}
            for content in (path.read_bytes(), rewrite_file(path, f"en-{path.stem[-2:]}"))
        )
        assert original.keys() == translated.keys()
        for key, message in original.items():
            is_empty = not any(message.string)
            assert (translated[key].fuzzy, translated[key].string != message.string) == (is_empty, is_empty), key


def test_other_tools_subtitles_keep_their_timings(test_data):
    for path in sorted((test_data / "data/samples/srt").iterdir()):
        assert rewrite_file(path, translate=lambda unit, line_number: unit.text) == path.read_bytes()
        encoding = "utf-16" if "utf-16" in path.name else "utf-8"
        original, translated = (
            path.read_bytes().decode(encoding),
            rewrite_file(path, translate=convert_to_upper_case).decode(encoding),
        )
        assert translated != original
        assert translated.upper().split() == original.upper().split()
        assert re.findall(r".*-->.*", translated) == re.findall(r".*-->.*", original)
