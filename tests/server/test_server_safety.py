"""Keys, isolation between them, hosts and origins, limits, and the log."""

import shutil
from dataclasses import replace

import pytest
from helpers import get_error_message, truncate_file
from process_helpers import wait_until
from server_helpers import KEYS, format_post, read_response

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.config.server import ServerConfig
from fairseq.errors import UserError
from fairseq.server.accounts import AccountStore


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_keys(host):
    with pytest.raises(UserError, match="needs --api-keys"):
        ServerConfig.from_values({"host": host})


def test_other_addresses_need_long_keys(tmp_path):
    (path := tmp_path / "keys.toml").write_text('[acme]\nkey = "short"', encoding="utf-8")
    with pytest.raises(UserError, match="at least 16 characters"):
        AccountStore(ServerConfig(host="192.0.2.1", api_keys=path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a table for each client"),
        ('key = "hunter2"', "a table for each client"),
        ("[a]\nkey = hunter2", "line 2"),
        ("[a]\nadapters = []", "[a] needs a key"),
        ('[a]\nkey = "hunter2"\nadapter = "x"', "unknown field"),
        ('[a]\nkey = "hunter2"\nadapters = "x"', "adapters must be a list of strings"),
        ('[a]\nkey = "hunter2"\n[b]\nkey = "hunter2"', "[a] and [b] have the same key"),
    ],
)
def test_invalid_key_files(tmp_path, content, message):
    (path := tmp_path / "keys.toml").write_text(content, encoding="utf-8")
    actual_message = get_error_message("serve", "--path absent.pt --port 0 --api-keys", path)
    assert message in actual_message
    assert "hunter2" not in actual_message


def test_occupied_port(server):
    assert "cannot listen" in get_error_message("serve", f"--path absent.pt --port {server.port}")


def test_every_documented_operation_checks_its_key(server):
    public_paths = set()
    for path, operations in server.client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            status = server.request(method, path.format(glossary_id="acme-terms"), None).status_code
            is_public = {} in operation.get("security", [{}])
            assert status == (200 if is_public else 403), (method, path)
            public_paths |= {path} if is_public else set()
    assert public_paths == {"/", "/health", "/languages", "/metrics", "/openapi.json"}


def test_key_file_is_reloaded(server):
    def get_status():
        return server.client.get("/v2/usage", params={"auth_key": "added-key"}).status_code

    path = server.directory / "keys.toml"
    original = path.read_text(encoding="utf-8")
    path.write_text(f'{original}\n[added]\nkey = "added-key"\n', encoding="utf-8")
    wait_until(lambda: get_status() == 200, timeout=5)
    path.write_text("[unfinished", encoding="utf-8")
    wait_until(lambda: "is not valid TOML" in server.read_log(), timeout=5)
    assert get_status() == 200
    path.write_text(original, encoding="utf-8")
    wait_until(lambda: get_status() == 403, timeout=5)


@pytest.mark.parametrize(
    ("name", "request_line"),
    [
        ("acme", "POST /translate?q=Hund&source=de&target=en&adapter={}"),
        ("acme", "POST /v2/translate?text=Hund&target_lang=en&adapter={}"),
        ("acme", "GET /languages?adapter={}"),
        ("acme", "GET /v3/languages?adapter={}"),
        ("acme-terms", "POST /v2/translate?text=Hund&source_lang=de&target_lang=en&glossary_id={}"),
        ("acme-terms", "GET /v2/glossaries/{}/entries"),
        ("acme-terms", "DELETE /v3/glossaries/{}"),
    ],
)
def test_forbidden_name_answers_like_a_missing_one(server, name, request_line):
    def get_reply(requested_name):
        response = server.request(*request_line.format(requested_name).split(), "rival")
        return response.status_code, response.text.replace(requested_name, "NAME")

    assert get_reply(name) == get_reply("rival-absent")
    assert get_reply(name)[0] in (400, 404)


def test_uploads_are_private(server, create_deepl_client):
    client = create_deepl_client("default")
    glossary = client.create_glossary("private", "DE", "EN", {"Hund": "dog"})
    for method in ("GET", "PATCH", "DELETE"):  # the admin has the pattern *
        assert server.request(method, f"/v3/glossaries/{glossary.glossary_id}").status_code == 404
    assert "private" not in server.request("GET", "/v3/glossaries").text
    client.delete_glossary(glossary)


def test_names_do_not_leak(server, lines):
    server.translate(lines[0], "default")
    server.client.get("/acme")
    for path in ("/", "/metrics", "/openapi.json", "/languages", "/adapters", "/v2/glossaries", "/v3/glossaries"):
        assert "acme" not in server.request("GET", path, "rival").text
    assert server.request("GET", "/adapters", "rival").json()["adapters"] == ["rival"]


def test_names_are_not_paths(server):
    shutil.copy(server.directory / "adapters/acme.safetensors", server.directory / "outside.safetensors")
    for name in ("../outside", "./acme", "acme.safetensors", str(server.directory / "outside"), "a" * 5000):
        assert server.post_translation("Hund", adapter=name).status_code == 400
    assert server.request("GET", "/v2/glossaries/..%2Fkeys.toml").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "MT.example"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
        ({"Host": "localhost", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Origin": "https://cat.example"}, 200),
    ],
)
def test_host_and_origin(server, headers, status):
    response = server.request("GET", "/v2/usage", headers=headers)
    assert response.status_code == status
    is_allowed_origin = headers.get("Origin") == "https://cat.example"
    assert ("access-control-allow-origin" in response.headers) == is_allowed_origin


def test_text_count_limit(server):
    assert server.post_translation([""] * 30).status_code == 200
    assert server.post_translation([""] * 31).status_code == 413


@pytest.mark.parametrize(
    "incomplete_request",
    [
        format_post("/translate", "Content-Length: 20001"),
        format_post("/translate", "Transfer-Encoding: chunked", (b"1000\r\n" + b" " * 0x1000 + b"\r\n") * 5),
        b"POST /translate?q=" + b"a" * 70_000,
    ],
    ids=["declared", "chunked", "query"],
)
def test_size_limits_apply_before_the_request_is_complete(server, incomplete_request):
    status, content = read_response(server.send_bytes(incomplete_request))
    assert status == 413
    assert "limit of" in content["error"]


def test_upload_needs_its_key_before_the_body(server):
    assert read_response(server.send_bytes(format_post("/v2/glossaries", "Content-Length: 100")))[0] == 403


def test_adapter_files_change_without_a_failed_request(server, lines, expected):
    directory = server.directory / "adapters"

    def is_serving(name):
        translations = server.translate(lines, adapter="changing")
        assert translations in (expected["acme"], expected["rival"])
        return translations == expected[name]

    for name in ("acme", "rival"):
        shutil.copy(directory / f"{name}.safetensors", directory / "changing.safetensors")
        wait_until(lambda name=name: is_serving(name), timeout=5)
    (directory / "changing.safetensors").unlink()
    wait_until(lambda: server.post_translation("Hund", adapter="changing").status_code == 400, timeout=5)


def test_damaged_adapter_affects_only_its_name(server, lines, expected):
    directory = server.directory / "adapters"
    truncate_file(shutil.copyfile(directory / "acme.safetensors", directory / "damaged.safetensors"))
    response = server.post_translation("Hund", adapter="damaged")
    assert response.status_code == 422
    assert str(directory) not in response.text
    assert "damaged.safetensors" in server.read_log()
    assert server.translate(lines, adapter="acme") == expected["acme"]


def test_adapter_with_nan_gives_no_server_error(server, lines, expected):
    file = AdapterFile.load(server.directory / "adapters/acme.safetensors")
    tensors = {name: tensor * float("nan") for name, tensor in file.tensors.items()}
    replace(file, tensors=tensors).save(server.directory / "adapters/nan.safetensors")
    assert server.post_translation(lines, adapter="nan").status_code in (400, 422)
    assert server.translate(lines) == expected["none"]


def test_log_has_no_texts_or_keys(server):
    query = {"q": "Streng vertraulich", "source": "de", "target": "en", "api_key": KEYS["admin"]}
    changes = [{}, {"target": "xx"}, {"api_key": "secret-but-wrong"}, {"q": "vertraulich" * 1000}, {"format": "html"}]
    statuses = [server.client.post("/translate", params=query | change).status_code for change in changes]
    assert statuses == [200, 400, 403, 400, 200]
    assert "vertraulich" not in server.read_log()
    assert "secret" not in server.read_log()
