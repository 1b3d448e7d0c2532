"""A proxy on loopback between the client and the real server, which makes requests fail."""

import contextlib
import http.client
import http.server
import threading

import botocore.session

from servers.local import KEYS


def admin(endpoint):
    return botocore.session.Session().create_client("s3", endpoint_url=endpoint, **KEYS)


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(request)` gives None, a status, "drop", "cut", "lose", "lose as 500", or a reply."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.real = endpoint.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.requests = []

    def handle_error(self, request, client_address):
        """Clients hang up on replies that they do not like."""


@contextlib.contextmanager
def serving(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def error(status, code="Spoiled", message="on purpose"):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self)
        if isinstance(fault, int | tuple):
            return self.reply(*(error(fault) if isinstance(fault, int) else fault))
        reply = None if fault == "drop" else self.forward()
        self.close_connection = fault is not None
        if fault == "lose as 500":
            self.reply(*error(500))
        elif fault in (None, "cut"):
            self.reply(*reply, is_cut=fault == "cut")
        return None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve  # noqa: N815

    def forward(self):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(self.server.real)) as connection:
            connection.request(self.command, self.path, self.body, headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    def reply(self, status, headers, body, is_cut=False):
        self.send_response_only(status)
        size = headers.get("Content-Length", 0) if self.command == "HEAD" else len(body)
        own = {"Content-Length": size, "Connection": "close" if self.close_connection else ""}
        for name, value in (headers | own).items():
            if name != "Transfer-Encoding" and value != "":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *arguments):
        pass
