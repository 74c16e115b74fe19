"""The WSGI middleware."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from tine.engine import lanes
from tine.runtime.service.request import SEEN, Middleware, RequestRun, StoredRequest

App = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]

BARE_HEADERS = ("CONTENT_TYPE", "CONTENT_LENGTH")
_OF_THE_SERVER = (
    *("SCRIPT_NAME", "SERVER_NAME", "SERVER_PORT", "SERVER_PROTOCOL", "REMOTE_ADDR", "REMOTE_PORT", "REMOTE_USER"),
    *("wsgi.url_scheme", "wsgi.input_terminated"),
)


class WsgiRecorder(Middleware):
    def __init__(
        self, app: App, name: str | None, include: Sequence[str], exclude: Sequence[str], options: Any
    ) -> None:
        super().__init__(name, include, exclude, options)
        self.app = app

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        """Pass a request on to the app."""
        if SEEN in environ:
            return self.app(environ, start_response)
        environ[SEEN] = True
        run = self._begin(_head(environ), environ.get("PATH_INFO", ""))
        if not run.watcher:
            return self.app(environ, start_response)

        def start(status: str, headers: list[tuple[str, str]], *exception: Any) -> Callable[[bytes], Any]:
            def write(chunk: bytes) -> None:
                with lanes.suppress_capture():
                    write_to_server(chunk)
                run.sent(chunk, is_last=False)

            run.responded(int(status[:3]), headers)
            with lanes.suppress_capture():
                write_to_server = start_response(status, headers, *exception)
            return write

        environ["wsgi.input"] = _Input(run, environ["wsgi.input"])
        try:
            with run.inside():
                return _Output(run, self.app(environ, start))
        except BaseException as error:
            run.end(error)
            raise


def _head(environ: dict[str, Any]) -> StoredRequest:
    named = ((name, value) for name, value in environ.items() if name.startswith("HTTP_") or name in BARE_HEADERS)
    headers = [(name.removeprefix("HTTP_").replace("_", "-").lower(), str(value)) for name, value in named]
    url = quote(environ.get("PATH_INFO", ""), "/:@!$&'()*+,;=", "latin-1")
    url += f"?{environ['QUERY_STRING']}" if environ.get("QUERY_STRING") else ""
    server = {name: environ[name] for name in _OF_THE_SERVER if name in environ}
    return StoredRequest(environ["REQUEST_METHOD"], url, headers, server)


class _Input:
    """It has only the methods that WSGI asks for, so that no byte passes by another."""

    def __init__(self, run: RequestRun, stream: Any) -> None:
        self._run, self._stream = run, stream

    def read(self, size: int | None = -1) -> bytes:
        return self._taken(self._stream.read, size, reads_all=size is None or size < 0)

    def readline(self, size: int | None = -1) -> bytes:
        return self._taken(self._stream.readline, size, reads_all=False)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def _taken(self, read: Callable[..., bytes], size: int | None, *, reads_all: bool) -> bytes:
        with lanes.suppress_capture():
            chunk = read() if size is None or size < 0 else read(size)
        self._run.received(chunk, is_last=reads_all or (size != 0 and not chunk))
        return chunk


class _Output:
    def __init__(self, run: RequestRun, chunks: Iterable[bytes]) -> None:
        self._run, self._chunks, self._rest = run, chunks, iter(chunks)
        self._error: BaseException | None = None
        self._has_ended = self._is_closed = False

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        try:
            with self._run.inside():
                chunk = next(self._rest)
        except BaseException as error:
            self._has_ended, self._error = True, None if isinstance(error, StopIteration) else error
            raise
        self._run.sent(chunk, is_last=False)
        return chunk

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not self._has_ended:
            self._run.client_left()
        try:
            with self._run.inside():
                getattr(self._chunks, "close", lambda: None)()
        except BaseException as error:
            self._error = self._error or error
            raise
        finally:
            self._run.end(self._error)
