"""fairseq-preprocess --corpus: cleaning, splitting and language codes."""

import csv
import random
import string

import pytest
from helpers import get_error_message, read_directory, read_lines, run_command, write_lines

from fairseq import api
from fairseq.config.lang_pair import LangPair
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.preprocessing import corpus
from fairseq.preprocessing.near_duplicates import NeighborIndex, create_key


def create_pairs(count, seed=0):
    generator = random.Random(seed)
    sources = (
        " ".join("".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(7)) for _ in range(count)
    )
    return [(source, source[::-1]) for source in sources]


def write_table(path, pairs):
    return write_lines(path, ["en\tde", *map("\t".join, pairs)])


def split_sources(directory, pairs, **flags):
    """Return each split's sources, without binarizing them."""
    directory.mkdir(exist_ok=True)
    config = CorpusFilesConfig(corpus=(write_table(directory / "a.tsv", pairs),), destdir=directory, **flags)
    result = corpus.split_corpus(config, LangPair("en", "de"), directory)
    return {split: read_lines(result.get_text_path(split, 0)) for split in result.split_sizes}


def test_rejected_pairs_are_counted_and_listed(tmp_path):
    rejected = [
        ("empty", "=1+1", ""),
        ("untranslated", "Same text", "Same  text"),
        ("length_mismatch", "A sentence that is much longer than its translation", "Ja"),
        ("too_long", "word " * 500, "Wort " * 500),
        ("malformed", "door", "T\ufffdr"),
        ("duplicate", *create_pairs(1)[0]),
    ]
    accepted = [*create_pairs(200), ("Please save all of your open documents now", "请立即保存所有文档")]
    table = write_table(tmp_path / "a.tsv", accepted + [row[1:] for row in rejected])
    catalog = write_lines(tmp_path / "b.po", ["#, fuzzy", r'msgid "Say \"yes\""', 'msgstr "Ja"'])
    options = {"corpus": [table, catalog], "source_lang": "en", "target_lang": "de", "vocab_size": 320}
    summary = api.preprocess(destdir=tmp_path / "bin", **options).corpus
    reasons = [row[0] for row in rejected] + ["fuzzy"]
    assert summary.rejection_counts == dict.fromkeys(reasons, 1) | {"near_held_out": 0}
    assert sum(summary.split_sizes.values()) == len(accepted)
    rows = list(csv.DictReader(read_lines(summary.rejected_path), delimiter="\t"))
    assert [row["reason"] for row in rows] == reasons
    assert list(rows[0].values()) == ["empty", str(table), "203", "'=1+1", ""]
    assert list(rows[-1].values()) == ["fuzzy", str(catalog), "2", 'Say "yes"', "Ja"]
    for split, paths in summary.held_out_paths.items():
        held_out = set(zip(*map(read_lines, paths), strict=True))
        assert held_out <= set(accepted) and len(held_out) == summary.split_sizes[split] > 0
    assert api.preprocess(destdir=tmp_path / "fuzzy", keep_fuzzy=True, **options).corpus.rejection_counts["fuzzy"] == 0


def test_near_duplicates_of_held_out_sources_are_not_trained_on(tmp_path):
    pairs = create_pairs(300)
    variants = [(f"“{source.upper().replace('E', 'É')}” 12 %s!", target) for source, target in pairs]
    variants += [(source.replace(source[12:17], "other"), target) for source, target in pairs]
    splits = split_sources(tmp_path, pairs + variants)
    # The last word but one identifies a sentence and its variants.
    identifiers = {
        split: {source.lower().replace("é", "e").split()[5] for source in sources} for split, sources in splits.items()
    }
    assert min(map(len, identifiers.values())) > 10
    assert identifiers["train"].isdisjoint(identifiers["valid"] | identifiers["test"])


def test_held_out_sources_keep_their_split_when_corpus_grows(tmp_path):
    pairs = create_pairs(1500)
    before = split_sources(tmp_path / "before", pairs[:500])
    after = split_sources(tmp_path / "after", random.Random(0).sample(pairs, len(pairs)))
    assert all(set() < set(before[split]) < set(after[split]) for split in before)


def test_full_held_out_sets_do_not_change(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MAX_DEFAULT_SOURCES", 10)
    pairs = create_pairs(1500)
    before, appended = split_sources(tmp_path / "a", pairs[:500]), split_sources(tmp_path / "b", pairs)
    assert (len(before["test"]), before["test"], before["valid"]) == (10, appended["test"], appended["valid"])
    assert len(split_sources(tmp_path / "c", pairs, hold_out=0.05)["test"]) > 50
    flags = f"-s en -t de --vocab-size 320 --overwrite --destdir {tmp_path}/bin --corpus"
    for version in (pairs[:500], pairs[::-1]):  # in the same data-bin, the order does not matter either
        run_command("preprocess", flags, write_table(tmp_path / "a.tsv", version))
        assert set(read_lines(tmp_path / "bin/test.en-de.en.txt")) >= set(before["test"])


def test_earlier_sets_of_another_corpus_do_not_fill_new_sets(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MAX_DEFAULT_SOURCES", 10)
    write_lines(tmp_path / "test.en-de.en.txt", [source for source, _ in create_pairs(20, seed=1)])
    assert len(split_sources(tmp_path, create_pairs(500))["test"]) == 10


def test_tiny_or_repetitive_corpus_has_training_set(tmp_path):
    held_out_source = split_sources(tmp_path / "a", create_pairs(100))["test"][0]
    splits = split_sources(
        tmp_path / "b", [(f"{held_out_source} {index}", held_out_source.upper()) for index in range(20)]
    )
    assert [len(sources) for sources in splits.values()] == [20, 0, 0]


def test_neighbor_index_finds_every_one_word_edit():
    generator = random.Random(0)
    for _ in range(300):
        words = [f"w{letter}" for letter in generator.sample(string.ascii_lowercase, generator.randint(6, 12))]
        index = NeighborIndex([create_key(" ".join(words), "en")])
        position, edited = generator.randrange(len(words)), list(words)
        edited[position : position + generator.randint(0, 1)] = ["new"] * generator.randint(0, 1)
        assert index.has_neighbor(create_key(" ".join(edited), "en"))
        assert not index.has_neighbor(create_key(" ".join([*words[:-2], "two", "others"]), "en"))


@pytest.mark.parametrize("language", ["DE-at", "deu"])
def test_model_code_is_found(get_pretrained_directory, raw, tmp_path, language):
    options = {"source_lang": language, "target_lang": "en_GB", "pretrained": get_pretrained_directory("nllb")}
    result = api.preprocess(corpus=raw / "train.de-en", destdir=tmp_path, **options)
    assert (result.corpus.source_lang, result.corpus.target_lang) == ("deu_Latn", "eng_Latn")
    assert "train.deu_Latn-eng_Latn.eng_Latn" in result.file_names


def test_failure_leaves_data_bin_unchanged(tmp_path):
    flags = f"-s en -t de --vocab-size 320 --destdir {tmp_path}/bin --corpus"
    run_command("preprocess", flags, write_table(tmp_path / "a.tsv", create_pairs(50)))
    files = read_directory(tmp_path / "bin")
    message = get_error_message("preprocess", flags, write_table(tmp_path / "b.tsv", [("same", "same")]))
    assert "no usable pair" in message and "1 untranslated" in message
    assert "--overwrite" in get_error_message("preprocess", flags, write_table(tmp_path / "c.tsv", create_pairs(60, 1)))
    assert read_directory(tmp_path / "bin") == files
