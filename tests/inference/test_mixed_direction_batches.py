"""Batches whose sentences have different source and target languages."""

from itertools import permutations

import pytest
from adapter_helpers import SHORT_SEARCH, create_mixed_inputs, translate_as_batch, translate_individually
from helpers import FILE_VARIANTS, get_error_message, run_command, write_lines

from fairseq.errors import UserError
from fairseq.generation.incremental_decoder import IncrementalDecoder
from fairseq.models.transformer import TransformerModel

ALL_DIRECTIONS = list(permutations(("de", "en", "fa"), 2))


@pytest.mark.parametrize("keywords", [{}, {"int8": True}, {"batch_size": 5}])
def test_mixed_batch_matches_individual_translations(raw, adapted, monkeypatch, keywords):
    batches = []
    add_sentences = IncrementalDecoder.add_sentences

    def record_batch(self, requests):
        batches.append(requests)
        return add_sentences(self, requests)

    monkeypatch.setattr(IncrementalDecoder, "add_sentences", record_batch)
    model = TransformerModel.from_pretrained(adapted, beam=3, max_len_b=20, cpu=True, **keywords)
    inputs = create_mixed_inputs(raw, ALL_DIRECTIONS)
    expected = translate_individually(model, inputs)
    assert len(set(expected)) > 10
    assert translate_as_batch(model, inputs) == expected
    target_language_counts = [len({request.lang_pair.target for request in batch}) for batch in batches]
    assert max(target_language_counts) > 1

    # A single language applies to every sentence. A list needs one language per sentence.
    actual = model.translate(["Hallo", "Hello"], source_lang=["de", "en"], target_lang="fa")
    assert actual == translate_individually(model, [("de", "fa", "Hallo"), ("en", "fa", "Hello")])
    with pytest.raises(UserError, match="2 sentences need as many languages in target_lang, not 1"):
        model.translate(["a", "b"], source_lang="de", target_lang=["en"])


def test_mixed_directions_flag_reads_a_direction_per_line(raw, adapted, tmp_path):
    model = TransformerModel.from_pretrained(adapted, beam=2, max_len_b=20)
    inputs = create_mixed_inputs(raw, ALL_DIRECTIONS)
    lines = [f"{source}-{target}\t{text}" for source, target, text in inputs]
    input_path = write_lines(tmp_path / "input", ["de-en\t", "", *lines])
    expected = ["", "", *translate_individually(model, inputs)]

    flags = f"--mixed-directions {SHORT_SEARCH} --path {adapted} --input"
    assert run_command("translate", flags, input_path).stdout.splitlines() == expected
    for variant, convert_content in FILE_VARIANTS.items():
        (tmp_path / "variant").write_bytes(convert_content(input_path.read_bytes()))
        assert run_command("translate", flags, tmp_path / "variant").stdout.splitlines() == expected, variant
    assert run_command("interactive", "--print-alignment", flags, input_path).get_texts() == expected[1:]
    assert "each line names its direction" in get_error_message("translate", "-s de", flags, input_path)


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [("Hallo Welt", "cannot read 'Hallo' as a language pair"), ("de-xx\tHallo", "the model cannot translate into xx")],
)
def test_invalid_direction_is_reported_with_its_line_number(adapted, tmp_path, line, expected_error):
    input_path = write_lines(tmp_path / "bad", ["de-en\tHallo", line])
    message = get_error_message("translate", f"--mixed-directions {SHORT_SEARCH} --path {adapted} --input", input_path)
    assert f"bad, line 2: {expected_error}" in message
