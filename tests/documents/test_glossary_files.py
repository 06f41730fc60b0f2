"""Reading glossaries from TSV, CSV and TBX."""

import pytest

from fairseq.config.lang_pair import LangPair
from fairseq.documents.glossary_files import parse_glossary, read_glossary
from fairseq.errors import UserError

EN_DE = LangPair("en", "de")
EXPECTED_ENTRIES = (("hard drive", "Festplatte"), ("yes, sir", "jawohl"))
TBX = """<martif><text><body>
<termEntry><langSet xml:lang="EN-us"><tig><term>hard <hi>drive</hi></term></tig></langSet><langSet xml:lang="de-DE">
<ntig><termGrp><term>Harddisk</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote></termGrp>
</ntig><tig><term>Festplatte</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en-US"><tig><term>yes, sir</term></tig></langSet>
<langSet xml:lang="fr"><tig><term>oui</term></tig></langSet><langSet xml:lang="de-DE"><tig><term>jawohl</term></tig>
</langSet></termEntry></body></text></martif>"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "hard drive\tFestplatte\n\nyes, sir\tjawohl\nuntranslated\t\n"),
        ("a.csv", '\ufeffhard drive,Festplatte\r\n"yes, sir",jawohl\r\n'),
        ("a.CSV", "Client terms\nGerman;Note;English\nFestplatte;n;hard drive\njawohl;;yes, sir\n"),
        ("a.tbx", TBX),
    ],
)
def test_formats_give_the_same_entries(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    assert read_glossary(tmp_path / name, EN_DE).entries == EXPECTED_ENTRIES


def test_tbx_3_maps_synonyms_to_the_preferred_term(test_data):
    path = test_data / "data/samples/tbx/ltac-v3-basic.tbx"
    assert ("galactic cluster", "cúmulo abierto") in read_glossary(path, LangPair("en", "es")).entries
    entries = read_glossary(path, LangPair("es", "en")).entries
    targets = [target for source, target in entries if source == "cúmulo abierto"]
    assert targets[0] == "open cluster"
    assert "galactic cluster" not in targets


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.tsv", "", "has no entry"),
        ("a.csv", "a,b\nc,d\nyes, sir,jawohl\n" + "e,f\n" * 4, "line 3: too many cells"),
        ("a.tsv", f"a\tb\nc\t{'d' * 2000}\n", "line 2: a term has more than 1,024"),
        ("a.tbx", TBX.replace("de-DE", "es"), "no terms in de; its languages are en-us, es, fr"),
        ("a.tbx", TBX[:-20], "not well-formed XML"),
    ],
    ids=range(5),
)
def test_faulty_file_is_reported(tmp_path, name, content, expected_error):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=expected_error):
        read_glossary(tmp_path / name, EN_DE)


def test_entries_are_parsed_from_a_string():
    assert (
        parse_glossary('hard drive,Festplatte\r\n"yes, sir",jawohl,en,de', ",", "entries").entries == EXPECTED_ENTRIES
    )
    with pytest.raises(UserError, match="entries, line 2: expected a source term and a target term"):
        parse_glossary("a\tb\nc\t\n", "\t", "entries")
