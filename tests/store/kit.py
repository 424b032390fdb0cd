"""Content, models and an image host for the tests of the store and of HTTP."""

import hashlib
import io
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from PIL import Image

# It logs each call, and waits while its folder holds a file named "closed".
TIMES = """
with open(folder + "/calls", "a") as log:
    print(len(inputs["x"]), file=log)
while os.path.exists(folder + "/closed"):
    time.sleep(0.01)
if (inputs["x"] == 666).any():
    raise RuntimeError("cursed row")
return {{"y": inputs["x"] * {}}}
"""
VECTOR = {"x": ("FP32", [-1])}, {"y": ("FP32", [-1])}
# Its class is the strongest colour: 0 for red, 1 for green and 2 for blue.
COLOUR = (
    {"image": ("UINT8", [8, 8, 3])},
    {"scores": ("FP32", [3])},
    'return {"scores": np.float32(inputs["image"].mean((1, 2)))}',
)


def ref(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), colour).save(file, "png")
    return file.getvalue()


def path_of(folder, reference):
    return folder / reference[7:9] / reference[7:]


def rows_run(folder):
    """The size of each call to a `TIMES` model so far."""
    return list(map(int, (folder / "calls").read_text().split())) if (folder / "calls").exists() else []


def metric(worker, name, **labels):
    lines = [line for line in worker.get("/metrics")[1].splitlines() if re.match(rf"inferstream_{name}\b", line)]
    return sum(float(line.split()[-1]) for line in lines if all(f'{k}="{v}"' in line for k, v in labels.items()))


class Host(ThreadingHTTPServer):
    """Serves `files`, and misbehaves on request. `seen` has the path and headers of each request."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.seen, self.go_on = {}, [], threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def url(self, path):
        return f"http://{self.address}{path}"

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, url = self.server, urlsplit(self.path)
        host.seen.append((self.path, self.headers))
        options, body = dict(parse_qsl(url.query)), host.files.get(url.path)
        is_first = [path for path, _ in host.seen].count(self.path) == 1
        status = 302 if "to" in options else 503 if "flaky" in options and is_first else 404 if body is None else 200
        self.send_response(status)
        self.send_header("Set-Cookie", "visitor=1")
        if "to" in options:
            self.send_header("Location", options["to"].replace("itself", self.path))
        elif "length" in options:
            self.send_header("Content-Length", options["length"])
        self.end_headers()
        with suppress(OSError):
            while "endless" in options:
                self.wfile.write(bytes(2**16))
            while "trickle" in options and not host.go_on.wait(0.1):
                self.wfile.write(b"\0")
            if "held" in options:
                host.go_on.wait()
            self.wfile.write(body or b"")

    def log_message(self, *_):
        pass
