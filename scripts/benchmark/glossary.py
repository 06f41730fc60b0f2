"""Measure term use, chrF and speed with a glossary. docs/glossaries.md defines the figures.

python -m scripts.benchmark.glossary --path google-t5/t5-small --data terms/dinu-iate414 -s en -t de

DATA.SOURCE and DATA.TARGET are parallel text. Each line of DATA.terms.jsonl is a list such as
[{"en": "prize", "de": "Preisgeld"}].
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sacrebleu import corpus_chrf

from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.lang_pair import LangPair
from fairseq.hub import TransformerModel
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.ops.device import configure_allocator
from fairseq.text.glossary import Glossary
from fairseq.utils.text_files import read_lines
from scripts.benchmark.commands import format_table

# The method was chosen on the odd lines, counted from 1.
PARTS = {"test": slice(1, None, 2), "tuning": slice(0, None, 2), "all": slice(None)}
UNUSED_ENTRY_COUNT = 100_000
BEAM = 4

type Terms = list[tuple[str, str]]


def format_term_use(translations: Sequence[str], terms: Sequence[Terms]) -> str:
    """A term is used if the translation contains it, in any letter case."""
    uses = [
        target.lower() in translation.lower()
        for translation, line_terms in zip(translations, terms, strict=True)
        for _, target in line_terms
    ]
    return f"{sum(uses) / len(uses):.1%}"


def load_translate_function(arguments: argparse.Namespace) -> Callable[[list[str], list[Glossary | None]], list[str]]:
    """`Translator` accepts a glossary for each line, unlike the commands."""
    configure_allocator()
    engine = TransformerModel.from_pretrained(arguments.path, int8=arguments.int8, fast=arguments.fast)._engine
    direction = engine.get_direction(LangPair(arguments.source_lang, arguments.target_lang))
    search = engine.resolve_search(SearchConfig.from_values({"beam": BEAM}))

    def translate(lines: list[str], glossaries: list[Glossary | None]) -> list[str]:
        translator = Translator(engine, OutputConfig(), "the input", SentenceSplittingConfig())
        requests = [
            TranslationRequest(line, direction, search, glossary=glossary)
            for line, glossary in zip(lines, glossaries, strict=True)
        ]
        return [result.text for result in translator.translate(requests)]

    return translate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("-s", "--source-lang", required=True)
    parser.add_argument("-t", "--target-lang", required=True)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--fast", action="store_true")
    arguments = parser.parse_args()
    source, target = arguments.source_lang, arguments.target_lang
    lines, references, term_lines = (
        list(read_lines(Path(f"{arguments.data}.{suffix}"))) for suffix in (source, target, "terms.jsonl")
    )
    terms = [[(term[source], term[target]) for term in json.loads(line)] for line in term_lines]
    unused_glossary = Glossary((f"the unused{index}", "unused") for index in range(UNUSED_ENTRY_COUNT))
    conditions: dict[str, list[Glossary | None]] = {
        "none": [None] * len(lines),
        "each line's terms": list(map(Glossary, terms)),
        "all terms in one file": [Glossary(term for line_terms in terms for term in line_terms)] * len(lines),
        f"{UNUSED_ENTRY_COUNT:,} terms that do not occur": [unused_glossary] * len(lines),
    }
    translate = load_translate_function(arguments)
    translate(lines[:2], [None, None])  # compiles the kernels
    rows = []
    for name, glossaries in conditions.items():
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        translations = translate(lines, glossaries)
        seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        term_uses = (format_term_use(translations[part], terms[part]) for part in PARTS.values())
        scores = (f"{corpus_chrf(translations[part], [references[part]]).score:.2f}" for part in PARTS.values())
        rows.append([name, *term_uses, *scores, *(f"{value:.1f}" for value in seconds)])
    metric_names = [f"{metric}, {part}" for metric in ("Terms", "chrF") for part in PARTS]
    print(format_table(["Glossary", *metric_names, "Seconds", "CPU seconds"], rows))


if __name__ == "__main__":
    main()
