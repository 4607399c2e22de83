"""The part of MaxCompute's REST interface that a submission uses, on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

PROJECT = "vision"
INSTANCE = "20250101000000000gmock"
_RESOURCES = f"/api/projects/{PROJECT}/resources"
_INSTANCES = f"/api/projects/{PROJECT}/instances"


class MockPai(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}/api"
        self.requests = []
        self.resources = {}
        self.jobs = []
        self.refuses = None  # A method, and a part of the path.
        self.refusal = ""
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        mock, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        mock.requests.append((self.command, url.path, self.headers))
        if not mock.answers.is_set():
            mock.answers.wait(5)
        elif mock.refuses and mock.refuses[0] == self.command and mock.refuses[1] in url.path:
            self.fail(403, "AccessDenied", f"{mock.refusal} {self.headers['Authorization']}")
        elif (self.command, url.path) == ("POST", _RESOURCES):
            self.store(body, parse_qs(url.query))
        elif (self.command, url.path) == ("POST", _INSTANCES):
            self.start(ElementTree.fromstring(body).find("XflowInstance"))
        elif url.path.removeprefix(f"{_RESOURCES}/") in mock.resources:
            self.reply(200, {"x-odps-resource-type": "archive"})
        else:
            self.fail(404, "NoSuchObject", url.path)

    do_GET = do_POST = do_PUT = do_DELETE = answer  # noqa: N815

    def store(self, body, query):
        resources = self.server.resources
        if "rOpMerge" in query:
            digest, parts = body.decode().split("|")
            body = b"".join(resources.pop(part) for part in parts.split(","))
            assert hashlib.md5(body).hexdigest() == digest
        resources[self.headers["x-odps-resource-name"]] = body
        self.reply(201)

    def start(self, job):
        parameters = {p.findtext("Key"): p.findtext("Value") for p in job.iter("Parameter")}
        if parameters["script"].rpartition("/")[2] not in self.server.resources:
            self.fail(404, "NoSuchObject", parameters["script"])
            return
        algorithm = f"{job.findtext('Project')}/{job.findtext('Xflow')}"
        self.server.jobs.append({"algorithm": algorithm, **parameters})
        self.reply(201, {"Location": f"{self.server.endpoint}/instances/{INSTANCE}"})

    def fail(self, status, code, message):
        fields = f"<Code>{code}</Code><Message>{escape(message)}</Message>"
        self.reply(status, body=f"<Error>{fields}<RequestId>1</RequestId><HostId/></Error>")

    def reply(self, status, headers=(), body=""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body.encode())}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        """The test's output is searched for keys, so it must be odet's alone."""
