"""Each corpus format, as tools and people write it, gives the pairs that were written."""

import csv
import gzip
import io
import json
import random
import re

import pytest
from babel.messages.pofile import read_po
from document_samples import DOCUMENT_SAMPLES, format_tmx, read_pairs, rewrite_file, split_sample

from fairseq.config.lang_pair import LangPair
from fairseq.documents.po import read_po_pairs
from fairseq.errors import UserError

PAIRS = [("Hello, world", "Hallo; Welt"), ('Say "yes" & go', "Sag „ja“, Jürgen"), ("Press <Enter>", "Drücke <Enter>")]
EXPECTED = [(*pair, None) for pair in PAIRS]


def format_table(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


def format_json_lines(create_record):
    return "".join(json.dumps(create_record(*pair)) + "\n" for pair in PAIRS)


CORPUS_SAMPLES = {
    "memory.TMX": format_tmx(PAIRS),
    "flores-codes.xml": format_tmx([pair[::-1] for pair in PAIRS], ("deu_Latn", "eng_Latn")),
    "headerless.csv": format_table(PAIRS),
    "titled.csv": format_table(
        [["Export"], [], ["ID", "German", "English (US)"], *((1, de, en) for en, de in PAIRS)], delimiter=";"
    ),
    "roles.csv": "sep=|\n" + format_table([("source_text", "target_text"), *PAIRS], delimiter="|"),
    "quoted.tsv": format_table([("en_GB", "DE"), *PAIRS], delimiter="\t"),
    "memory_en-de.txt": "# A title\n" + "".join(f"{source}\t{target}\n" for source, target in PAIRS),
    "flat.jsonl": format_json_lines(lambda en, de: {"id": 1, "de": de, "en": en}),
    "nested.jsonl": format_json_lines(lambda en, de: {"translation": {"en": en, "de": de}}),
}


@pytest.mark.parametrize(("encoding", "suffix"), [("utf-8", ""), ("utf-8-sig", ".gz"), ("utf-16", "")])
@pytest.mark.parametrize("name", CORPUS_SAMPLES)
def test_format_gives_written_pairs(tmp_path, name, encoding, suffix):
    content = CORPUS_SAMPLES[name].encode(encoding)
    (path := tmp_path / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    assert read_pairs(path) == EXPECTED


@pytest.mark.parametrize("names", [("a.en", "a.de.gz"), ("a_en.txt", "a_de.txt"), ("source.txt", "target.txt")])
def test_aligned_files_are_paired_by_name(tmp_path, names):
    for name, lines in zip(names, zip(*PAIRS, strict=True), strict=True):
        content = "\r\n".join(lines).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read_pairs(tmp_path / names[1], tmp_path / names[0]) == EXPECTED
    (tmp_path / names[0]).write_text("one line\n")
    with pytest.raises(UserError, match=r"has 1 lines but .* has 3"):
        read_pairs(tmp_path / names[0], tmp_path / names[1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tmx", format_tmx([("a", "b", "c")], ("en-US", "en-GB", "de")), "line 3: en could be any of en-gb, en-us"),
        ("a.tmx", format_tmx(PAIRS, ("en", "fr")), "declares en, fr, and has no text from en into de"),
        ("a.tmx", format_tmx(PAIRS)[:-20], "line 5: not well-formed XML"),
        (
            "a.csv",
            "en-US,en-GB,de\na,b,c\n",
            r"en could be any of the columns 1 \(en-us\), 2 \(en-gb\); choose them with --columns",
        ),
        ("a.csv", "en,fr\na,b\n", r"among 1 \('en'\), 2 \('fr'\)"),
        ("a.tsv", "one\ttwo\tthree\n", "cannot tell which columns"),
        ("a.tsv", "one\ntwo, three\nfour\n", "has one column"),
        ("a.csv", 'en,de\n"open,b\nc,d\n', "line 2: a quoted cell is malformed"),
        ("a.csv", "en,de\ndoor,T\udcfcr\n", "line 2: not UTF-8"),
        ("a.jsonl", '{"english_side": "a", "other": "b"}\n', "among english_side, other"),
        ("a.po", 'msgid ""\nmsgstr "Language: fr\\n"\n', "declares any language into fr"),
        ("a.docx", "text", "cannot tell the format"),
    ],
)
def test_error_names_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        read_pairs(path)


@pytest.mark.parametrize("columns", [("B", "a"), ("3", "2")])
def test_columns_select_by_name_or_number(tmp_path, columns):
    header = [("id", "a", "b")] * (not columns[0].isdigit())
    (path := tmp_path / "a.csv").write_text(format_table([*header, *((1, de, en) for en, de in PAIRS)]))
    assert read_pairs(path, columns=columns) == EXPECTED


def test_dtd_and_entities_are_not_loaded(tmp_path):
    (tmp_path / "broken.dtd").write_text("<!not a declaration")
    (tmp_path / "other.txt").write_text("loaded")
    (path := tmp_path / "a.tmx").write_text(
        f'<!DOCTYPE tmx SYSTEM "{tmp_path}/broken.dtd" [<!ENTITY file SYSTEM "{tmp_path}/other.txt"><!ENTITY text "loaded">]>'
        '<tmx><body><tu><tuv lang="en"><seg>a &file; &text;</seg></tuv><tuv lang="de"><seg>&auml;</seg></tuv></tu></body></tmx>'
    )
    assert read_pairs(path) == [("a &file; &text;", "ä", None)]


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        ('A <bpt i="1">{\\b </bpt>bold<ept i="1">}</ept> <hi>word</hi>.', "A bold word."),
        ("First.<ph>&lt;br/&gt;</ph>Second <ph>&lt;img alt='<sub>text</sub>'&gt;</ph> part", "First. Second part"),
        ("Delete <ph>%(count)d</ph> files", "Delete %(count)d files"),
        ('&lt;a href="x"&gt;Tom&lt;/a&gt; &amp;amp; &lt;f0&gt;Jerry, if 1 &lt; 2', "Tom & Jerry, if 1 < 2"),
    ],
)
def test_inline_codes_are_removed(tmp_path, segment, expected):
    (path := tmp_path / "a.tmx").write_text(format_tmx([("SEGMENT", "Text")]).replace("SEGMENT", segment))
    assert read_pairs(path)[0][0] == expected


def test_other_tools_files_are_read(test_data):
    directory = test_data / "data/samples"
    assert read_pairs(directory / "tmx/lisa-2A.tmx", pair="en-fr")[0] == (
        "The big black cat sleeps.",
        "Le gros chat noir dors.",
        None,
    )
    assert read_pairs(directory / "tmx/lisa-1C.tmx", pair="en-GB-ja")[1][0] == "Second entry in UK English"
    assert read_pairs(directory / "xliff2/oasis-sample1.xlf", pair="de-en") == [
        ("Drücken Sie die TAB-TASTE.", "Press the TAB key.", None)
    ]
    rejections = [row[2] for row in read_pairs(directory / "xliff12/matecat-trados-stati.sdlxliff", pair="it-en")]
    assert rejections[:7] == [None, "fuzzy", None, "fuzzy", None, "fuzzy", None]
    assert [row[2] for row in read_pairs(directory / "po/omegat-fuzzy-plural.po")][:3] == [
        None,
        "fuzzy",
        "untranslated",
    ]


def test_catalog_is_read_as_babel_reads_it(test_data):
    path = test_data / "data/samples/po/django-de.po"
    expected = []
    for message in list(read_po(io.BytesIO(path.read_bytes())))[1:]:
        expected += (
            zip(message.id, message.string, strict=True) if message.pluralizable else [(message.id, message.string)]
        )
    assert [row[1:3] for row in read_po_pairs(path, LangPair("en", "de"))] == expected


FUZZ_SAMPLES = CORPUS_SAMPLES | {name: split_sample(sample)[0] for name, sample in DOCUMENT_SAMPLES.items()}
FUZZ_TOKENS = [
    b"",
    *b"< > \" ' \\ & ; , { } [ ] # --> msgid msgstr[3] </p> &x; <![CDATA[ \xff \x00 \\ud800 \xef\xbb\xbf".split(),
    b"\n",
    b"\r",
    b"\t",
]


# An element without children, an attribute, or a line without tags.
STRUCTURE = re.compile(rb'<[^<>]*/>|<([\w:-]+)[^<>]*>[^<>]*</\1>| [\w:-]+="[^"]*"|^[^<>\n]*\n', re.MULTILINE)


def mutate_bytes(content, generator):
    start, other_start = (generator.randrange(len(content) + 1) for _ in range(2))
    replacement = generator.choice([generator.choice(FUZZ_TOKENS), content[other_start : other_start + 30]])
    return content[:start] + replacement + content[start + generator.choice([0, 1, 10]) :]


def mutate_structure(content, generator):
    """Delete, repeat or replace one part, which usually keeps the syntax valid."""
    if not (parts := list(STRUCTURE.finditer(content))):
        return content
    part, other_part = generator.choices(parts, k=2)
    return content[: part.start()] + generator.choice([b"", part[0] * 2, other_part[0]]) + content[part.end() :]


@pytest.mark.parametrize("name", FUZZ_SAMPLES)
def test_damaged_file_is_read_or_refused(tmp_path, name):
    """Any exception other than UserError fails the test."""
    generator, path, accepted_count = random.Random(name), tmp_path / name, 0
    for _ in range(150):
        content = FUZZ_SAMPLES[name].encode()
        for _ in range(generator.randint(1, 3)):
            content = generator.choice([mutate_bytes, mutate_structure])(content, generator)
        path.write_bytes(content)
        for read in [read_pairs] * (path.suffix not in (".html", ".srt")) + [rewrite_file] * (name in DOCUMENT_SAMPLES):
            try:
                result = read(path)
            except UserError as error:
                assert str(path) in str(error)
                continue
            accepted_count += 1
            if read is read_pairs:
                assert not any(set(source + target) & set("\t\r\n\0") for source, target, _ in result)
            elif path.suffix in (".xlf", ".po"):  # the output is valid input
                path.write_bytes(result)
                assert rewrite_file(path) == result
                path.write_bytes(content)
    assert accepted_count


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_tmx_may_refer_to_control_characters(tmp_path, encoding):
    """The file is long enough for references to span the parser's chunks."""
    content = format_tmx([("e@mail", "E@Mail")] * 3000).replace("@", "&#x1E;&#11;&#x001f;&#x21;&#33;")
    (path := tmp_path / "memory.tmx").write_bytes(f"\ufeff{content}".encode(encoding))
    assert read_pairs(path) == [("e- \xad!!mail", "E- \xad!!Mail", None)] * 3000
