"""A loopback proxy that stands before a test server and misbehaves on request.

with FaultyProxy(minio) as proxy:
    proxy.inject(Status(503), method="PUT", key="manifest.json", times=2)
    save(minio.fresh_url(), storage_options=proxy.options)
"""

import http.client
import math
import re
import select
import socket
import ssl
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

UPLOAD = "UPLOAD"  # stands for a PUT, and for a POST to the JSON API of GCS


class Forward:
    """No fault. Each fault below overrides one step of it."""

    def handle(self, exchange):
        exchange.reply(*exchange.forward(exchange.read_body()))


@dataclass
class Status(Forward):
    """Answer without the server. With ``early``, hang up on the request's body."""

    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    early: bool = False

    def handle(self, exchange):
        if not self.early:
            exchange.read_body()
        headers = {"Content-Length": len(self.body), **self.headers}
        exchange.reply(self.status, headers, self.body)
        exchange.close_connection = self.early


class Reset(Forward):
    """Reset the connection before the server sees the request."""

    def handle(self, exchange):
        exchange.reset()


class Stall(Forward):
    """Stop reading, and never answer."""

    def handle(self, exchange):
        exchange.hang()


class Hold(Forward):
    """Keep the whole request, and pass it on at ``release.set()``."""

    def __init__(self):
        self.release, self.landed = threading.Event(), threading.Event()

    def handle(self, exchange):
        body = exchange.read_body()
        while not self.release.wait(0.02):
            if exchange.server.closing.is_set():
                return
        answer = exchange.forward(body)
        self.landed.set()
        exchange.reply(*answer)


@dataclass
class LostReply(Forward):
    """Let the server act, then reset the connection or answer with ``status``."""

    status: int | None = None

    def handle(self, exchange):
        exchange.forward(exchange.read_body())
        if self.status is None:
            exchange.reset()
        else:
            exchange.reply(self.status, {"Content-Length": 0}, b"")


@dataclass
class ShortReply(Forward):
    """Send half of the body, then close or, with ``stall``, fall silent.

    With ``framed=False`` the reply states no length, so it seems to be whole.
    """

    stall: bool = False
    framed: bool = True

    def handle(self, exchange):
        status, headers, body = exchange.forward(exchange.read_body())
        if not self.framed:
            del headers["Content-Length"]
        exchange.reply(status, headers, body[: len(body) // 2])
        exchange.close_connection = True
        if self.stall:
            exchange.hang()


class Garble(Forward):
    """Flip a bit in the middle of the reply's body."""

    def handle(self, exchange):
        status, headers, body = exchange.forward(exchange.read_body())
        garbled = bytearray(body)
        garbled[len(body) // 2] ^= 1
        exchange.reply(status, headers, garbled)


@dataclass
class Trickle(Forward):
    """Spread the request's body, and the reply's, over ``seconds``."""

    seconds: float

    def handle(self, exchange):
        answer = exchange.forward(exchange.read_body(self.seconds))
        exchange.reply(*answer, self.seconds)


@dataclass
class Rule:
    fault: Forward
    method: str | None
    key: str | re.Pattern
    skip: int
    times: float
    hits: int = 0
    hit: threading.Event = field(default_factory=threading.Event)

    def takes(self, request):
        is_upload = request.method == "PUT" or request.path.startswith("/upload/")
        methods = (None, request.method, UPLOAD if is_upload else None)
        pattern = re.escape(self.key) if isinstance(self.key, str) else self.key
        if self.method not in methods or not re.search(pattern, request.path):
            return False
        self.skip -= 1
        if self.skip >= 0 or self.hits >= self.times:
            return False
        self.hits += 1
        self.hit.set()
        return True


@dataclass(frozen=True)
class Seen:
    method: str
    path: str  # unquoted, with the query
    headers: http.client.HTTPMessage


class FaultyProxy:
    """Use ``options`` as storage_options, in this process or another.

    It also serves as an HTTP proxy at ``url``, and only ever leads to ``server``.
    ``certificates`` (a TLS server's) makes it listen with TLS. With the ``port`` of an
    earlier one, it stands for a store that has come back.
    """

    def __init__(self, server, certificates=None, port=0):
        self.requests = []
        self._rules = []
        self._lock = threading.Lock()
        self._http = _Listener(("127.0.0.1", port), _Exchange)
        self._http.choose, self._http.upstream = self._choose, server
        self._http.closing = threading.Event()
        scheme = "https" if certificates else "http"
        self.url = f"{scheme}://127.0.0.1:{self._http.server_port}"
        self.options = server.options_at(self.url)
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(
                certificates / "public.crt", certificates / "private.key"
            )
            self._http.socket = context.wrap_socket(
                self._http.socket, server_side=True, do_handshake_on_connect=False
            )

    def inject(self, fault, *, method=None, key="", skip=0, times=1):
        """Apply ``fault`` to requests whose path or query holds or matches ``key``.

        The first ``skip`` of them pass. ``times=None`` means for good. The rule that
        is returned counts its ``hits``, and sets the event ``hit``.
        """
        rule = Rule(fault, method, key, skip, math.inf if times is None else times)
        with self._lock:
            self._rules.append(rule)
        return rule

    def heal(self):
        with self._lock:
            self._rules.clear()

    def __enter__(self):
        threading.Thread(
            target=self._http.serve_forever, args=(0.01,), daemon=True
        ).start()
        return self

    def __exit__(self, *_):
        self._http.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def _choose(self, request):
        with self._lock:
            self.requests.append(request)
            return next((r.fault for r in self._rules if r.takes(request)), Forward())


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        with suppress(OSError):  # clients hang up, as they should
            raise


class _Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _STEPS = 32

    def serve(self):
        if self.server.closing.is_set():
            return self.reset()
        request = Seen(self.command, unquote(self.path), self.headers)
        return self.server.choose(request).handle(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def do_CONNECT(self):
        self.server.choose(Seen(self.command, self.path, self.headers))
        self.close_connection = True
        address = ("127.0.0.1", self.server.upstream.port)
        with socket.create_connection(address) as upstream:
            self.reply(200, {}, b"")
            other = {self.connection: upstream, upstream: self.connection}
            while not self.server.closing.is_set():
                for source in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)

    def handle_expect_100(self):
        return True  # read_body() answers

    def read_body(self, seconds=0):
        if self.headers.get("Expect"):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(self.headers.get("Content-Length", 0))
        body = b"".join(self.rfile.read(n) for _, n in self._paced(length, seconds))
        if len(body) < length:
            raise ConnectionAbortedError
        return body

    def forward(self, body):
        server, url = self.server.upstream, urlsplit(self.path)
        if server.certificates:
            context = ssl.create_default_context(cafile=server.certificates / "ca.pem")
            upstream = http.client.HTTPSConnection(
                "127.0.0.1", server.port, context=context
            )
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", server.port)
        try:
            # The Host header goes on as it came, because it is signed.
            sent = {k: v for k, v in self.headers.items() if k.title() != "Expect"}
            upstream.request(self.command, f"{url.path}?{url.query}", body, sent)
            response = upstream.getresponse()
            content = response.read()
        finally:
            upstream.close()
        headers = {name.title(): value for name, value in response.getheaders()}
        for name in ("Connection", "Transfer-Encoding"):
            headers.pop(name, None)
        if self.command != "HEAD":
            headers["Content-Length"] = len(content)
        return response.status, headers, content

    def reply(self, status, headers, body, seconds=0):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            for start, count in self._paced(len(body), seconds):
                self.wfile.write(body[start : start + count])

    def reset(self):
        linger = struct.pack("ii", 1, 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.close_connection = True
        self.connection.close()

    def hang(self):
        self.close_connection = True
        self.server.closing.wait()

    def log_message(self, *_):
        pass

    def _paced(self, length, seconds):
        step = max(1, math.ceil(length / self._STEPS) if seconds else length)
        for start in range(0, length, step):
            self.server.closing.wait(seconds / self._STEPS)
            yield start, min(step, length - start)
