"""Decoding with pretrained models: default search settings, sentence splitting and --target-pieces."""

import shutil

import numpy as np
import pytest
from helpers import read_lines, run_command, write_lines
from pretrained_support import GREEDY_SEARCH, NLLB_DIRECTION, update_json
from tiny_pretrained import CODES

from fairseq.config.lang_pair import LangPair
from fairseq.models.transformer import TransformerModel


def translate_file(model_flags, input_path, *flags):
    return run_command("translate", model_flags, "--input", input_path, *flags).stdout.splitlines()


def test_zero_length_penalty_in_generation_config_is_applied(copy_model, raw):
    model_directory = copy_model("m2m")
    update_json(model_directory / "generation_config.json", length_penalty=0.0)
    flags = f"--path {model_directory} -s de -t en --beam 1 --max-len-b 3 --input {raw}/test.de"
    default_hypotheses = run_command("interactive", flags).get_lines("H")
    assert default_hypotheses == run_command("interactive", flags, "--lenpen 0").get_lines("H")
    assert default_hypotheses != run_command("interactive", flags, "--lenpen 1").get_lines("H")


def test_paragraphs_are_split_into_sentences_by_default(raw, nllb_directory, parent, tmp_path):
    sentences = read_lines(raw / "test.de")[:3]
    sentences_path = write_lines(tmp_path / "sentences", sentences)
    paragraph_path = write_lines(tmp_path / "paragraph", ["", " ".join(sentences)])
    for model_flags in (f"--path {nllb_directory} {NLLB_DIRECTION}", f"--path {parent} -s de -t en"):
        expected = ["", " ".join(translate_file(model_flags, sentences_path))]
        assert translate_file(model_flags, paragraph_path, "--split-sentences") == expected
        assert translate_file(model_flags, paragraph_path, "--no-split-sentences") != expected
        assert translate_file(model_flags, paragraph_path) == expected


@pytest.mark.parametrize("family", ["nllb", "marian"])
def test_target_pieces_restricts_output_vocabulary(raw, get_pretrained_directory, tmp_path, family):
    source, target = CODES[family]
    model = TransformerModel.from_pretrained(
        get_pretrained_directory(family), source_lang=source, target_lang=target, **GREEDY_SEARCH
    )
    source_ids = [model.encode(line) for line in read_lines(raw / "test.de")]

    def generate_ids(**search_flags):
        results = model.generate(source_ids, no_repeat_ngram_size=2, **search_flags)
        return [hypotheses[0]["tokens"].tolist() for hypotheses in results]

    shutil.copy(raw / "train.de-en.en", tmp_path / f"train.{target}")
    assert generate_ids(target_pieces=tmp_path / "train") == generate_ids()

    sentence = "The dog sees the book."
    direction = model._engine.get_direction(LangPair(source, target))
    allowed_subwords = set(direction.tokenize([sentence], True)[0].split())
    output_ids = np.unique(np.concatenate(generate_ids(target_pieces=write_lines(tmp_path / "sentence", [sentence]))))
    output_subwords = {direction.target_dictionary.symbols[token_id] for token_id in output_ids} - {"</s>", target}
    multi_character_subwords = {subword for subword in output_subwords if len(subword.strip("▁")) > 1}
    assert multi_character_subwords <= allowed_subwords
