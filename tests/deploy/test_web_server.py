import threading
from http.client import HTTPConnection

import pytest

from ortkv import Error
from ortkv._apps.web import npm
from ortkv._apps.web.server import Server


@pytest.fixture
def server(tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle" / "manifest.json").write_text("{}")
    (tmp_path / "private.txt").write_text("not served")
    with Server(0, {"bundle": tmp_path / "bundle"}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get(server, path, **headers):
    connection = HTTPConnection(*server.server_address)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.getheader("Content-Type"), response.read()


def test_it_serves_the_page_the_runner_and_the_bundle_on_loopback(server):
    assert server.server_address[0] == "127.0.0.1"
    assert b"<canvas" in get(server, "/")[2]
    assert get(server, "/runner/ortkv.js")[:2] == (200, "text/javascript")
    assert get(server, "/bundle/manifest.json?v=1")[2] == b"{}"


def test_it_serves_nothing_else(server):
    assert get(server, "/bundle/../private.txt")[0] == 404
    assert get(server, "/bundle/")[0] == 404
    assert get(server, "/", Host="other.invalid")[0] == 403


def test_a_port_in_use_is_explained(server):
    with pytest.raises(Error, match="another --port"):
        Server(server.server_port, {})


def test_a_missing_npm_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ORTKV_CACHE_DIR", str(tmp_path))
    with pytest.raises(Error, match="Install Node"):
        npm.onnxruntime_web()
