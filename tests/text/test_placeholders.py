"""Masking placeholders and addresses, and restoring them in a model's output."""

import pytest

from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from fairseq.text.placeholders import has_reordered_arguments, mask_items, may_have_items, unmask_items
from fairseq.text.source_spans import SpanFinder
from fairseq.text.span_restoration import UNKNOWN, restore_spans

ITEMS = [
    *"%s %d %1$s %(name)d %(a.b)s %.2f %-5s %02d %lld %@ %% %1 %PATH% {} {0} {name} {0:.2f} {a.b[0]!r}".split(),
    *"{{x}} {{{x}}} ${x} ${{x}} %{x} #{x} a.b+c@example.org www.example.org https://example.org/a%20b?c=1&d=%s".split(),
    *["{{  user.name | upper }}", "{% if a %}", "{ $name }", "{n, number, integer}"],
    *["https://example.org/users/{id}", "https://example.org/Python_(language)"],
]


@pytest.mark.parametrize("template", ["See {} now.", "See ({}).", '<a href="{}">b</a>', "请看{}谢谢"])
def test_items_are_masked_whole(template):
    for item in ITEMS:
        text, items = template.format(item), []
        assert unmask_items(mask_items(text, items), items) == text
        assert items == [item]
        assert may_have_items(text)


@pytest.mark.parametrize(
    "item", ["https://a.org/wiki/東京", "https://a.org/#Москва_(река)", "<a@b.org>", "HTTP://A.ORG"]
)
def test_address_includes_its_path_and_brackets(item):
    mask_items(f"See {item}.", items := [])
    assert items == [item]


@pytest.mark.parametrize(
    "text",
    [
        "50% sure",
        "50%sure",
        "50 % de plus",
        "20%off",
        "eine 5 %ige Lösung",
        "%50 indirim",
        "{a, b}",
        "$5 @ noon",
        "5%-",
    ],
)
def test_ordinary_text_is_not_masked(text):
    assert mask_items(text, []) == text


@pytest.mark.parametrize(
    ("source", "model_input", "model_output", "expected"),
    [
        ("%s sah {a}.", "X1 sah X2.", "X2 was seen by X1.", "{a} was seen by %s."),
        ("%s sah %s.", "X1 sah X2.", "X1 saw X2 and X2 X1.", "%s saw %s and."),
        ("er sah %s nie.", "er sah X1 nie.", "he never saw x 1.", "he never saw %s."),
        ("er sah %s nie.", "er sah X1 nie.", "he never saw ?.", "he never saw %s."),
        ("er sah %s nie.", "er sah X1 nie.", "he saw nothing.", "he saw %s nothing."),
        ("er sah %s.", "er sah X1.", "he saw X1 %s www.a.de", "he saw %s"),
        ("X1 sah %s.", "X1 sah X2.", "X1 saw X2.", "X1 saw %s."),
        ("er ist {0}px breit.", "er ist X1 px breit.", "it is X1 px wide.", "it is {0}px wide."),
        ("er sah %s%d.", "er sah X1.", "he saw X1.", "he saw %s%d."),
        ("an {0}@a.de", "an X1@a.de", "to X1@a.de", "to {0}@a.de"),
        ("er sah www.Ä.de nie.", "er sah X1 nie.", "he never saw X1.", "he never saw www.Ä.de."),
        ("er sah \U000f0001 %s.", "er sah X1 X2.", "he saw X1 X2.", "he saw \U000f0001 %s."),
    ],
)
def test_each_item_is_restored_once(source, model_input, model_output, expected):
    """The vocabulary consists of single characters. In `model_output`, ? represents <unk>."""
    dictionary = Dictionary([*SPECIAL_SYMBOLS, *"abcdefghijklmnopqrstuvwxyzX12.@"])
    finder, items = SpanFinder(lambda texts: list(map(" ".join, texts)), dictionary, "de", "", False), []
    masked_source = mask_items(source, items)
    text, spans = finder.extract_spans(masked_source)
    assert text == model_input
    assert unmask_items(restore_spans(model_output.replace("?", UNKNOWN), masked_source, spans), items) == expected


@pytest.mark.parametrize("item", [r"C:\temp\a.txt", r"C:\Program Files (x86)\App", r"\\host\share", r"\n"])
def test_windows_path_is_one_item(item):
    mask_items(text := f"Open {item}.", items := [])
    assert items == [item]
    assert may_have_items(text)


@pytest.mark.parametrize(
    ("text", "expected"), [("%s %d", True), ("{} {:.2f}", True), ("%1$s %2$d", False), ("%s %% {0} {a}", False)]
)
def test_only_positional_arguments_must_keep_their_order(text, expected):
    masked_text = mask_items(text, items := [])
    assert not has_reordered_arguments(masked_text, items)
    assert has_reordered_arguments(masked_text[::-1], items) == expected
