"""A loopback server with the routes that ModelScope's client uses to upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from modelscope_hub.config import set_default_config

TOKEN, OWNER, PRIVATE, PUBLIC = "ms-token-of-the-test", "owner", 1, 5


@contextmanager
def serve_in_thread(server_class, handler):
    with server_class(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serve_modelscope(monkeypatch, directory):
    """Point the client at a new server, with its home and its cache under `directory`."""
    with serve_in_thread(ThreadingHTTPServer, Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.models, server.blobs, server.requests = {}, {}, []
        server.drop_pattern = None  # matches the requests that get no response
        server.forbidden_file = None
        for name, value in {
            "ENDPOINT": server.address,
            "HOME": directory / "home",
            "CACHE": directory / "cache",
            "DOWNLOAD_INTRA_CLOUD": "false",
            "API_TOKEN": TOKEN,
        }.items():
            monkeypatch.setenv(f"MODELSCOPE_{name}", str(value))
        set_default_config(None)  # the client would keep an earlier test's address and cache
        yield server


class Handler(BaseHTTPRequestHandler):
    def send_reply(self):
        hub, url = self.server, urlsplit(self.path)
        request = f"{self.command} {url.path}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(request)
        if hub.forbidden_file and hub.forbidden_file in url.query:
            self.send_error(403)
            return
        if hub.drop_pattern and re.search(hub.drop_pattern, request):
            return
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token != TOKEN and (token or self.command != "GET"):
            status, data = 401, f"{token} is not valid"
        else:
            status, data = self.route_request(request, parse_qs(url.query), body, token)
        if not isinstance(data, bytes):
            data = json.dumps(
                {"Code": status, "Data" if status == 200 else "Message": data}
            ).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = send_reply

    def route_request(self, request, query, body, token):
        hub = self.server
        if request.startswith("PUT /blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if request == "POST /api/v1/models":
            model = json.loads(body)
            if model["Path"] != OWNER:
                return 403, "not your namespace"
            if hub.models.setdefault(f"{OWNER}/{model['Name']}", model) is not model:
                return 400, "it already exists"
            model["files"] = {}
            return 200, {}
        match = re.fullmatch(r"\w+ /api/v1/(?:repos/)?models/([^/]+/[^/]+)(.*)", request)
        model = hub.models.get(match[1]) if match else None
        if not model or not (token or model["Visibility"] == PUBLIC):
            return 404, "not found"
        return self.route_model(model, match[2], query, body)

    def route_model(self, model, route, query, body):
        hub, files = self.server, model["files"]
        match route:
            case "":
                return 200, {"Visibility": model["Visibility"]}
            case "/info/lfs/objects/batch":
                upload = {"actions": {"upload": {"href": f"{hub.address}/blobs/new"}}}
                blobs = json.loads(body)["objects"]
                missing = [blob | upload for blob in blobs if blob["oid"] not in hub.blobs]
                return 200, {"objects": missing}
            case "/commit/master":
                for action in json.loads(body)["actions"]:
                    if action["action"] == "delete":
                        del files[action["path"]]
                        continue
                    inline = base64.b64decode(action["content"])
                    files[action["path"]] = (
                        hub.blobs[action["sha256"]] if action["type"] == "lfs" else inline
                    )
                return 200, {}
            case "/repo/files":
                entries = [
                    {"Path": name, "Type": "blob", "Size": len(data)}
                    | {"Sha256": hashlib.sha256(data).hexdigest()}
                    for name, data in files.items()
                ]
                return 200, {"Files": entries}
            case "/repo":
                return 200, files[query["FilePath"][0]]
        return 404, "not found"

    def log_message(self, *_):
        pass
