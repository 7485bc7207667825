"""The loopback JSON server of every benchmark that audits an endpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import harness  # noqa: F401 (adds tests/support to sys.path)
from loopback_servers import JsonHandler, run_mock_server


class CallbackHandler(JsonHandler):
    """Lists one model on GET, and delegates POST to `server.respond`."""

    def do_GET(self) -> None:
        self.reply(200, {"data": [{"id": "tiny"}]})

    def do_POST(self) -> None:
        try:
            request = self.body()
        except ValueError, TypeError:  # The client was killed before it sent the whole request.
            return
        self.server.on_request()
        with self.server.lock:
            response = self.server.respond(request)
        self.reply(200 if response else 404, response or {"error": "unsupported request"})

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()


@contextmanager
def serve_json(
    respond: Callable[[dict], dict | None], on_request: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Run a server on loopback, and yield its root URL.

    Args:
        respond: Returns the response body for a request body, or None for a 404. Calls are
            serialized, so it may keep state.
        on_request: Is called as soon as a POST request has been read.
    """
    with run_mock_server(CallbackHandler, respond=respond, on_request=on_request) as server:
        yield server.root
