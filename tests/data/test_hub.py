"""The real client against a Hub of our own on the loopback address."""

import functools
import http.server
import threading
import time

import huggingface_hub
import pytest

from ipujax.data import hub
from ipujax.reading import DataError

NAME, OLD, NEW = "someone/model", "1" * 40, "2" * 40


class Request(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, (revision, file) = self.server, self.path.split("/")[-2:]
        server.asked.append(self.path)
        revision = server.main if revision == "main" else revision
        body, headers = revision.encode(), {"X-Repo-Commit": revision, "ETag": f'"{revision[1:]}{file[0]}"'}
        if server.fault:
            (status, headers), body = server.fault, b""
        elif file in server.files[revision]:
            status = 200
        else:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def restart():
    """Forget what a new process would not know."""
    hub._download.cache_clear()
    hub._revisions.clear()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.main, server.fault, server.asked = OLD, None, []
        server.files = {OLD: ["a.json", "b.json"], NEW: ["a.json", "b.json", "c.json"]}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cache = {"cache_dir": tmp_path / ".cache"}
        here = cache | {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        for name, options in (("hf_hub_download", here), ("try_to_load_from_cache", cache)):
            monkeypatch.setattr(
                huggingface_hub, name, functools.partial(getattr(huggingface_hub, name), **options)
            )
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
        monkeypatch.chdir(tmp_path)
        restart()
        yield server
        restart()
        server.shutdown()


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_an_outage_is_not_a_missing_file(server, status):
    server.fault = status, {}
    with pytest.raises(DataError, match=f"{NAME}.*could not be fetched.*{status}"):
        hub.optional_file(NAME, "a.json")
    server.fault = None
    assert hub.optional_file(NAME, "a.json").read_text() == OLD


def test_what_was_once_fetched_or_found_absent_outlasts_an_outage(server):
    assert hub.optional_file(NAME, "c.json") is None and hub.optional_file(NAME, "a.json")
    restart()
    server.fault = 503, {}
    assert hub.optional_file(NAME, "c.json") is None and hub.optional_file(NAME, "a.json")
    with pytest.raises(DataError, match=r"b\.json could not be fetched"):
        hub.optional_file(NAME, "b.json")


def test_a_revision_is_asked_only_once_for_a_file_that_it_lacks(server):
    for _ in range(2):
        restart()
        assert hub.optional_file(NAME, "a.json") and hub.optional_file(NAME, "c.json") is None
    assert sum(path.endswith("c.json") for path in server.asked) == 1


def test_a_mirrors_plain_404_is_a_missing_file_and_a_missing_model_is_not(server):
    server.fault = 404, {}
    assert hub.optional_file(NAME, "a.json") is None
    server.fault = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Ask its owner for access."}
    with pytest.raises(DataError, match="Ask its owner for access"):
        hub.optional_file(NAME, "b.json")
    server.fault = 404, {"X-Error-Code": "RepoNotFound"}
    with pytest.raises(DataError, match="could not be fetched"):
        hub.optional_file(NAME, "b.json")


@pytest.mark.parametrize("first", ["a.json", "c.json"])
def test_all_files_come_from_the_first_revision_seen(server, first):
    hub.optional_file(NAME, first)
    server.main = NEW
    assert hub.model_file(NAME, "b.json").read_text() == OLD and hub.optional_file(NAME, "c.json") is None
    restart()
    assert hub.model_file(NAME, "b.json").read_text() == NEW


@pytest.mark.parametrize(
    "path",
    ["runs/prices", "trained/pirces", "trianed/prices", "prices", "configs/prices.yaml", "a/b/c", "./a"],
)
def test_a_slip_in_a_path_is_not_sent(server, path, tmp_path):
    (tmp_path / "trained/prices").mkdir(parents=True)
    with pytest.raises(DataError, match="no such folder"):
        hub.model_file(path, "a.json")
    assert not hub.is_hub_name(path) and server.asked == []


@pytest.mark.parametrize("name", ["someone/prices", "bert-base-uncased", "xlm-roberta-large", "gpt2"])
def test_a_name_is_sent(server, name, tmp_path):
    (tmp_path / "trained/prices").mkdir(parents=True)
    assert hub.model_file(name, "a.json").read_text() == OLD
