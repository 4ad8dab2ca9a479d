"""A stand-in for Cloud Storage on the loopback interface. It counts requests, and fails some on demand.

Use it with `from tests.bucket import bucket  # noqa: F401`, or as a context manager.
"""

import asyncio
import contextlib
import datetime
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import types
import urllib.parse
import uuid
from pathlib import Path

import pytest

# Orbax asks Google what kind of bucket it has, by a way that no setting redirects.
_CONFINED = """
import runpy, sys
sys.modules["tensorflow"] = None
from orbax.checkpoint._src.path import gcs_utils
assert gcs_utils._get_bucket_info
gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()
from input_pipeline.io import bucket
from input_pipeline.io import lock
lock.HEARTBEAT = 0.5
runpy.run_module(sys.argv.pop(1), None, "__main__")
"""


class StandIn:
    url = "gs://bucket"

    def __init__(self):
        self.objects = {}  # name -> (bytes, metadata)
        self.requests = []  # (method, name); a listing's name is "", a download's method "READ"
        self.bytes_read = 0
        self.fail_every = 0  # every n-th request gets a 503 or, for every other download, breaks off halfway
        self.failed = 0
        self.forbidden = False
        self.fault = lambda method, name: None  # or for this request a status, "hang", or "short" for a download
        self._closed = threading.Event()
        self._uploads = {}
        self._lock = threading.Lock()

    def put(self, name, data):
        now = datetime.datetime.now(datetime.UTC)
        stamp, generation = now.strftime("%Y-%m-%dT%H:%M:%S.%fZ"), str(int(now.timestamp() * 1e6))
        metadata = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))}
        self.objects[name] = bytes(data), metadata | {"updated": stamp, "timeCreated": stamp, "generation": generation}
        return self.objects[name][1]

    def put_folder(self, folder, name):
        """Returns the copy's gs:// name. No request is counted."""
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{name}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{name}"

    def __enter__(self):
        import gcsfs.retry

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.bucket = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self._patch = pytest.MonkeyPatch()
        for name, value in {
            "STORAGE_EMULATOR_HOST": self.endpoint,  # which also makes the file layer anonymous
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            self._patch.setenv(name, value)
        self._patch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
        return self

    def __exit__(self, *_):
        self._patch.undo()
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def start(self, flags, module="lit_jax.main"):
        """The command line in a process of its own, where Orbax and TensorStore also go to the stand-in."""
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "1",
            "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "2",
            "PYTHONPATH": str(Path(__file__).parent.parent),
            "EPATH_USE_TF": "0",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS": '{"token": "anon"}',
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.endpoint,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_ROOT": self.endpoint.removeprefix("http://"),
        }
        command = [sys.executable, "-c", _CONFINED, module, *flags]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def answer(self, method, url, headers, body):
        """(status, body, headers) for one request of the JSON API."""
        url = urllib.parse.urlsplit(url)
        if url.path.startswith("/batch"):
            statuses = [self.answer("DELETE", part, {}, b"")[0] for part in re.findall(r"DELETE (\S+)", body.decode())]
            parts = "".join(f"--part\nHTTP/1.1 {status}\n" for status in statuses)
            return 200, f"{parts}--part--".encode(), {"Content-Type": "multipart/mixed; boundary=part"}
        query = dict(urllib.parse.parse_qsl(url.query))
        bucket, name = re.search(r"/b/([^/]+)(?:/o/?(.*))?", url.path).groups()
        if name is None:
            return (200, {"kind": "storage#bucket", "name": bucket}, {}) if bucket == "bucket" else _error(404)
        name, _, moved = map(urllib.parse.unquote, name.partition("/moveTo/o/"))
        download = query.get("alt") == "media"
        self.requests.append(("READ" if download else method, name or query.get("name", "")))
        if (fault := self.fault(*self.requests[-1])) not in (None, "short"):
            return (None, b"", {}) if fault == "hang" else _error(fault)
        failing = self.fail_every and len(self.requests) % self.fail_every == 0
        self.failed += bool(failing)
        if failing and not (download and self.failed % 2):
            return _error(503)
        if self.forbidden or bucket != "bucket":
            return _error(403 if self.forbidden else 404)
        generation = self.objects.get(name or query.get("name"), (0, {"generation": "0"}))[1]["generation"]
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if name in self.objects and query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if url.path.startswith("/upload"):
            return self._upload(query, headers, body)
        if not name:
            return 200, self._list(query), {}
        if name not in self.objects:
            return _error(404)
        data, metadata = self.objects[name]
        if method == "DELETE" or moved:
            del self.objects[name]
            return (200, self.put(moved, data), {}) if moved else (204, b"", {})
        if not download:
            return 200, metadata, {}
        first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", "bytes=0-")).groups()
        if first and data and int(first) >= len(data):
            return _error(416)
        start = int(first) if first else max(0, len(data) - int(last))
        data = data[int(first) : int(last) + 1 if last else None] if first else data[-int(last) :]
        data = data[: len(data) // 2] if fault == "short" else data  # and the headers agree with it
        self.bytes_read += len(data)
        status = 206 if "Range" in headers else 200
        return (
            status,
            data[: len(data) // 2] if failing else data,
            {
                "Content-Length": len(data),
                "x-goog-generation": generation,
                "x-goog-stored-content-length": metadata["size"],
            }
            | ({"Content-Range": f"bytes {start}-{start + len(data) - 1}/{metadata['size']}"} if status == 206 else {}),
        )

    def _list(self, query):
        prefix, found = query.get("prefix", ""), {}
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            head, slash, _ = name[len(prefix) :].partition("/")
            folder = slash and query.get("delimiter")
            found[f"{prefix}{head}/" if folder else name] = None if folder else self.objects[name][1]
        start = int(query.get("pageToken", 0))
        end = start + int(query.get("maxResults", 1000))
        page = list(found.items())[start:end]
        listed = {"items": [item for _, item in page if item], "prefixes": [name for name, item in page if not item]}
        return {"kind": "storage#objects", **listed} | ({"nextPageToken": str(end)} if end < len(found) else {})

    def _upload(self, query, headers, body):
        if "upload_id" in query:
            name, data = self._uploads[query["upload_id"]]
            first, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", headers["Content-Range"]).groups()
            if first:
                data[int(first) :] = body
            if total == str(len(data)):
                return 200, self.put(name, data), {}
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        if query["uploadType"] == "media":
            return 200, self.put(query["name"], body), {}
        if query["uploadType"] == "resumable":
            key = uuid.uuid4().hex
            self._uploads[key] = query.get("name") or json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": f"{self.endpoint}/upload/storage/v1/b/bucket/o?upload_id={key}"}
        boundary = re.search(r'boundary="?([^"]+)', headers["Content-Type"])[1].encode()
        metadata, data = (part.split(b"\n\n", 1)[1][:-1] for part in body.split(b"--" + boundary)[1:3])
        return 200, self.put(json.loads(metadata)["name"], data), {}


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.bucket._lock:
            status, body, headers = self.server.bucket.answer(self.command, self.path, self.headers, body)
        if status is None:
            self.server.bucket._closed.wait()
            self.close_connection = True
            return
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Connection": "close"} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the client may not wait for the body
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """An empty gs://bucket, and an empty local cache."""
    monkeypatch.setenv("LIT_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
    with StandIn() as stand_in:
        yield stand_in
