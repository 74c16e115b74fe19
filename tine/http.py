"""tine's one HTTP client, for the native agent, the proxy, remotes, exports and webhooks.

It follows no redirect, so a credential goes only where it was sent. It leaves bodies encoded as they came. It never
retries, since only its caller knows what is safe to repeat. A failure of the network is an `OSError`, and a malformed
URL or header is a `ValueError`.
"""

import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from tine.errors import RefusedError
from tine.objects.exchange import Request, Response, header, without

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

_CHUNK_BYTES = 1 << 16
_IDLE_CONNECTIONS = 16
_CONNECT_SECONDS = 10


@contextmanager
def stream(
    request: Request, body: bytes, *, timeout: float, use_proxy: bool = True
) -> Iterator[tuple[Response, Iterator[bytes]]]:
    """Send a request, and give the head of the response and its body as that arrives."""
    import urllib3

    headers = urllib3.HTTPHeaderDict(without(request.headers, "content-length", "transfer-encoding"))
    if not header(request.headers, "user-agent"):
        headers["user-agent"] = urllib3.util.SKIP_HEADER
    with _plain_errors():
        # ProxyManager's own urlopen would add headers, and join those that repeat.
        answer = urllib3.PoolManager.urlopen(
            _pools(_proxy_for(request.target) if use_proxy else None),
            request.method,
            request.target,
            body=body or None,
            headers=headers,
            timeout=timeout,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
    try:
        yield Response(answer.status, answer.reason or "", "HTTP/1.1", list(answer.headers.items())), _chunks(answer)
    finally:
        answer.close()  # A connection whose answer was read to its end is back in its pool by now.


def fetch(request: Request, body: bytes, *, timeout: float, use_proxy: bool = True) -> tuple[Response, bytes]:
    """Send a request, and return the whole response."""
    with stream(request, body, timeout=timeout, use_proxy=use_proxy) as (response, chunks):
        return response, b"".join(chunks)


def check_listening(address: str, whose: str) -> None:
    """Refuse unless a connection to an address can be opened. Behind a proxy that cannot be told."""
    import socket
    from urllib.request import getproxies

    url = urlsplit(address)
    if url.scheme not in getproxies():
        try:
            port = url.port or (443 if url.scheme == "https" else 80)
            socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            message = f"{whose} cannot be reached at {url.netloc.rpartition('@')[2]}: {error}"
            raise RefusedError(message, "check its base URL") from None


def retry_after(response: Response) -> float | None:
    """Return the seconds that a server asks its client to wait, which it may give as a number or as a date."""
    from email.utils import mktime_tz, parsedate_tz

    asked = header(response.headers, "retry-after").strip()
    if asked.replace(".", "", 1).isdecimal():
        return float(asked)
    try:
        date = parsedate_tz(asked)
        return max(0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def backoff(attempt: int) -> float:
    """Return the seconds to wait after a failed attempt, counted from 0. The jitter keeps clients out of step."""
    return min(0.5 * 2.0**attempt, 8) * random.SystemRandom().uniform(0.75, 1)


def _chunks(answer: "BaseHTTPResponse") -> Iterator[bytes]:
    with _plain_errors():
        while chunk := answer.read1(_CHUNK_BYTES):
            yield chunk


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the system's own error in place of urllib3's, which names objects that a run cannot store."""
    from urllib3.exceptions import HTTPError

    earlier = sys.exception()  # The caller may be handling an error, which then ends each chain.
    try:
        yield
    except HTTPError as error:
        if isinstance(error, ValueError):
            raise
        cause: BaseException | None = error
        while cause is not None and cause is not earlier:
            if isinstance(cause, OSError):
                raise cause from None
            cause = cause.__cause__ or cause.__context__
        raise ConnectionError("the server did not send a whole HTTP response") from None


@cache
def _pools(proxy: str | None) -> "PoolManager":
    import urllib3

    if proxy is None:
        return urllib3.PoolManager(maxsize=_IDLE_CONNECTIONS)
    login = urllib3.util.parse_url(proxy).auth
    # urllib3 encodes a login as Latin-1, so this passes each escaped byte on as it is.
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login, "latin-1")) if login else {}
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=_IDLE_CONNECTIONS)


def _proxy_for(target: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    url = urlsplit(target)
    if url.hostname in ("127.0.0.1", "localhost", "::1") or proxy_bypass(url.netloc):
        return None
    proxy = getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


os.register_at_fork(after_in_child=_pools.cache_clear)
