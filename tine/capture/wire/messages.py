"""HTTP/1 messages to bytes and back. h11 is imported only when a program speaks HTTP on a socket of its own."""

import re
from collections.abc import Iterator
from typing import Any

from tine.objects.exchange import Headers, Request, Response, header, without

REQUEST_LINE = re.compile(rb"[A-Z]+ \S+ HTTP/1\.[01]\r\n")
_MAX_HEAD_BYTES, _MAX_HELD_BYTES = 1 << 20, 1 << 16


class MalformedError(Exception):
    """The bytes are not one HTTP message."""


class RequestReader:
    """Holds what a program sends until it is a whole request."""

    def __init__(self, origin: str) -> None:
        import h11

        self.raw, self._body = bytearray(), bytearray()
        self._origin, self._parser = origin, h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        self._head: Any = None

    def feed(self, data: bytes) -> tuple[Request, bytes] | None:
        import h11

        self.raw += data
        for event in _events(self._parser, data):
            if isinstance(event, h11.Request):
                self._head = event
            elif isinstance(event, h11.Data):
                self._body += event.data
            elif self._parser.trailing_data[0] or event.headers:
                raise MalformedError
            else:
                target = self._head.target.decode("latin-1")
                url = self._origin + target if target.startswith("/") else target
                return Request(self._head.method.decode(), url, _headers(self._head)), bytes(self._body)
        return None

    def edited(self, request: Request, body: bytes) -> bytes:
        """Return the bytes of the request as a fork has edited it."""
        target = "/" + request.target.split("/", 3)[3] if self._head.target.startswith(b"/") else request.target
        headers = [*without(request.headers, "content-length", "transfer-encoding"), ("Content-Length", str(len(body)))]
        return _head(f"{request.method} {target} HTTP/{self._head.http_version.decode()}", headers) + body


class ResponseReader:
    """Follows the bytes of the response to one request."""

    def __init__(self, method: str) -> None:
        import h11

        self._parser = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
        self._parser.send(h11.Request(method=method, target="/", headers=[("host", "any")]))
        self._parser.send(h11.EndOfMessage())
        self._is_chunked, self._chunk = False, b""

    def feed(self, data: bytes) -> Iterator[Response | bytes]:
        """Yield the head, the chunks of the body, and b"" at its end. No data means that the server has closed."""
        import h11

        for event in _events(self._parser, data):
            if isinstance(event, h11.Response):
                version = f"HTTP/{event.http_version.decode()}"
                head = Response(event.status_code, event.reason.decode("latin-1"), version, _headers(event))
                self._is_chunked = is_chunked(head, "GET")
                yield head
            elif isinstance(event, h11.Data):
                self._chunk += event.data  # A chunk stays whole, so that it is framed again as the server framed it.
                if event.chunk_end or not self._is_chunked or len(self._chunk) > _MAX_HELD_BYTES:
                    yield self.unfinished_chunk()
            elif isinstance(event, h11.EndOfMessage):
                yield b""
                return

    def unfinished_chunk(self) -> bytes:
        chunk, self._chunk = self._chunk, b""
        return chunk


def opens_tunnel(answer: bytes) -> bool:
    return re.match(rb"HTTP/1\.[01] 2\d\d", answer) is not None


def head_bytes(head: Response) -> bytes:
    version = "HTTP/1.0" if head.version == "HTTP/1.0" else "HTTP/1.1"
    return _head(f"{version} {head.status} {head.reason}", head.headers)


def is_chunked(head: Response, method: str) -> bool:
    return head.length(method) is None and "chunked" in header(head.headers, "transfer-encoding").lower()


def ends_connection(request: Request, head: Response) -> bool:
    wishes = (header(request.headers, "connection") + header(head.headers, "connection")).lower()
    has_no_framing = head.length(request.method) is None and not is_chunked(head, request.method)
    return "close" in wishes or has_no_framing or (head.version == "HTTP/1.0" and "keep-alive" not in wishes)


def _events(parser: Any, data: bytes) -> Iterator[Any]:
    import h11

    parser.receive_data(data)
    try:
        while (event := parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            yield event
    except h11.RemoteProtocolError as error:
        raise MalformedError from error


def _headers(event: Any) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in event.headers.raw_items()]


def _head(first_line: str, headers: Headers) -> bytes:
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers), "", ""]).encode(
        "latin-1", "replace"
    )
