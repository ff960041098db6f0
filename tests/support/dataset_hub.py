"""A Hugging Face Hub on loopback, which serves one folder as a data set and records which bytes are fetched."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME, COMMIT = "someone/corpus", "c0ffee" * 6 + "abcd"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        entries = {str(each.relative_to(folder)): each for each in sorted(folder.rglob("*"))}
        if found := re.fullmatch(f"/datasets/{NAME}/resolve/[^/]+/(.+)", path):
            return self._file(found[1], entries.get(found[1]))
        if found := re.fullmatch(f"/api/datasets/{NAME}/tree/[^/]+/?(.*)", path):
            prefix, is_deep = found[1] and f"{found[1]}/", "recursive=true" in self.path.lower()
            inside = [name for name in entries if name.startswith(prefix)]
            names = [name for name in inside if is_deep or "/" not in name.removeprefix(prefix)]
            return self._json([_entry(name, entries[name]) for name in names]) if names else self._missing()
        if "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self._json([_entry(name, entries[name]) for name in asked if name in entries])
        if re.fullmatch(f"/api/datasets/{NAME}(/revision/.+)?", path):
            return self._json({"id": NAME, "sha": COMMIT})
        return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def _file(self, name, file):
        if not file or file.is_dir():
            return self._missing()
        content = file.read_bytes()
        status, headers = 200, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "Accept-Ranges": "bytes"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(len(content), int(wanted[2] or len(content)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            status, content = 206, content[start:stop]
        if self.command == "GET" and name != "README.md":
            self.server.fetched[name] += len(content)
        return self._send(status, content, headers)

    def _missing(self):
        self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *unused):
        pass


def _entry(name, path):
    return {"type": "directory" if path.is_dir() else "file", "path": name, "size": path.stat().st_size, "oid": COMMIT}


@contextmanager
def serving(folder):
    """Yield the Hub's address, and a counter of the bytes that have been fetched of each data file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fetched = folder, Counter()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.fetched
        finally:
            server.shutdown()
