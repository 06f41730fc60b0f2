"""Time fairseq-adapt with its defaults on a TMX of Multi30k's first training pairs, and score the adapter.

    python -m scripts.benchmark.adaptation MULTI30K WORK_DIRECTORY

MULTI30K has train.LANG and test_2016_flickr.LANG, for en and de.
"""

import argparse
import resource
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

from lxml import etree

from fairseq import api
from fairseq.adaptation.output_directory import OutputDirectory
from fairseq.adaptation.record import AFTER, BEFORE
from fairseq.documents.xml_reader import XML_LANG
from fairseq.results import SystemResult
from fairseq.utils.text_files import read_lines
from scripts.benchmark.commands import format_table

LANGUAGES = "en", "de"


def write_tmx(path: Path, corpus_directory: Path, pair_count: int) -> None:
    root = etree.Element("tmx", version="1.4")
    etree.SubElement(root, "header", srclang=LANGUAGES[0], segtype="sentence", datatype="plaintext")
    body = etree.SubElement(root, "body")
    pairs = zip(*(read_lines(corpus_directory / f"train.{language}") for language in LANGUAGES), strict=True)
    for pair in islice(pairs, pair_count):
        unit = etree.SubElement(body, "tu")
        for language, text in zip(LANGUAGES, pair, strict=True):
            etree.SubElement(etree.SubElement(unit, "tuv", {XML_LANG: language}), "seg").text = text
    path.write_bytes(etree.tostring(root, encoding="utf-8", xml_declaration=True, pretty_print=True))


def format_scores(title: str, before: SystemResult, after: SystemResult) -> list[str]:
    cells = [f"{title} ({len(before.translations):,} sentences)"]
    for metric in ("chrf", "bleu"):
        old_score, new_score = getattr(before, metric), getattr(after, metric)
        p_value = after.p_values[BEFORE][metric]
        cells += [f"{old_score:.1f}", f"{new_score:.1f}", f"{new_score - old_score:+.2f} (p = {p_value:.3f})"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("work_directory", type=Path, help="must not exist")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--pair-count", type=int, default=5000)
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True)
    tmx_path, output = arguments.work_directory / "client.tmx", OutputDirectory(arguments.work_directory / "client")
    write_tmx(tmx_path, arguments.multi30k, arguments.pair_count)

    source, target = LANGUAGES
    flags = ["--model", arguments.model, "--corpus", tmx_path, "-s", source, "-t", target, "--output", output.path]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fairseq.cli", "adapt", *flags], check=True)
    seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)

    record = output.load_record()
    assert record
    result = api.evaluate(
        system={BEFORE: arguments.model, AFTER: [arguments.model, output.adapter_path]},
        testpref=arguments.multi30k / "test_2016_flickr",
        source_lang=source,
        target_lang=target,
    )
    flickr_results = (result.systems[name][f"{source}-{target}"] for name in (BEFORE, AFTER))
    rows = [format_scores("Held out", record.before, record.after), format_scores("test_2016_flickr", *flickr_results)]
    print(f"\nfairseq-adapt took {seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time\n")
    print(format_table(["Test set", "chrF before", "After", "Gain", "BLEU before", "After", "Gain"], rows))


if __name__ == "__main__":
    main()
