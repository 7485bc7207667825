"""Test servers on the loopback interface: real ones as subprocesses, and a threaded mock."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import psutil


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server_process(command, ready_url, log, **environment):
    """Start `command`, wait until `ready_url` responds, and kill its process tree on exit."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=log.parent, env=os.environ | environment
        )
    try:
        deadline = time.monotonic() + 180
        while not _is_server_ready(ready_url):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            for spawned_process in (*psutil.Process(process.pid).children(recursive=True), process):
                spawned_process.kill()
        process.wait()


def _is_server_ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url).is_success
    return False


class JsonHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, status, body, headers=(), cut=0):
        """Send `body` as JSON, without its last `cut` bytes."""
        content = json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (("Content-Length", len(content)), *headers):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content[: len(content) - cut])


@contextmanager
def run_mock_server(handler, **state):
    """Yield a threaded server with `state` as attributes, which `handler` can read and set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, lock=threading.Lock())
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
