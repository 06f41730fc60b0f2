"""Tags and placeholders through fairseq-translate and `TransformerModel`, with each kind of parent."""

import random
import re
from collections import Counter

import pytest
from helpers import BILINGUAL, get_error_message, read_lines, run_command, write_lines
from lxml import etree
from tiny_berts import write_bert

from fairseq.errors import UserError
from fairseq.hub import TransformerModel

TAG = re.compile(r"<[^<>]+>")
ITEMS = ["%s", "%1$s", "%(name)d", "{name}", "{0}", "{{ x }}", "${y}", "https://example.org/a?b=1", "a@example.org"]
EMPTY_ELEMENTS = ['<x id="1"/>', "<code>a &lt; b</code>", "<br/>"]
ABNET_FLAGS = "--arch transformer_nat_ymask_bert_two_adapter --adapter-dimension 16 --decoder-ffn-embed-dim 64"
PREPROCESS_FLAGS = {
    "words": "",
    "moses": "--tokenizer moses",
    "bpe": "--tokenizer moses --bpe subword_nmt --bpe-codes {root}/codes",
    "mask-predict": "--bert-model-name {root}/de --decoder-bert-model-name {root}/en",
}


@pytest.fixture(scope="module")
def t5_model():
    return TransformerModel.from_pretrained("google-t5/t5-small", source_lang="en", target_lang="de", beam=1)


def train_model(kind, raw, root):
    """Return a model with the text pipeline `kind`, after one update."""
    for language in ("de", "en"):
        lines = read_lines(raw / f"train.de-en.{language}")[:20]
        write_lines(root / f"train.{language}", lines)
        if kind == "mask-predict":
            write_bert(root / language, language, lines, lowercase=False, width=32)
    write_lines(root / "codes", ["#version: 0.2", "e r", "e n</w>"])
    flags = PREPROCESS_FLAGS[kind].format(root=root)
    run_command("preprocess", f"-s de -t en --workers 1 --trainpref {root}/train --destdir {root}/bin", flags)
    model_flags = f"{flags} {ABNET_FLAGS}" if kind == "mask-predict" else BILINGUAL
    run_command("train", root / "bin", model_flags, f"--fp32 --max-update 1 --disable-validation --save-dir {root}/run")
    return TransformerModel.from_pretrained(root / "run/checkpoint_last.pt", beam=1, max_len_b=8)


def generate_line(rng, sentences, has_tags):
    words = " ".join(rng.choices(sentences, k=rng.randint(1, 3))).split()
    for _ in range(rng.randrange(5)):
        item = rng.choice(ITEMS + EMPTY_ELEMENTS * has_tags)
        words.insert(rng.randint(0, len(words)), rng.choice(["{}", "{},", "({})", "„{}“"]).format(item))
    for index in range(rng.randrange(4) * has_tags):
        start = rng.randrange(len(words))
        end = rng.randint(start + 1, min(start + 4, len(words)))
        words[start:end] = [f'<g id="{index}">{" ".join(words[start:end])}</g>']
    return " ".join(words)


@pytest.mark.parametrize("kind", ["sentencepiece", *PREPROCESS_FLAGS])
def test_every_parent_keeps_tags_and_placeholders(kind, greedy_model, german_sentences, raw, tmp_path):
    model, rng = greedy_model if kind == "sentencepiece" else train_model(kind, raw, tmp_path), random.Random(0)
    for syntax in (None, "xml", "html"):
        sources = [generate_line(rng, german_sentences, bool(syntax)) for _ in range(25)]
        for source, actual in zip(sources, model.translate(sources, tag_handling=syntax), strict=True):
            assert list(map(actual.count, ITEMS)) == list(map(source.count, ITEMS)), (source, actual)
            if syntax:
                assert Counter(TAG.findall(actual)) == Counter(TAG.findall(source)), (source, actual)
                etree.fromstring(f"<root>{actual}</root>")


def test_tags_do_not_change_the_translation(german_sentences, greedy_model, parent, translate_file):
    sources = [re.sub(r" (\w+) ", r" <b>\1</b> ", sentence, count=1) for sentence in german_sentences]
    outputs = translate_file(sources, "-s de -t en --tag-handling html --path", parent)
    assert [TAG.sub("", output) for output in outputs] == greedy_model.translate(german_sentences)
    assert [output for output in outputs if not re.search(r"<b>\w.*</b>", output)] == []


def test_ignored_tags_keep_their_content(german_sentences, parent, translate_file):
    element = f"<keep>{german_sentences[0]}</keep>"
    flags = f"-s de -t en --path {parent} --tag-handling xml"
    assert translate_file([element], flags, "--ignore-tags other,keep") == [element]
    assert translate_file([element], flags) != [element]


def test_ignore_tags_needs_tag_handling(greedy_model, parent):
    assert "needs --tag-handling" in get_error_message("translate", "-s de -t en --ignore-tags x --path", parent)
    with pytest.raises(UserError, match="needs --tag-handling"):
        greedy_model.translate("Hund", ignore_tags=["x"])


def test_deep_nesting_error_names_the_line(greedy_model):
    with pytest.raises(UserError, match="the input, line 2: inline elements are nested"):
        greedy_model.translate(["Hund", "a <b>" * 101 + "b" + "</b>" * 101], tag_handling="xml")


def test_skipped_line_keeps_its_tags(parent):
    model = TransformerModel.from_pretrained(parent, skip_invalid_size_inputs_valid_test=True)
    source = f"<b>a</b> {'a ' * 2000}"
    assert model.translate(source, source_lang="de", target_lang="en", tag_handling="xml") == source


def test_t5_tags_follow_reordered_words(t5_model):
    source = "<p>She has <b>bought</b> a\n <a href='#'>new car</a>. It is <i>red</i>.</p>\n<p>Cats &amp; dogs</p>"
    actual = t5_model.translate(source, tag_handling="html")
    assert "<a href='#'>neues Auto</a> <b>gekauft</b>. Es ist <i>rot</i>.</p>\n<p>Katzen " in actual


def test_t5_placeholders_have_their_grammatical_position(t5_model):
    actual = t5_model.translate(["{{user}} added ${item} to {0}", "I am 50% sure."])
    assert actual == ["{{user}} hat ${item} zu {0} hinzugefügt", "Ich bin 50 % sicher."]


def test_t5_writes_letters_that_its_vocabulary_lacks(t5_model):
    lines = ["Doctors and oil are in Austria.", "Open {name} in Łódź.", "Your <b>changes</b> have been saved."]
    doctors, placeholder, tagged = t5_model.translate(lines, tag_handling="html")
    assert {"Ärzte", "Öl", "Österreich."} <= set(doctors.split())
    assert placeholder == "Öffnen Sie {name} in Łódź."
    assert "<b>Änderungen</b>" in tagged
    french = t5_model.translate(["At the end, the eye sees.", "Christmas is naive."], target_lang="fr")
    assert {"À", "Noël"} <= set(" ".join(french).split())


def test_t5_ignores_a_region_that_it_does_not_distinguish(t5_model):
    assert t5_model.translate("Thank you.", source_lang="EN-US", target_lang="de-DE") == t5_model.translate(
        "Thank you."
    )


def test_t5_reads_an_html_entity_without_a_semicolon(t5_model):
    actual = t5_model.translate("Our house &copy 2020 is at https://a.org/?b=1&copy=2 today.", tag_handling="html")
    assert "©" in actual
    assert "https://a.org/?b=1&amp;copy=2" in actual


def test_t5_warns_of_reordered_positional_placeholders(t5_model, caplog):
    actual = t5_model.translate("Open the %s %d folder's %f file.", target_lang="fr")
    assert actual.index("%f") < actual.index("%s")
    assert "reorders placeholders" in caplog.text


def test_t5_reads_a_numeric_placeholder_as_a_number(t5_model):
    actual = t5_model.translate(["%d files were deleted.", "{count} files were deleted."])
    assert actual == ["%d Dateien wurden gelöscht.", "{count} Dateien wurden gelöscht."]
