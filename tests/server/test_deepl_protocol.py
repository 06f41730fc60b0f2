"""DeepL's endpoints, against its client and against fairseq-translate."""

import deepl
import pytest
from process_helpers import wait_until
from server_helpers import KEYS

pytestmark = pytest.mark.filterwarnings("ignore:glossary is deprecated")


def get_texts(results):
    return [result.text for result in results]


@pytest.fixture(scope="module")
def expected_with_term(server, translate_offline, lines, term):
    translations = translate_offline(lines, "--glossary", server.directory / "glossaries/acme-terms.de-en.tsv")
    assert term[1] in translations[0]
    return translations


@pytest.fixture
def uploader(create_deepl_client):
    client = create_deepl_client("uploader")
    yield client
    for glossary in client.list_multilingual_glossaries():
        client.delete_multilingual_glossary(glossary)


def test_translation_and_usage(create_deepl_client, lines, expected):
    client = create_deepl_client("rival")
    initial_count = client.get_usage().character.count
    results = client.translate_text(lines, source_lang="DE", target_lang="EN-US", formality="prefer_less")
    assert get_texts(results) == expected["none"]
    assert [(item.detected_source_lang, item.billed_characters) for item in results] == [("DE", len(x)) for x in lines]
    results = client.translate_text(lines, target_lang="en-GB", extra_body_parameters={"adapter": "rival"})
    assert get_texts(results) == expected["rival"]
    usage = client.get_usage().character
    assert (usage.count - initial_count, usage.limit_reached) == (2 * sum(map(len, lines)), False)


def test_key_supplies_adapter_and_glossary(server, create_deepl_client, translate_offline, lines, expected_with_term):
    flags = "--adapters", server.directory / "adapters/acme.safetensors"
    flags += "--glossary", server.directory / "glossaries/acme-terms.de-en.tsv"
    results = create_deepl_client("default").translate_text(lines, source_lang="DE", target_lang="EN")
    assert get_texts(results) == translate_offline(lines, *flags)
    assert server.translate(lines, "default", adapter="none") == expected_with_term


def test_languages(server, create_deepl_client):
    client = create_deepl_client("default")
    assert [(item.code, item.name) for item in client.get_source_languages()] == [("DE", "German"), ("FA", "Persian")]
    assert [item.code for item in client.get_target_languages()] == ["EN"]
    assert [item.source_lang for item in client.get_glossary_languages()] == ["de", "fa"]
    assert all(item.supports("tag_handling") for item in client.get_languages_for_resource("translate_text"))
    assert [item["language"] for item in server.request("GET", "/v2/languages?type=target", "default").json()] == ["EN"]


def test_errors(create_deepl_client):
    with pytest.raises(deepl.AuthorizationException, match="key is invalid"):
        create_deepl_client("wrong").get_usage()
    with pytest.raises(deepl.DeepLException, match=r"Bad request.*JA is not supported"):
        create_deepl_client().translate_text("Hund", target_lang="JA")


def test_form_as_weblate_sends_it(server, translate_offline, lines):
    first_word, rest = lines[0].split(maxsplit=1)
    texts = [f'{first_word} <x id="1">Hund</x> {rest}', lines[1]]
    options = {"tag_handling": "xml", "ignore_tags": ["x"], "formality": "default", "auth_key": KEYS["admin"]}
    form = {"text": texts, "source_lang": "DE", "target_lang": "EN"} | options
    translations = [item["text"] for item in server.client.post("/v2/translate", data=form).json()["translations"]]
    assert translations == translate_offline(texts, "--tag-handling xml --ignore-tags x")
    assert '<x id="1">Hund</x>' in translations[0]


def test_sentence_splitting(create_deepl_client, translate_offline, lines, expected):
    def translate_text(mode):
        text = f"{lines[0]}\n{lines[1]}"
        return create_deepl_client().translate_text(text, "DE", "EN", split_sentences=mode).text

    joined = [f"{lines[0]} {lines[1]}"]
    assert translate_text("1").split("\n") == expected["none"][:2]
    assert [translate_text("nonewlines")] == translate_offline(joined)
    assert [translate_text("0")] == translate_offline(joined, "--no-split-sentences")


def test_v2_glossary(uploader, lines, term, expected_with_term):
    glossary = uploader.create_glossary("terms", "DE", "EN", dict([term]))
    assert (glossary.name, glossary.source_lang, glossary.entry_count, glossary.ready) == ("terms", "DE", 1, True)
    assert get_texts(uploader.translate_text(lines, "DE", "EN-US", glossary=glossary)) == expected_with_term
    assert uploader.get_glossary_entries(glossary) == dict([term])
    assert [item.glossary_id for item in uploader.list_glossaries()] == [glossary.glossary_id]
    with pytest.raises(deepl.DeepLException, match="no dictionary for fa-en"):
        uploader.translate_text("سگ", "FA", "EN", glossary=glossary.glossary_id)
    uploader.delete_glossary(glossary)
    with pytest.raises(deepl.NotFoundException):
        uploader.get_glossary(glossary.glossary_id)
    from_csv = uploader.create_glossary_from_csv("csv", "DE", "EN", '"Hund, klein",puppy\r\nKatze,cat\r\n')
    assert uploader.get_glossary_entries(from_csv) == {"Hund, klein": "puppy", "Katze": "cat"}


def test_v3_glossary(uploader, lines, term, expected_with_term):
    create_entries = deepl.MultilingualGlossaryDictionaryEntries
    dictionaries = [create_entries("DE", "EN", {term[0]: "old", "Qux": "quux"}), create_entries("EN", "FA", {"a": "b"})]
    glossary = uploader.create_multilingual_glossary("terms", dictionaries)
    uploader.update_multilingual_glossary(glossary, name="new", dictionaries=[create_entries("DE", "EN", dict([term]))])
    entries = uploader.get_multilingual_glossary_dictionary_entries(glossary, "DE", "EN").entries
    assert entries == dict([term, ("Qux", "quux")])
    overridden = uploader.create_glossary("overridden", "DE", "EN", {term[0]: "other"})
    customizations = deepl.TranslationCustomizations(glossary_ids=[glossary, overridden])
    assert get_texts(uploader.translate_text(lines, "DE", "EN", customizations=customizations)) == expected_with_term
    uploader.replace_multilingual_glossary_dictionary(glossary, create_entries("DE", "EN", {"Katze": "cat"}))
    uploader.delete_multilingual_glossary_dictionary(glossary, "EN", "FA")
    current = uploader.get_multilingual_glossary(glossary)
    assert (current.name, [(item.source_lang, item.entry_count) for item in current.dictionaries]) == (
        "new",
        [("DE", 1)],
    )


def test_glossary_limits(uploader):
    def create_glossary(size):
        uploader.create_glossary("terms", "DE", "EN", {f"term{index:04}": "x" * 90 for index in range(size // 100)})

    with pytest.raises(deepl.DeepLException, match=r"413.*body exceeds the limit of 50,000"):
        create_glossary(60_000)
    create_glossary(30_000)
    with pytest.raises(deepl.DeepLException, match=r"413.*50,000 bytes in total"):
        create_glossary(30_000)
    for _ in range(3):
        create_glossary(100)
    with pytest.raises(deepl.DeepLException, match=r"413.*at most 4 glossaries"):
        create_glossary(100)


@pytest.mark.parametrize(
    "change", [{"entries": "one column"}, {"entries": "\n"}, {"entries_format": "xlsx"}, {"source_lang": "../de"}]
)
def test_invalid_glossaries(server, change):
    parameters = {"name": "terms", "source_lang": "de", "target_lang": "en", "entries": "a\tb"} | change
    response = server.request("POST", "/v2/glossaries", "uploader", json=parameters)
    assert (response.status_code, list(response.json())) == (400, ["message"])


def test_operator_glossaries_are_reloaded_and_read_only(server):
    (server.directory / "glossaries/added.en-de.csv").write_text("dog,Hund\n", encoding="utf-8")
    wait_until(lambda: server.request("GET", "/v2/glossaries/added/entries").text == "dog\tHund", timeout=5)
    assert server.request("DELETE", "/v2/glossaries/added").status_code == 403
