"""Resolving pretrained models through the Hugging Face cache and a mock hub."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from helpers import get_error_message, get_installed_command, invoke_command, run_command, run_process, write_lines

from fairseq.errors import UserError
from fairseq.models.transformer import TransformerModel

COMMIT = "a" * 40


@pytest.fixture
def cached_repository(nllb_directory, tmp_path):
    """The directory of owner/model in a Hugging Face cache."""
    directory = tmp_path / "cache/models--owner--model"
    shutil.copytree(nllb_directory, directory / "snapshots" / COMMIT)
    (directory / "refs").mkdir()
    (directory / "refs/main").write_text(COMMIT)
    return directory


def build_hub_response(url_path, model_directory):
    """Return the status, headers and body for /<owner>/<model>/resolve/<revision>/<file>."""
    _, _, model_name, _, revision, file_name = url_path.split("/")
    if model_name == "gated":
        reason = "Access to model owner/gated is restricted. " * 4 + "Accept its licence first."
        return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason}, b""
    if revision not in ("v1", COMMIT):
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    if not (model_directory / file_name).is_file():
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
    body = (model_directory / file_name).read_bytes()
    return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}, body


@pytest.fixture
def mock_hub(get_pretrained_directory, monkeypatch, tmp_path):
    """A local HTTP server with the tag v1 of owner/model, and the gated repository owner/gated."""
    model_directory = get_pretrained_directory("marian")

    class HubRequestHandler(BaseHTTPRequestHandler):
        def handle_file_request(self):
            status, headers, body = build_hub_response(self.path, model_directory)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = handle_file_request

    with HTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield
        server.shutdown()


def test_cached_model_loads_offline(cached_repository, tmp_path):
    (tmp_path / "owner").mkdir()  # a local directory with the owner's name must not shadow the hub
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cached_repository.parent)}
    result = run_process(get_installed_command("adapters", "info owner/model"), env=environment, cwd=tmp_path)
    assert "deu_Latn" in result.stdout


def test_failed_download_is_not_treated_as_missing_file(cached_repository, monkeypatch):
    snapshot = cached_repository / "snapshots" / COMMIT
    missing_file_markers = cached_repository / ".no_exist" / COMMIT  # the cache's record of 404 responses
    requested_files = []

    def download_file(repository, file_name, revision):
        requested_files.append(file_name)
        if not (snapshot / file_name).exists():
            raise ConnectionError("the network is down")
        return str(snapshot / file_name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached_repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    (snapshot / "generation_config.json").unlink()
    # Loading fails once for every optional file, until the cache records that the file does not exist.
    for _ in range(10):
        result = invoke_command("adapters", "info owner/model")
        if result.status != 0:
            assert f"{requested_files[-1]} of owner/model is not in the cache" in result.stderr
            assert "network is down" in result.stderr
            write_lines(missing_file_markers / requested_files[-1], [])
    assert "deu_Latn" in result.stdout
    assert (missing_file_markers / "generation_config.json").exists()


def test_revision_is_selected_and_hub_errors_are_reported(mock_hub, get_pretrained_directory):
    hub_info = run_command("adapters", "info owner/model@v1").stdout
    assert hub_info == run_command("adapters", "info", get_pretrained_directory("marian")).stdout
    model = TransformerModel.from_pretrained("owner/model", revision="v1")
    assert model._engine.task.pretrained.revision == COMMIT

    with pytest.raises(UserError, match="Revision Not Found"):
        TransformerModel.from_pretrained("owner/model", revision="v2")
    assert "Accept its licence first. Request access" in get_error_message("adapters", "info owner/gated")
    assert "try owner/opus-mt-fr_es-en" in get_error_message("adapters", "info owner/opus-mt-fr+es-en")
