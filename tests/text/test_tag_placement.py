"""Parsing fragments and placing their tags, with a simulated model."""

import html
import random
import re
import time
from collections import Counter

import numpy as np
import pytest
from lxml import etree

from fairseq.config.markup import MarkupConfig
from fairseq.errors import UserError
from fairseq.text.markup.fragment import MAX_INLINE_DEPTH, parse_fragment
from fairseq.text.markup.placement import place_tags
from fairseq.text.placeholders import MARKER
from fairseq.text.word_alignment import Alignment, SentencePair, TokenAttention

TAG = re.compile(r"<!--.*?-->|<[^<>]+>")
WORDS = [
    "one",
    "two",
    "three",
    "a",
    "7",
    ",",
    ".",
    "&amp;",
    "&lt;",
    "北京",
    "\u0301",
    "%1$s",
    "{x}",
    "\n",
    " ",
    " ",
    " ",
    " ",
]
INLINE_NAMES = ["b", "i", "g", "a", "term"]
LEAVES = ['<x id="1"/>', "<br/>", "<!-- c -->", "<code>f()</code>", '<ph id="2">{0}</ph>', "<b></b>", "<?pi a?>"]


def translate_fragment(fragment, translate_run, syntax="xml", ignore_tags=()):
    """`translate_run` returns the sentence pairs of a run's text."""
    parts = parse_fragment(fragment, MarkupConfig(tag_handling=syntax, ignore_tags=ignore_tags))
    return "".join(
        part if isinstance(part, str) else place_tags(part, Alignment(translate_run(part.text), " ")) for part in parts
    )


def reverse_words(text):
    """Translate into upper case with the words in reverse order, with exact attention."""
    words = text.split()
    target_words = [word.upper() for word in reversed(words)]
    attention = TokenAttention(words, target_words, np.eye(len(words))[::-1])
    return [SentencePair(text, " ".join(target_words), attention)]


@pytest.mark.parametrize(
    ("fragment", "expected"),
    [
        ("a <b>b c</b> d e", "E D <b>C B</b> A"),
        ("<b>a <i>b</i></b> c <u>d</u>", "<u>D</u> C <b><i>B</i> A</b>"),
        ("  <b> a b </b>\n", "  <b> B A </b>\n"),
        ("a &amp; b &lt; c > d & e", "E &amp; D &gt; C &lt; B &amp; A"),
        ("a &product; &#228; b", "B Ä &product; A"),
        ('a <g title="x > y">b</g> c d', 'D C <g title="x > y">B</g> A'),
        ("a <code>x <b>y</b></code> b c", "C B <code>x <b>y</b></code> A"),
        ("a <q translate='no'>x y</q> b", "B <q translate='no'>x y</q> A"),
        ('a <mrk mtype="protected">x</mrk> b', 'B <mrk mtype="protected">x</mrk> A'),
        ('a <x id="1"/> b c', 'C B <x id="1"/> A'),
        ('a <x id="1"></x> b c', 'C B <x id="1"></x> A'),
        ('a <x id="1"/>b<x id="2"/> c d', 'D C <x id="1"/>B<x id="2"/> A'),
        ('a <ph id="1">&lt;br/></ph> <ph>b</ph>', '<ph>B</ph> <ph id="1">&lt;br/></ph> A'),
        (
            'a <bpt id="1">&lt;b></bpt>b c<ept id="1">&lt;/b></ept> d e',
            'E D <bpt id="1">&lt;b></bpt>C B<ept id="1">&lt;/b></ept> A',
        ),
        ('<sc id="1"/>a b<ec startRef="1"/> c', 'C <sc id="1"/>B A<ec startRef="1"/>'),
        ("a <!-- <b> -->b c d", "D C <!-- <b> -->B A"),
        ("a <![CDATA[x < y]]> b", "B <![CDATA[x < y]]> A"),
        ("<s><![CDATA[a & <b>b</b> c d]]></s>", "<s><![CDATA[D C <b>B</b> & A]]></s>"),
        ("<doc><name>a b</name><note>c d</note></doc>", "<doc><name>B A</name><note>D C</note></doc>"),
        ("<g>a</g> <g id='2'>b</g>", "<g id='2'>B</g> <g>A</g>"),
        ("<b>a b\r\nc d</b>", "<b>B A\r\nD C</b>"),
        ("</i>a b<b>", "</i>B A<b>"),
        ("a <a href='#'>http://a.de/?b=1&amp;c=2</a> b", "B <a href='#'>http://a.de/?b=1&amp;c=2</a> A"),
    ],
)
def test_xml_tags_follow_their_words(fragment, expected):
    assert translate_fragment(fragment, reverse_words) == expected


@pytest.mark.parametrize(
    ("fragment", "expected"),
    [
        ("<P>a\n  b<BR>c d<p>e f", "<P>B A<BR>D C<p>F E"),
        ("<ul>\n <li>a b\n <li><b>c</B> d\n</ul>", "<ul>\n <li>B A\n <li>D <b>C</B>\n</ul>"),
        ("<nav><a>a b</a> <a>c</a></nav>", "<nav><a>B A</a> <a>C</a></nav>"),
        ("a <img src=x.png> b c", "C B <img src=x.png> A"),
        ("<script>if (a<b) c('</p>')</script>a b", "<script>if (a<b) c('</p>')</script>B A"),
        ("<!DOCTYPE html><title>a b</title>", "<!DOCTYPE html><title>B A</title>"),
        ("<div translate=no><p>a b</p></div>c d", "<div translate=no><p>a b</p></div>D C"),
        ("<p class='x notranslate'>a b<p>c d", "<p class='x notranslate'>a b<p>D C"),
        ("<p>&nbsp;a b&nbsp;</p>", "<p>&nbsp;B A&nbsp;</p>"),
        ("a <Name>x y</Name> b", "B <Name>x y</Name> A"),
    ],
)
def test_html_blocks_are_boundaries(fragment, expected):
    assert translate_fragment(fragment, reverse_words, "html", ("NAME",)) == expected


def generate_fragment(rng, depth=0):
    parts = []
    for _ in range(rng.randrange(9 - 2 * depth)):
        if (draw := rng.random()) < 0.2 and depth < 4:
            name = rng.choice([*INLINE_NAMES, "p"])
            parts.append(f'<{name} id="{rng.getrandbits(32)}">{generate_fragment(rng, depth + 1) or " "}</{name}>')
        else:
            parts.append(rng.choice(LEAVES if draw < 0.3 else WORDS))
    return "".join(parts)


def create_random_model(rng, outputs):
    """Return a model that keeps only the markers. It appends its translations to `outputs`."""

    def translate_run(text):
        pairs, words = [], text.split()
        while words:
            source_words, words = words[: (length := rng.randint(1, 6))], words[length:]
            source = " ".join(source_words)
            target_words = MARKER.findall(source) + rng.choices(
                ["eins", "one", "<", "&", ".", "京"], k=rng.randrange(6)
            )
            rng.shuffle(target_words)
            weights = np.random.default_rng(rng.getrandbits(32)).random((len(target_words), len(source_words))) ** 8
            attention = rng.choice([None, TokenAttention(source_words, target_words, weights)])
            pairs.append(SentencePair(source, rng.choice(["", " "]).join(target_words), attention, rng.random() < 0.8))
        outputs.extend(pair.target for pair in pairs)
        return pairs

    return translate_run


def list_parent_ids(fragment):
    """Return the id of each generated element with that of its parent. lxml rejects a fragment that is ill-formed."""
    elements = etree.fromstring(f"<root>{fragment}</root>").iter(*INLINE_NAMES, "p")
    return {element.get("id"): element.getparent().get("id") for element in elements if element.get("id")}


@pytest.mark.parametrize("syntax", ["xml", "html"])
def test_random_fragments_keep_their_tags_and_hierarchy(syntax):
    rng = random.Random(0)
    for _ in range(500):
        fragment, outputs = generate_fragment(rng), []
        actual = translate_fragment(fragment, create_random_model(rng, outputs), syntax)
        assert Counter(TAG.findall(actual)) == Counter(TAG.findall(fragment)), fragment
        assert list_parent_ids(actual) == list_parent_ids(fragment), fragment
        assert [actual.count(item) for item in ("%1$s", "{x}")] == [fragment.count(item) for item in ("%1$s", "{x}")]
        assert html.unescape(TAG.sub("", actual)).count("eins") == "".join(outputs).count("eins")


def test_unbalanced_tags_keep_their_order():
    rng = random.Random(0)
    for _ in range(500):
        tags = rng.choices(["<b>", "</b>", "<i>", "</i>"], k=rng.randrange(6))
        tags.insert(rng.randint(0, len(tags)), rng.choice(["<u>", "</u>"]))
        fragment = " word ".join(["", *tags, ""])
        assert TAG.findall(translate_fragment(fragment, create_random_model(rng, []))) == tags


def test_random_characters_survive_an_identity_translation():
    rng = random.Random(0)
    alphabet = [
        *"<>/\"'=!?- ab\n\x1c\U000f0000",
        "<b>",
        "</b>",
        "<!--",
        "-->",
        "<![CDATA[",
        "]]>",
        "<script>",
        "<p",
    ]
    for _ in range(2000):
        fragment = "".join(rng.choices(alphabet, k=rng.randrange(16)))
        actual = translate_fragment(fragment, lambda text: [SentencePair(text, text)], rng.choice(["xml", "html"]))
        assert "".join(html.unescape(actual).split()) == "".join(fragment.split()), fragment


@pytest.mark.parametrize(
    "unit", ["<a ", '<a b="', "<?", "<!", "<b>a ", "</b>a ", "a <b>b</b> ", "&a", "{{", "<code><p>"]
)
def test_time_is_linear_in_the_input_length(unit):
    def measure_seconds(count):
        start_time = time.process_time()
        translate_fragment(unit * count, lambda text: [SentencePair(text, text)])
        return time.process_time() - start_time

    assert measure_seconds(4000) < 30 * measure_seconds(400) + 0.05


def test_deep_nesting_is_refused():
    depth = MAX_INLINE_DEPTH + 1
    with pytest.raises(UserError, match="nested more than 100 levels"):
        translate_fragment("a <b>" * depth + "b" + "</b>" * depth, reverse_words)
