"""fairseq-translate and the Python API preserve sentences, line breaks, symbols and unknown characters."""

import random
from collections import Counter

import pytest

from fairseq.models.transformer import TransformerModel
from fairseq.text.span_restoration import UNKNOWN

LINE_BREAKS = ["\n", "\r\n", "\r", "\n\n", "\f", "\x85", "\u2028", "\u2029"]
NON_WORDS = ["😀", "...", "* * *", "---", "12345", "👍🏽👍🏽", "→", "https://example.com/a?b=1", "<br/>", "▁▂▃▄", "»"]
SENTENCE_SEPARATORS = ["😀", "...", "* * *", "→", "👍🏽👍🏽"]
UNKNOWN_SYMBOLS = ["🐕", "👨\u200d👩\u200d👧", "🇩🇪", "❤\ufe0f", "§", "€", "▁▂▃"]
UNKNOWN_WORDS = ["Привет", "北京", "γάτα"]


def generate_paragraph(rng, translations):
    """Return a random source paragraph, and its expected translation without the unknown symbols and words."""
    source_parts, expected_parts = [], []
    for _ in range(rng.choice([0, 1, 1, 2, 3, 12])):
        sentence = rng.choice(list(translations))
        words = sentence.split()
        if rng.random() < 0.4:
            words.insert(rng.randrange(1, len(words)), rng.choice(UNKNOWN_SYMBOLS + UNKNOWN_WORDS))
        source_parts.append(" ".join(words))
        expected_parts.append(translations[sentence])
        if rng.random() < 0.2:
            separator = rng.choice(SENTENCE_SEPARATORS)
            source_parts.append(separator)
            expected_parts.append(separator)
    if not source_parts and rng.random() < 0.7:
        non_word = rng.choice(NON_WORDS)
        return non_word, non_word
    return " ".join(source_parts), " ".join(expected_parts)


def join_paragraphs(paragraphs, line_breaks):
    return "".join(paragraph + line_break for paragraph, line_break in zip(paragraphs, line_breaks, strict=True))


def assert_text_preserved(source, actual, expected):
    """Assert that `actual` is `expected` plus the unknown symbols and words of `source`."""
    for text in UNKNOWN_SYMBOLS + UNKNOWN_WORDS:
        assert actual.count(text) == source.count(text), (source, actual)
        actual = actual.replace(f" {text}", "")
    assert actual == expected, source


def count_characters(text, characters):
    return Counter(character for character in text if character in characters)


@pytest.mark.parametrize("seed", range(3))
def test_random_documents_keep_structure_and_unknown_text(german_sentences, greedy_model, parent, translate_file, seed):
    rng = random.Random(seed)
    translations = dict(zip(german_sentences, greedy_model.translate(german_sentences), strict=True))
    paragraph_pairs = [generate_paragraph(rng, translations) for _ in range(60)]
    sources, expected_lines = zip(*paragraph_pairs, strict=True)
    actual_lines = translate_file(sources, "-s de -t en --path", parent)
    for source, actual, expected in zip(sources, actual_lines, expected_lines, strict=True):
        assert_text_preserved(source, actual, expected)

    line_breaks = rng.choices(LINE_BREAKS, k=len(sources))
    document = join_paragraphs(sources, line_breaks)
    assert_text_preserved(document, greedy_model.translate(document), join_paragraphs(expected_lines, line_breaks))


@pytest.mark.parametrize("family", ["parent", "nllb"])
def test_random_strings_keep_unknown_characters(german_sentences, greedy_model, get_pretrained_directory, family):
    model = greedy_model
    if family == "nllb":  # NLLB encodes unknown characters as <unk>; the parent model uses byte fallback
        model_directory = get_pretrained_directory(family)
        model = TransformerModel.from_pretrained(model_directory, source_lang="deu_Latn", target_lang="eng_Latn")
    rng = random.Random(0)
    tracked_characters = "😀🐕▁§Жω北ក\n\u2028"
    other_characters = ".!?…,;:\"„“»«()'-/@1 \t\u200d\u0301"
    alphabet = [*tracked_characters, *other_characters, " ", " ", ". ", *german_sentences[0].split()]
    sources = ["".join(rng.choices(alphabet, k=rng.randrange(25))) for _ in range(400)]
    for source, actual in zip(sources, model.translate(sources, beam=1, max_len_b=12), strict=True):
        expected_counts = count_characters(source, tracked_characters)
        assert count_characters(actual, tracked_characters) == expected_counts, (source, actual)
        assert "<unk>" not in actual, source
        assert UNKNOWN not in actual, source
        if not any(character.isalpha() for character in source):
            assert actual.split() == source.split()


@pytest.mark.parametrize(
    "template",
    [
        "{} 😀",
        "{} ...",
        '{}"',
        "{} “",
        "„{}“",
        "• {}",
        "({})",
        "{}😀",
        "😀 {} :D",
        "\x1b[32m{}\x1b[0m",
        "<b>{}</b>",
        "2) {}",
        "a) {}",
        "(12) {}",
        "[3] {}",
        "{}[1][2]",
        "{}²",
        "{} #dog @anna",
        "{} {{count}} %s",
    ],
)
def test_sentence_prefix_and_suffix_are_copied(german_sentences, greedy_model, template):
    sentence = german_sentences[0]
    assert greedy_model.translate(template.format(sentence)) == template.format(greedy_model.translate(sentence))


def test_block_characters_are_not_parsed_as_sentencepiece_markers(parent, translate_file):
    flags = f"-s de -t en --path {parent}"
    assert translate_file(["Der Hund: ▁▂▃▄"], flags)[0].endswith(" ▁▂▃▄")
    assert translate_file(["▁▂▃▄ Der Hund"], flags)[0].startswith("▁▂▃▄ ")
    assert translate_file(["▁▃▅▃▁ Der Hund"], flags)[0].startswith("▁▃▅▃▁ ")


def test_diff_headers_are_not_parsed_as_bpe_markers(german_sentences, greedy_model):
    sentence = german_sentences[0]
    expected = f"@@ @@ {greedy_model.translate(sentence)}"
    assert greedy_model.translate([f"@@ @@ {sentence}"] * 12) == [expected] * 12


def test_emoji_do_not_trigger_the_byte_fallback_warning(greedy_model, caplog):
    assert "🐕🐕🐕" in greedy_model.translate("Der 🐕🐕🐕 Hund.")
    assert "single bytes" not in caplog.text


def test_subword_input_keeps_emoji_and_numbers(golden, translate_file):
    flags = f"{golden}/data-bin --path {golden}/models/seed-parent.pt -s de -t en --remove-bpe sentencepiece"
    sources = ["▁Ein ▁Hund ▁läuft .", "▁Ein ▁Hund 🐕 ▁läuft .", "▁ 1 2"]
    without_emoji, with_emoji, number = translate_file(sources, flags)
    assert " 🐕 " in with_emoji
    assert with_emoji.replace(" 🐕", "") == without_emoji
    assert number == "12"


def test_word_level_model_never_outputs_unk(train_small_model):
    targets = [f"rare{index}" for index in range(40)] + ["dog", "dog"]
    model = train_small_model(["der Hund"] * 42, targets, "-s de -t en --tokenizer moses --thresholdtgt 2")
    best_hypothesis = model.generate(model.encode("der Hund"), unkpen=-100)[0]
    assert "<unk>" in model.decode(best_hypothesis["tokens"])
    assert set(model.translate("der Hund", unkpen=-100).split()) <= {"der", "Hund"}
    assert model.translate("der Hund Bello", unkpen=-100) == "Bello"
