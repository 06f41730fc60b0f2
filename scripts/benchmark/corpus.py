"""Measure the speed and the peak memory of reading a large TMX file.

    python -m scripts.benchmark.corpus train.en train.de --gigabytes 1

The memory has distinct units, each a line of the two aligned files with a few more words from other lines.
"""

import argparse
import html
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.preprocessing.corpus import split_corpus
from fairseq.utils.logs import log_to_stream
from fairseq.utils.text_files import read_lines

_HEADER = '<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4">\n<header/>\n<body>\n'
_UNIT = """<tu creationdate="20240101T000000Z">
  <tuv xml:lang="EN-US"><seg>{}</seg></tuv>
  <tuv xml:lang="DE-DE"><seg>{}</seg></tuv>
</tu>
"""
_TAGGED_TEXT = '<bpt i="1">&lt;b&gt;</bpt>{}<ept i="1">&lt;/b&gt;</ept>'
_TAGGED_FRACTION = 0.1


def write_memory(path: Path, text_paths: list[Path], byte_count: float) -> int:
    """Return the number of units."""
    rows = list(zip(*(map(html.escape, read_lines(text_path)) for text_path in text_paths), strict=True))
    starts = [[" ".join(text.split()[:2]) for text in row] for row in rows]
    ends = [[" ".join(text.split()[-2:]) for text in row] for row in rows]
    generator, unit_count = random.Random(0), 0
    with path.open("wb") as stream:
        stream.write(_HEADER.encode())
        while stream.tell() < byte_count:
            template = _TAGGED_TEXT if generator.random() < _TAGGED_FRACTION else "{}"
            parts = zip(generator.choice(rows), generator.choice(starts), generator.choice(ends), strict=True)
            stream.write(
                _UNIT.format(*(f"{text} {template.format(start)} {end}" for text, start, end in parts)).encode()
            )
            unit_count += 1
        stream.write(b"</body>\n</tmx>\n")
    return unit_count


def measure_splitting(path: Path) -> dict[str, object]:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    corpus = split_corpus(CorpusFilesConfig(corpus=(path,), destdir=path.parent), LangPair("en", "de"), path.parent)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    unit_count = sum(corpus.split_sizes.values()) + sum(corpus.rejection_counts.values())
    return {
        "units": unit_count,
        "units_per_second": round(unit_count / seconds),
        "units_per_cpu_second": round(unit_count / cpu_seconds),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        **corpus.split_sizes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_paths", nargs=2, type=Path, metavar="TEXT", help="aligned English and German text")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--command", metavar="FLAGS", help="time all of fairseq-preprocess, with these extra flags")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "memory.tmx")
        unit_count = write_memory(path, arguments.text_paths, arguments.gigabytes * 1e9)
        if arguments.command is None:
            with log_to_stream(sys.stdout):
                print(json.dumps(measure_splitting(path)))
            return
        flags = f"--corpus {path} -s en -t de --destdir {directory}/data-bin {arguments.command}".split()
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fairseq.cli", "preprocess", *flags], check=True)
        seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{unit_count / seconds:,.0f} units/s, largest process {usage.ru_maxrss // 1024} MB")


if __name__ == "__main__":
    main()
