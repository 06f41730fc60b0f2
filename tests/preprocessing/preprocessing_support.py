"""Helpers that write corpora and read data-bins."""

import numpy as np
from helpers import write_lines

from fairseq.data.data_bin import DataBin

# The flags that select word dictionaries, and those that select a shared subword vocabulary.
DIRECTION_FLAGS = ["-s de -t en", "--lang-pairs de-en"]


def read_binarized_lines(data_bin_directory, name):
    """Decode the binarized file `name` to text, and join its subwords if the data-bin has a text pipeline."""
    data_bin = DataBin.open(data_bin_directory)
    dictionary = data_bin.load_dictionary(name.rpartition(".")[2])
    dataset = data_bin.open_sentences(data_bin_directory / name, dictionary)
    lines = [dictionary.decode(token_ids) for token_ids in dataset.take(np.arange(len(dataset))).to_arrays()]
    if data_bin.pipeline:
        return [data_bin.pipeline.join_subwords(line) for line in lines]
    return lines


def write_corpus(prefix, sentence_pairs, languages=("de", "en")):
    for side, language in enumerate(languages):
        write_lines(prefix.with_name(f"{prefix.name}.{language}"), [pair[side] for pair in sentence_pairs])
    return prefix
