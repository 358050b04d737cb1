"""Model names. Each hub's real client downloads from a loopback server."""

import hashlib
import json
import os
import select
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

import pytest

from modelscope_server import serve_in_thread
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.hub import find_model, resolve_hub_id

CONTENT = b"weights"
DIGEST, COMMIT = hashlib.sha256(CONTENT).hexdigest(), "c" * 40
HUBS = [("ms:", "ModelScope"), ("hf:", "Hugging Face")]
FIND_MODELS = """
import sys
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.hub import find_model
for name in sys.argv[1:]:
    try:
        print(find_model(name))
    except ModelError as error:
        print(repr(error))
"""


def make_routes(hub_id, files, missing=()):
    """Both hubs' responses for a repository. Its `missing` files are listed, but not served."""
    names, size = [*files, *missing], len(CONTENT)
    info = {"id": hub_id, "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
    tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name in names]
    blobs = [{"Path": name, "Type": "blob", "Size": size, "Sha256": DIGEST} for name in names]
    return {
        **{f"/api/models/{hub_id}/revision/{revision}": info for revision in ("main", "v2")},
        f"/api/models/{hub_id}/tree/{COMMIT}": tree,
        **{f"/{hub_id}/resolve/{COMMIT}/{name}": CONTENT for name in files},
        f"/api/v1/models/{hub_id}/repo/files": {"Code": 200, "Data": {"Files": blobs}},
        f"/api/v1/models/{hub_id}/repo": None if missing else CONTENT,
    }


ROUTES = {
    **make_routes("owner/name", ["model.pt"]),
    **make_routes("owner/partial", ["config.yaml"], missing=["model.pt"]),
    **make_routes("owner/archive", ["README.md", "archive.nemo"]),
}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_unknown = "no-such-tag" in self.path  # ModelScope has the revision in the query
        response = None if is_unknown else ROUTES.get(urlsplit(self.path).path)
        body = response if isinstance(response, bytes) else json.dumps(response or {}).encode()
        self.send_response(200 if response else 404)
        for header in [("Content-Length", len(body)), ("ETag", DIGEST), ("X-Repo-Commit", COMMIT)]:
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


class SocksHandler(StreamRequestHandler):
    """A SOCKS5 proxy that relays every connection to `server.upstream`, whatever was requested."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])  # the authentication methods
        self.wfile.write(b"\5\0")
        assert self.rfile.read(10)[:4] == b"\5\1\0\1"  # CONNECT to an IPv4 address
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.upstream) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            while data := (source := select.select(peers, [], [])[0][0]).recv(2**16):
                peers[source].sendall(data)


@pytest.fixture
def hub():
    with serve_in_thread(ThreadingHTTPServer, HubHandler) as server:
        yield server


@pytest.fixture
def find_models(hub, tmp_path):
    """Return each model's path or error. A new process, since the clients read these on import."""

    def find(*names, endpoint=f"http://127.0.0.1:{hub.server_port}", **variables):
        environment = {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(tmp_path),
            "HF_ENDPOINT": endpoint,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "MODELSCOPE_ENDPOINT": endpoint,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "MODELSCOPE_API_MAX_RETRIES": "0",
            "MODELSCOPE_API_TIMEOUT": "600",  # with no retries, a busy machine must not time out
            "MODELSCOPE_REPO_TREE_PAGE_TIMEOUT_SECONDS": "600",
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
        }
        command = [sys.executable, "-c", FIND_MODELS, *names]
        output = subprocess.check_output(command, env=environment | variables, cwd=tmp_path)
        return output.decode().splitlines()

    return find


def read_weights(directory):
    return Path(directory, "model.pt").read_bytes()


@pytest.mark.parametrize(("prefix", "hub_name"), HUBS)
def test_hub_id_is_downloaded_and_then_found_offline(find_models, hub, prefix, hub_name):
    names = ("name", "name@v2", "partial", "absent", "name@no-such-tag", "archive")
    names = [f"{prefix}owner/{name}" for name in names]
    latest, tagged, partial, absent, bad_tag, archive = find_models(*names)
    assert read_weights(latest) == read_weights(tagged) == CONTENT
    assert "owner/absent" in absent and "convert_nemo_to_hf.py" in archive

    hub.shutdown()
    hub.server_close()
    *offline, offline_partial = find_models(*names[:3])
    assert offline == [latest, tagged]
    for message in (partial, offline_partial, absent, bad_tag):
        assert "cannot" in message and hub_name in message


def test_hugging_face_download_accepts_huge_timeouts(find_models):
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
    assert read_weights(*find_models("hf:owner/name", **timeouts)) == CONTENT


def test_legacy_modelscope_cache_does_not_hide_an_unknown_revision(find_models, tmp_path):
    (legacy := tmp_path / ".cache/modelscope/hub/models/owner/name").mkdir(parents=True)
    (legacy / "model.pt").write_bytes(CONTENT)
    error, latest = find_models("ms:owner/name@no-such-tag", "ms:owner/name")
    assert "owner/name@no-such-tag" in error and "cannot be fetched" in error
    assert latest == str(legacy)


def test_both_hubs_download_through_a_socks_proxy(find_models, hub):
    with serve_in_thread(ThreadingTCPServer, SocksHandler) as proxy, socket.socket() as closed:
        proxy.upstream = hub.server_address
        closed.bind(("127.0.0.1", 0))  # it refuses connections, so only the proxy can respond
        directories = find_models(
            *(f"{prefix}owner/name" for prefix, _ in HUBS),
            endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}",
            ALL_PROXY=f"socks5://127.0.0.1:{proxy.server_address[1]}",
        )
    assert list(map(read_weights, directories)) == [CONTENT, CONTENT]


@pytest.mark.parametrize(
    ("files", "name"),
    [(["a.nemo"], "a.nemo"), (["a.nemo"], ""), (["model_config.yaml", "model_weights.ckpt"], "")],
)
def test_nemo_model_is_refused_with_the_conversion(tmp_path, files, name):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(ModelError, match=r"\.nemo format.*convert_nemo_to_hf\.py"):
        find_model(str(tmp_path / name))


def test_nemo_archive_beside_supported_weights_is_ignored(tmp_path):
    for file in ("a.nemo", "model.safetensors"):
        (tmp_path / file).touch()
    assert find_model(str(tmp_path)) == tmp_path


@pytest.mark.parametrize(
    ("name", "hub"), [("espnet/a", "hf:"), ("iic/a", "ms:"), ("ms:espnet/a", ""), ("hf:iic/a", "")]
)
def test_bare_hub_id_defaults_to_modelscope_except_for_espnet(name, hub):
    assert resolve_hub_id(name) == hub + name


@pytest.mark.parametrize(
    "name",
    [
        *("", "typo", "./a/b", "../a", "/a/b", "a/b/", "a/b/c", "~/a"),
        *("a/model.pth", "a/model.nemo", "exp/typo"),
    ],
)
def test_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", None)  # never download
    Path("exp").mkdir()
    with pytest.raises(ModelError, match="there is no model at"):
        find_model(name)
