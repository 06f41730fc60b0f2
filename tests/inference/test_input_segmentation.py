"""How input lines are split into the segments that the model translates."""

import pytest
import torch
from helpers import load_checkpoint, read_lines, run_command, write_lines

from fairseq.inference.engine import Engine


@pytest.fixture
def model_inputs(monkeypatch):
    """A list that receives the text of every source passed to the search."""
    texts = []
    original_search = Engine.generate

    def record_search(self, requests, *args, **kwargs):
        for direction, source, *_ in requests:
            texts.append(direction.join_subwords(direction.source_dictionary.decode(source), "sentencepiece"))
        return original_search(self, requests, *args, **kwargs)

    monkeypatch.setattr(Engine, "generate", record_search)
    return texts


def test_interactive_passes_lines_to_the_model_unsplit(german_sentences, parent, tmp_path):
    input_path = write_lines(tmp_path / "input", [" ".join(german_sentences[:3]), "😀"])
    result = run_command("interactive", "-s de -t en --beam 1 --path", parent, "--input", input_path)
    assert len(result.get_texts("D")) == 2
    assert result.get_texts("S")[0].count(".") == 3
    assert "😀" not in result.get_texts("D")[1]


def test_sentence_longer_than_training_data_is_split_into_clauses(german_sentences, greedy_model, model_inputs):
    clauses = [sentence.rstrip(".") for sentence in german_sentences[:12]]
    line = " ".join(clauses) + "."
    greedy_model.translate(line)
    assert len(model_inputs) >= 6
    assert " ".join(model_inputs) == line

    greedy_model.translate(line, no_split_sentences=True)
    assert model_inputs[-1] == line


def test_exported_checkpoint_keeps_source_profiles(parent, tmp_path):
    run_command("adapters", "export", parent, "-o", tmp_path / "exported.pt")
    profiles = load_checkpoint(tmp_path / "exported.pt")["fairseq_adapters"]["source_profiles"]
    assert profiles["de"]["has_paragraphs"] is False


def test_checkpoint_without_source_profiles_splits_by_sentence(
    german_sentences, parent, greedy_model, translate_file, tmp_path
):
    checkpoint = load_checkpoint(parent)
    profiles = checkpoint["fairseq_adapters"].pop("source_profiles")
    assert profiles.keys() == {"de", "en", "fa"}
    torch.save(checkpoint, tmp_path / "older.pt")
    sentences = german_sentences[:12]
    actual = translate_file([" ".join(sentences), "Привет"], "-s de -t en --path", tmp_path / "older.pt")
    assert actual == [" ".join(greedy_model.translate(sentences)), "Привет"]


def test_paragraph_model_splits_only_lines_longer_than_training_data(raw, train_small_model, model_inputs):
    sentences = read_lines(raw / "train.de-en.de")
    paragraphs = [" ".join([*sentences[index : index + 3], "Der Hund."]) for index in range(100)]
    targets = read_lines(raw / "train.de-en.en")[:100]
    model = train_small_model(paragraphs, targets, "--lang-pairs de-en --vocab-size 600")
    shortest_paragraph = min(paragraphs, key=len)
    model.translate(shortest_paragraph)
    assert model_inputs == [shortest_paragraph]

    model_inputs.clear()
    model.translate(" ".join(paragraphs[:3]))
    assert len(model_inputs) == 12  # three paragraphs of four sentences
