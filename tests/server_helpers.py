"""Starting fairseq-serve on loopback, and talking to it."""

import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from helpers import run_command, split_arguments, write_lines
from process_helpers import start_process, wait_until
from prometheus_client.parser import text_string_to_metric_families

SEARCH = "--beam 3 --max-len-b 20"
# By account. `default` has the adapter acme and the glossary acme-terms as its defaults.
KEYS = {name: f"secret-of-{name}" for name in ("admin", "default", "rival", "uploader")}


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    directory: Path
    client: httpx.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def read_log(self):
        return (self.directory / "server.log").read_text(encoding="utf-8")

    def request(self, method, path, account="admin", headers=None, **keywords):
        key_header = {"Authorization": f"DeepL-Auth-Key {KEYS[account]}"} if account else {}
        return self.client.request(method, path, headers=key_header | (headers or {}), **keywords)

    def post_translation(self, text, account="admin", **parameters):
        return self.request(
            "POST", "/translate", account, json={"q": text, "source": "de", "target": "en"} | parameters
        )

    def translate(self, text, account="admin", **parameters):
        response = self.post_translation(text, account, **parameters)
        assert response.status_code == 200, response.text
        return response.json()["translatedText"]

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def send_bytes(self, content):
        """Return the open connection."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(content)
        return connection


@contextmanager
def start_server(directory, *flags):
    log_path = directory / "server.log"
    arguments = split_arguments("-m fairseq.cli serve --cpu --port 0 --log-file", log_path, *flags)
    with start_process([sys.executable, *arguments]) as process:

        def find_port():
            assert process.poll() is None, process.stderr.read()
            return log_path.exists() and re.search(
                r"at http://127\.0\.0\.1:(\d+)", log_path.read_text(encoding="utf-8")
            )

        wait_until(find_port, timeout=300)
        port = int(find_port()[1])
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, headers={"Connection": "close"}
        ) as client:
            yield Server(process, port, directory, client)


def format_post(path, headers, body=b""):
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}\r\n\r\n".encode()
        + body
    )


def format_translation(texts):
    body = json.dumps({"q": texts, "source": "de", "target": "en"}).encode()
    return format_post("/translate", f"Content-Length: {len(body)}", body)


def read_response(connection):
    """Return the status and the JSON body, and close the connection."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def translate_with_command(directory, model, lines, *flags):
    """Return the output lines of fairseq-translate, by default from German into English."""
    input_path = write_lines(directory / "input.txt", lines)
    languages = "" if any("-s " in str(flag) for flag in flags) else "-s de -t en"
    return run_command(
        "translate", SEARCH, languages, "--path", model, "--input", input_path, *flags
    ).stdout.splitlines()
