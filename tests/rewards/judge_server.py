"""A real HTTP server on loopback that speaks OpenAI's chat API, with scripted answers."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def responses_in(text):
    return re.findall(r"<response[^>]*>\n(.*?)\n</response>", text, re.S)


def by_length(text):
    """A judge that likes long responses."""
    sizes = [len(response) for response in responses_in(text)]
    if len(sizes) == 1:
        return f"Fair. <score>{min(sizes[0], 10)}</score>"
    tiers = [[str(n) for n, size in enumerate(sizes, 1) if size == it] for it in sorted(set(sizes), reverse=True)]
    return f"<ranking>{' > '.join(' = '.join(tier) for tier in tiers)}</ranking>"


@contextlib.contextmanager
def serving(answer=by_length):
    """`answer` is given the prompt. It returns the judge's text, or a status, headers and a body."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            given = answer(body["messages"][0]["content"])
            if isinstance(given, str):
                given = 200, {}, {"choices": [{"message": {"content": given}, "finish_reason": "stop"}]}
            status, headers, data = given[0], given[1], json.dumps(given[2]).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", calls=calls)
        finally:
            server.shutdown()
