"""Measure tag placement on tagged parallel text. docs/markup.md defines the metrics.

python -m scripts.benchmark.markup --path google-t5/t5-small --source tagged.en --reference tagged.de -s en -t de
"""

import argparse
import html
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lxml import etree
from sacrebleu import corpus_chrf

from fairseq.hub import TransformerModel
from fairseq.utils.text_files import read_lines
from scripts.benchmark.commands import format_table

TAG, WORD = re.compile(r"<[^<>]+>"), re.compile(r"\w+|[^\w\s]")
# The alignment's constants were tuned on the odd lines, counted from 1.
PARTS = {"test": slice(1, None, 2), "tuning": slice(0, None, 2)}

type TaggedSpan = tuple[str, str]  # an element's name, and its words in lower case


def remove_tags(fragment: str) -> str:
    return html.unescape(TAG.sub("", fragment))


def split_words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def list_spans(fragment: str) -> list[TaggedSpan]:
    elements = etree.fromstring(f"<root>{fragment}</root>").iterdescendants()
    return [(element.tag, " ".join(split_words("".join(element.itertext())))) for element in elements]


def list_proportional_spans(source: str, translation: str) -> list[TaggedSpan]:
    """The baseline: each element of `source` covers the words at the same relative positions in `translation`."""
    words = split_words(translation)
    scale = len(words) / len(split_words(remove_tags(source)))
    start_tags = [tag for tag in TAG.finditer(source) if not tag[0].startswith("</")]
    spans = []
    for tag, (name, text) in zip(start_tags, list_spans(source), strict=True):
        first_index = len(split_words(remove_tags(source[: tag.start()])))
        start, end = round(first_index * scale), round((first_index + len(text.split())) * scale)
        spans.append((name, " ".join(words[start : max(end, start + 1)])))
    return spans


def list_reachable_spans(reference: str, translation: str) -> list[TaggedSpan]:
    """Return the spans of `reference` whose words are consecutive words of `translation`."""
    text = f" {' '.join(split_words(translation))} "
    return [(name, words) for name, words in list_spans(reference) if f" {words} " in text]


def count_matches(actual: Sequence[list[TaggedSpan]], expected: Sequence[list[TaggedSpan]]) -> int:
    return sum((Counter(left) & Counter(right)).total() for left, right in zip(actual, expected, strict=True))


def is_valid(output: str, source: str) -> bool:
    """Return whether `output` is well-formed XML with exactly the tags of `source`."""
    try:
        list_spans(output)
    except etree.XMLSyntaxError:
        return False
    return Counter(TAG.findall(output)) == Counter(TAG.findall(source))


def measure_placement(model: TransformerModel, sources: list[str], references: list[str]) -> dict[str, str]:
    outputs = model.translate(sources, tag_handling="xml")
    texts, plain_texts = list(map(remove_tags, outputs)), model.translate(list(map(remove_tags, sources)))
    plain_references = [list(map(remove_tags, references))]
    reachable_spans = list(map(list_reachable_spans, references, texts))
    reachable_count, span_count = sum(map(len, reachable_spans)), sum(len(list_spans(line)) for line in references)
    match_count = count_matches(list(map(list_spans, outputs)), reachable_spans)
    baseline_count = count_matches(list(map(list_proportional_spans, sources, texts)), reachable_spans)
    return {
        "Lines with valid tags": f"{sum(map(is_valid, outputs, sources))} of {len(sources)}",
        "Reachable spans": f"{reachable_count} of {span_count}",
        "Matches among reachable spans": f"{match_count / reachable_count:.1%}",
        "The same, by proportional position": f"{baseline_count / reachable_count:.1%}",
        "Matches among all spans": f"{match_count / span_count:.1%}",
        "chrF with the tags removed": f"{corpus_chrf(texts, plain_references).score:.2f}",
        "chrF of plain text": f"{corpus_chrf(plain_texts, plain_references).score:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", required=True, help="the model")
    parser.add_argument("--source", type=Path, required=True, help="one XML fragment in each line")
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("-s", "--source-lang", required=True)
    parser.add_argument("-t", "--target-lang", required=True)
    parser.add_argument("--part", choices=PARTS, default="test")
    parser.add_argument("--int8", action="store_true")
    arguments = parser.parse_args()
    model = TransformerModel.from_pretrained(
        arguments.path, source_lang=arguments.source_lang, target_lang=arguments.target_lang, int8=arguments.int8
    )
    part = PARTS[arguments.part]
    sources, references = (list(read_lines(path))[part] for path in (arguments.source, arguments.reference))
    metrics = measure_placement(model, sources, references)
    print(format_table(["Figure", arguments.reference.name], [list(row) for row in metrics.items()]))


if __name__ == "__main__":
    main()
