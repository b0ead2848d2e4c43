"""A mock Hub on the loopback interface, with the routes that the real clients use to download and upload."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from helpers import run_python

COMMIT = "c" * 40
TOKEN = "hf_" + "good" * 8
REPO_PATTERN = r"(/api)?(?:/datasets|/models)?/(?:org|KhayaAI)/([\w-]+)(?:\.git)?(?:/([\w-]+)(?:/[^/]+/?(.*))?)?"


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        if url.path.startswith("/storage/"):
            return self.store_object(url.path.rpartition("/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if url.path in ("/api/whoami-v2", "/api/repos/create") and not is_authorized:
            return self.send_reply(401, {"error": "Invalid credentials in Authorization header"})
        if url.path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.send_reply(200, {"name": "org"})
        if url.path == "/api/repos/create":
            return self.create_repo(json.loads(body))
        match = re.fullmatch(REPO_PATTERN, unquote(url.path))
        if not match or not (repo := hub.root / match[2]).is_dir() or (repo.name in hub.private and not is_authorized):
            return self.send_reply(404, {}, "RepoNotFound")
        if match[3] in ("preupload", "info", "commit", "settings"):
            handler = getattr(self, f"handle_{match[3]}")
            return self.send_reply(200, handler(repo, body)) if is_authorized else self.send_reply(401, {})
        if not (target := repo / (match[4] or "")).exists():
            return self.send_reply(404, {}, "EntryNotFound")
        if not match[1]:
            if target.name in hub.unavailable:
                return self.send_reply(403, {})
            hub.fetched += [target.name] * (self.command == "GET")
            return self.send_reply(200, target.read_bytes())
        if match[3] == "tree":
            paths = target.rglob("*") if "recursive=true" in url.query.lower() else target.iterdir()
            return self.send_reply(200, [self.build_tree_entry(repo, path) for path in sorted(paths)])
        files = [{"rfilename": str(path.relative_to(repo))} for path in repo.rglob("*") if path.is_file()]
        repo_info = {"id": f"org/{repo.name}", "sha": COMMIT, "siblings": files, "private": repo.name in hub.private}
        return self.send_reply(200, [] if match[3] == "paths-info" else repo_info)

    do_HEAD = do_POST = do_PUT = do_GET

    def create_repo(self, request):
        repo = self.server.root / request["name"]
        if not (existed := repo.exists()):
            repo.mkdir(parents=True)
            self.server.private |= {repo.name} if request.get("visibility") == "private" else set()
        self.send_reply(409 if existed else 200, {"url": f"{self.server.url}/org/{repo.name}"})

    def handle_settings(self, repo, body):
        self.server.private -= {repo.name} if json.loads(body).get("visibility") == "public" else set()
        return {}

    def handle_preupload(self, repo, body):
        modes = {file["path"]: "lfs" if file["size"] > 50_000 else "regular" for file in json.loads(body)["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def handle_info(self, repo, body):
        """Git LFS's batch request."""
        objects = json.loads(body)["objects"]
        for lfs_object in (lfs_object for lfs_object in objects if lfs_object["oid"] not in self.server.lfs_objects):
            lfs_object["actions"] = {"upload": {"href": f"{self.server.url}/storage/{lfs_object['oid']}"}}
        return {"objects": objects}

    def store_object(self, oid):
        if self.server.interrupt_uploads:
            self.rfile.read(1000)
            self.close_connection = True
            return
        self.server.lfs_objects[oid] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_reply(200, {})

    def handle_commit(self, repo, body):
        for kind, change in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                (repo / change["path"]).unlink()
            elif kind != "header":
                (repo / change["path"]).parent.mkdir(exist_ok=True)
                content = (
                    self.server.lfs_objects[change["oid"]] if kind == "lfsFile" else base64.b64decode(change["content"])
                )
                (repo / change["path"]).write_bytes(content)
        self.server.commit_count += 1
        return {"commitUrl": f"{self.server.url}/org/{repo.name}/commit/{COMMIT}", "commitOid": COMMIT}

    def build_tree_entry(self, repo, path):
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": str(path.relative_to(repo)), "size": path.stat().st_size, "oid": COMMIT}

    def send_reply(self, status, body, error=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def connect_clients(hub, monkeypatch):
    """Point this process's Hub clients, which read their environment at import, at `hub` and its empty cache."""
    import datasets
    from huggingface_hub import constants

    def resolve_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    for module in (constants, datasets.config):
        for name, value in list(vars(module).items()):
            if name.isupper() and isinstance(value, str) and value.startswith("https://huggingface.co"):
                monkeypatch.setattr(module, name, value.replace("https://huggingface.co", hub.url))
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{hub.environment['HF_HOME']}/hub")
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", f"{hub.environment['HF_HOME']}/assets")


@contextmanager
def serve_mock_hub(directory):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.root, server.url = directory / "hub", f"http://127.0.0.1:{server.server_port}"
    server.fetched, server.private, server.lfs_objects, server.commit_count, server.interrupt_uploads = (
        [],
        set(),
        {},
        0,
        False,
    )
    server.unavailable = set()  # File names whose download fails.
    server.environment = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(directory / "home"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_TOKEN": TOKEN,
    }
    server.dondo = lambda *arguments: run_python("-m", "dondo", *arguments, "--json", env=server.environment)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
