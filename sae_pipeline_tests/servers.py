"""A web server and a hub on loopback, over a folder."""

import base64
import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_PAGE = 2


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = [], 0
        self.ranges = True
        self.failure = lambda method, path: None
        """Gives a status to answer with instead, `gated`, or `cut` to end the answer early."""
        self.private = None
        """None until the repository is created."""
        self.repositories = r"lab/[\w-]+"
        """Those that the hub knows. They all hold the same files."""
        self.commit = "a" * 40
        """The hub's main branch. Each commit is a subfolder."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        path, query = unquote(parts.path), parse_qs(parts.query)
        server.requests.append((self.command, path))
        self._failure = server.failure(self.command, self.path)
        if isinstance(self._failure, int):
            return self._send(self._failure)
        if self._failure == "gated":
            return self._send(401, headers={"X-Error-Code": "GatedRepo"})
        if found := re.fullmatch(rf"/api/\w+/{server.repositories}(?:/revision/(\w+))?", path):
            root = server.folder / self._commit(found[1])
            siblings = [{"rfilename": str(each.relative_to(root))} for each in root.rglob("*") if each.is_file()]
            return self._json({"id": "lab/data", "sha": root.name, "siblings": siblings, "private": server.private})
        if found := re.fullmatch(rf"/api/\w+/{server.repositories}/tree/(\w+)/?(.*)", path):
            return self._tree(server.folder / self._commit(found[1]), found[2], query)
        if found := re.fullmatch(rf"(?:/datasets)?/{server.repositories}/resolve/(\w+)/(.*)", path):
            commit = self._commit(found[1])
            return self._file(server.folder / commit / found[2], {"X-Repo-Commit": commit})
        if (folder := server.folder / path.lstrip("/")).is_dir():
            names = ["../", "?C=N", *(each.name + "/" * each.is_dir() for each in folder.iterdir())]
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            return self._send(200, page.encode(), {"Content-Type": "text/html"})
        return self._file(folder, {})

    do_HEAD = do_GET

    def _commit(self, revision):
        return self.server.commit if revision in (None, "main") else revision

    def do_POST(self):
        """As much of creating a repository and committing to it as a client needs."""
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append((self.command, self.path))
        self._failure = server.failure(self.command, self.path)
        if self._failure:
            return self._send(self._failure)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            if server.private is None:
                server.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            return self._json({"url": f"{server.url}/lab/{asked['name']}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self._json({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]})
        if "/commit/" in self.path:
            before, server.commit = server.commit, hashlib.sha1(body + server.commit.encode()).hexdigest()
            root = shutil.copytree(server.folder / before, server.folder / server.commit)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    (path := root / line["value"]["path"]).parent.mkdir(exist_ok=True)
                    path.write_bytes(base64.b64decode(line["value"]["content"]))
                elif line["key"] == "deletedFile":
                    (root / line["value"]["path"]).unlink()
            return self._json({"commitUrl": f"{server.url}/lab/saes/commit/{root.name}", "commitOid": root.name})
        return self._json({})

    def _tree(self, root, inner, query):
        page, is_deep = int(query.get("page", [0])[0]), query.get("recursive", [""])[0].lower() == "true"
        if not (root / inner).is_dir():
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        entries = [
            {"type": "file" if each.is_file() else "directory", "path": str(each.relative_to(root))}
            | {"size": each.stat().st_size, "oid": _hash(each) if each.is_file() else "0"}
            for each in sorted((root / inner).glob("**/*" if is_deep else "*"))
        ]
        following = f'<{self.server.url}{urlsplit(self.path).path}?page={page + _PAGE}&recursive={is_deep}>; rel="next"'
        return self._json(entries[page : page + _PAGE], {"Link": following} if page + _PAGE < len(entries) else {})

    def _file(self, path, headers):
        if not path.is_file():
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        body, headers = path.read_bytes(), headers | {"ETag": f'"{_hash(path)}"'}
        if not self.server.ranges or not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._send(200, body, headers)
        first, part = int(asked[1]), body[int(asked[1]) : int(asked[2]) + 1]
        return self._send(206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(body)}"})

    def _json(self, value, headers=()):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json", **dict(headers)})

    def _send(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if self._failure == "cut" else body)


def _hash(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextmanager
def served(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with Server(folder) as server:
        server.handle_error = lambda *arguments: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
