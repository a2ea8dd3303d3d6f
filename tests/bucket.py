"""A stand-in for Cloud Storage on loopback: as much of its JSON API as gcsfs and Orbax call."""

import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_TIME = "2026-01-01T00:00:00.000Z"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        match = re.fullmatch(r"(?:/\w+)?/storage/v1/b/bucket(/o)?(?:/(.*))?", path)
        if not match:
            return _error(404)
        name = unquote(match[2] or "") or query.get("name")
        if "/rewriteTo/b/bucket/o/" in path:
            source, target = name.split("/rewriteTo/b/bucket/o/")
            self.upload(target, {"uploadType": "media"}, self.server.files[source])
            return 200, {"done": True}, {}
        if self.command in ("POST", "PUT") and query["uploadType"] == "multipart":
            boundary = re.search('boundary="(.*)"', self.headers["Content-Type"])[1].encode()
            parts = body.split(b"\n--" + boundary)[:2]
            metadata, body = (part.split(b"\n\n", 1)[1] for part in parts)
            name = json.loads(metadata)["name"]
        if not name:
            return 200, self.listing(query) if match[1] else {"name": "bucket"}, {}

        generation = str(self.server.generations.get(name, 0))
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if self.command in ("POST", "PUT"):
            return self.upload(name, query, body)
        if name not in self.server.files:
            return _error(404)
        if self.command == "DELETE":
            del self.server.files[name], self.server.generations[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        return self.download(name) if query.get("alt") == "media" else (200, self.about(name), {})

    def about(self, name):
        size, generation = len(self.server.files[name]), self.server.generations[name]
        facts = {"bucket": "bucket", "name": name, "size": size, "generation": generation}
        facts |= {"kind": "storage#object", "updated": _TIME, "timeCreated": _TIME}
        return {key: str(value) for key, value in facts.items()}

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.server.files):
            inside = query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff")
            if inside and name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    folders.add(prefix + head + slash)
                else:
                    items.append(self.about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def download(self, name):
        content = self.server.files[name]
        headers = {"x-goog-generation": self.server.generations[name]}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        if not part:
            return _error(416)
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, headers

    def upload(self, name, query, body):
        if self.server.read_only:
            return _error(403)
        if query["uploadType"] == "resumable":  # The files here are small: one part follows.
            url = f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o"
            return 200, b"", {"Location": f"{url}?uploadType=media&name={quote(name)}"}
        self.server.files[name], self.server.generations[name] = body, next(self.server.counter)
        return 200, self.about(name), {}


def _error(status):
    return status, {"error": {"code": status, "message": f"status {status}"}}, {}


@contextmanager
def serve_bucket():
    """gs://bucket, with its content in `.files`. A process with `.env` asks no other address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.files, server.generations, server.counter = {}, {}, itertools.count(1)
    server.lock, server.read_only = threading.Lock(), False
    server.handle_error = lambda *_: None  # A client may hang up.
    address = f"127.0.0.1:{server.server_port}"
    server.env = {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        # No client finds credentials, or looks for them anywhere but here.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": "no-credentials.json",
        "FSSPEC_GCS": '{"token": "anon"}',
        "NO_GCE_CHECK": "true",
        **{f"GCE_METADATA_{name}": address for name in ("HOST", "ROOT", "IP")},
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
