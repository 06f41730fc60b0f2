"""LibreTranslate's endpoints, against its client and against fairseq-translate."""

from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
from helpers import read_lines, run_command, write_lines
from libretranslatepy import LibreTranslateAPI
from server_helpers import KEYS, SEARCH


def test_real_client(server, lines, expected):
    client = LibreTranslateAPI(server.url, KEYS["admin"])
    assert [client.translate(line, "de", "en") for line in lines] == expected["none"]
    assert client.languages() == [
        {"code": "de", "name": "German", "targets": ["en", "fa"]},
        {"code": "en", "name": "English", "targets": ["de", "fa"]},
        {"code": "fa", "name": "Persian", "targets": ["de", "en"]},
    ]
    assert client.detect("Der Hund läuft über die Straße.")[0]["language"] == "de"
    with pytest.raises(HTTPError, match="403") as error:
        LibreTranslateAPI(server.url, "wrong").translate(lines[0], "de", "en")
    error.value.close()


@pytest.mark.parametrize("encoding", ["json", "data", "files", "params"])
def test_parameter_encodings(server, lines, expected, encoding):
    parameters = {"q": lines[1], "source": "de", "target": "en", "adapter": "rival", "api_key": KEYS["rival"]}
    if encoding == "files":  # a multipart form
        parameters = {name: (None, value) for name, value in parameters.items()}
    response = server.request("POST", "/translate", None, **{encoding: parameters})
    assert response.json() == {"translatedText": expected["rival"][1]}


def test_concurrent_requests_get_their_own_adapters(server, lines, expected):
    cases = [(name, index) for index in range(len(lines)) for name in expected]
    with ThreadPoolExecutor(len(cases)) as pool:
        translations = list(pool.map(lambda case: server.translate(lines[case[1]], adapter=case[0]), cases))
    assert translations == [expected[name][index] for name, index in cases]


def test_lists_line_breaks_and_empty_texts(server, lines, expected):
    first, second = expected["none"][:2]
    texts = [lines[0], "", f"{lines[0]}\r\n\r\n{lines[1]}\n"]
    assert server.translate(texts) == [first, "", f"{first}\r\n\r\n{second}\n"]


def test_html(server, lines, translate_offline):
    first_word, rest = lines[0].split(maxsplit=1)
    text = f'<p><b>{first_word}</b> {rest}</p><p translate="no">{lines[1]}</p>'
    assert server.translate([text], format="html") == translate_offline([text], "--tag-handling html")


def test_automatic_source_language(server, raw, lines, expected, translate_offline):
    persian, english = read_lines(raw / "test.fa")[0], "The weather is nice today, and we are going for a walk."
    reply = server.post_translation([lines[0], persian, english], source="auto").json()
    assert [detection["language"] for detection in reply["detectedLanguage"]] == ["de", "fa", "en"]
    assert reply["translatedText"] == [expected["none"][0], *translate_offline([persian], "-s fa -t en"), english]


def test_automatic_source_is_the_only_one_of_the_adapter(server):
    reply = server.post_translation("The weather is nice today.", source="auto", adapter="rival").json()
    assert reply["detectedLanguage"] == {"language": "de", "confidence": 100}


def test_alternatives_are_the_next_hypotheses(server, parent, lines, tmp_path):
    input_path = write_lines(tmp_path / "input.txt", lines[:1])
    result = run_command("interactive", SEARCH, "-s de -t en --nbest 3 --path", parent, "--input", input_path)
    best, *others = dict.fromkeys(fields[-1] for fields in result.get_lines("D")[0])
    reply = server.post_translation(lines[0], alternatives=10).json()
    assert others
    assert (reply["translatedText"], reply["alternatives"]) == (best, others)


def test_languages_of_an_adapter(server):
    languages = server.request("GET", "/languages?adapter=rival").json()
    assert {language["code"]: language["targets"] for language in languages} == {"de": ["en"], "en": []}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"q": None}, "q is required"),
        ({"q": ["a", 1]}, "q must be a string"),
        ({"q": "a\0"}, "NUL"),
        ({"target": ""}, "target is required"),
        ({"target": "ja"}, "target language ja is not supported; choose from de, en, fa"),
        ({"source": "x" * 100}, "is not a language code"),
        ({"format": "pdf"}, "format must be one of text, html"),
        ({"alternatives": -1}, "non-negative integer"),
        ({"adapter": ["acme"]}, "adapter must be a string"),
        ({"adapter": "rival", "source": "fa"}, "fa"),
    ],
)
def test_invalid_parameters(server, parameters, message):
    response = server.post_translation("Hund", **parameters)
    assert response.status_code == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize(
    ("content_type", "body", "status"),
    [
        ("application/json", b'{"q": ', 400),
        ("application/json", b"[]", 400),
        ("application/json", b"[" * 15000, 400),
        ("application/json", b'{"q": "\\ud800", "source": "de", "target": "en"}', 400),
        ("application/x-www-form-urlencoded", b"q=%ff&source=de&target=en", 400),
        ("multipart/form-data", b"q", 400),
        ("multipart/form-data; boundary=x", b"not a part", 400),
        ("text/plain", b"q", 415),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_bodies(server, content_type, body, status):
    response = server.request("POST", "/translate", headers={"Content-Type": content_type}, content=body)
    assert (response.status_code, list(response.json())) == (status, ["error"])
