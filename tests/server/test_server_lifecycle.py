"""A server without keys, whose requests are slow: overload, disconnection, slow clients and SIGTERM."""

import pytest
from process_helpers import wait_until
from server_helpers import format_post, format_translation, read_response, start_server

# Every sentence takes 200 steps, and few share a batch.
SLOW_SEARCH = "--beam 1 --min-len 200 --max-len-b 200 --batch-size 4"


def check_overload_and_disconnection(server, line):
    documents = [server.send_bytes(format_translation([line] * 1000))]
    wait_until(lambda: server.get_metric("fairseq_waiting_sentences") > 0)
    assert server.post_translation(line).status_code == 200
    assert server.get_metric("fairseq_waiting_sentences") > 0  # the short request did not wait for the document
    documents.append(server.send_bytes(format_translation([line] * 1000)))
    wait_until(lambda: server.get_metric("fairseq_queue_length") == 2)
    response = server.post_translation(line)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert server.client.get("/health").json() == {"status": "ok"}
    for connection in documents:
        connection.close()
    wait_until(lambda: server.get_metric("fairseq_requests_total", status="499") == 2)
    assert server.get_metric("fairseq_waiting_sentences") == server.get_metric("fairseq_queue_length") == 0
    assert server.get_metric("fairseq_texts_total") == 1


def check_slow_clients(server):
    incomplete_headers = server.send_bytes(b"POST /translate HTTP/1.1\r\n")
    assert read_response(server.send_bytes(format_post("/translate", "Content-Length: 100", b"{")))[0] == 408
    with incomplete_headers:
        assert incomplete_headers.recv(1) == b""


def check_draining(server, line):
    document = server.send_bytes(format_translation([line] * 24))
    wait_until(lambda: server.get_metric("fairseq_queue_length") or server.get_metric("fairseq_texts_total") > 1)
    server.process.terminate()
    status, content = read_response(document)
    assert (status, len(content["translatedText"])) == (200, 24)
    stdout, stderr = server.process.communicate(timeout=60)
    assert (server.process.returncode, stderr) == (0, "")
    assert line not in stdout
    with pytest.raises(ConnectionRefusedError):
        server.send_bytes(b"")


def test_lifecycle(parent, lines, tmp_path):
    """The checks share one process, because starting it takes longer than all of them."""
    flags = SLOW_SEARCH, "--max-queue-length 2 --client-timeout 1"
    with start_server(tmp_path, "--path", parent, *flags) as server:
        check_overload_and_disconnection(server, lines[0])
        check_slow_clients(server)
        check_draining(server, lines[0])
