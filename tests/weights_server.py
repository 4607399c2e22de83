"""A local HTTP server in place of the zoo's host, and a zoo whose metafile points at it."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

from odet.config import files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()
        self.wfile.write(self.server.content[: self.server.bytes_sent])

    def log_message(self, *args):
        pass


class _Server(HTTPServer):
    content, status, bytes_sent, requests = b"", 200, None, 0

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"


@contextmanager
def serving(content):
    """Answer every path with `content`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.content = content
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def publish(server, folder, monkeypatch, config_text=""):
    """Make `folder` the zoo, with the server's content as mmdet::family/model.py's weights."""
    url = server.url(f"model-{hashlib.sha256(server.content).hexdigest()[:8]}.pth")
    (folder / "family").mkdir(parents=True)
    (folder / "family/model.py").write_text(config_text)
    models = [{"Config": "configs/family/model.py", "Weights": url}]
    (folder / "family/metafile.yml").write_text(yaml.dump({"Models": models}))
    monkeypatch.setattr(
        files, "_zoo_folder", lambda of, package: folder if of == 2 else folder.with_name("none")
    )
    monkeypatch.setenv("TORCH_HOME", str(folder.parent / "torch"))
    return url
