"""The client of `tine serve`. It follows no redirect and uses no proxy, so a token goes only where the user sent it."""

import ssl
import time
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from tine import http
from tine.errors import InputError, IntegrityError, RefusedError, TineError
from tine.objects.codec import Value, encode
from tine.objects.exchange import Request, Response
from tine.objects.ids import Id
from tine.remotes.base import Remote, Survey, unreachable

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 1.5)  # The seconds to wait before each retry.
_TIMEOUT_SECONDS = 120
_MOST_WAITS = 60  # How often a server may ask the client to slow down.
_RUNS_A_SURVEY = 10_000
_RAISE_THE_LIMIT = "raise the limit of the proxy in front of the server, which in nginx is client_max_body_size"
_ERRORS: dict[int, type[TineError]] = {401: RefusedError, 403: RefusedError, 409: RefusedError, 422: IntegrityError}


class _ErrorBody(Value, frozen=True):
    error: str
    hint: str


class HttpRemote(Remote):
    width = 4

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        try:
            parts = urlsplit(self.url)
            if not parts.hostname or parts.port == 0 or parts.query or not (url.isascii() and url.isprintable()):
                raise ValueError
        except ValueError:
            raise _bad_address(url) from None
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("TINE_TOKEN holds characters that no token has", "copy it again from `tine token add`")
        self._headers = [("authorization", f"Bearer {token}")] if token else []
        self._api = f"{parts.scheme}://{parts.netloc}{parts.path}/api/sync"

    def survey(self, runs: Sequence[Id] | None, refs: Sequence[str] | None) -> Survey:
        question = {"runs": runs and runs[:_RUNS_A_SURVEY], "refs": refs}
        found = self._decoded(self._request("POST", "survey", encode(question)), Survey)
        for at in range(_RUNS_A_SURVEY, len(runs or ()), _RUNS_A_SURVEY):
            found.runs.update(self.survey((runs or ())[at : at + _RUNS_A_SURVEY], []).runs)
        return found

    def find(self, prefix: str) -> list[Id]:
        return self._decoded(self._request("GET", f"find/{prefix}"), list[Id])

    def fetch_run(self, run: Id) -> bytes:
        return self._request("GET", f"runs/{run}")

    def fetch_note(self, run: Id, note: Id, erases: bool) -> bytes:
        return self._request("GET", f"runs/{run}/notes/{note}")

    def send_run(self, run: Id, parent: Id | None, pack: bytes) -> None:
        self._request("PUT", f"runs/{run}", pack)

    def send_note(self, run: Id, note: Id, erases: bool, pack: bytes) -> None:
        self._request("PUT", f"runs/{run}/notes/{note}", pack)

    def move_ref(self, name: str, old: Id | None, new: Id) -> None:
        self._request("POST", "refs", encode({"name": name, "old": old, "new": new}))

    def owned_by(self, owner: Id) -> list[Id]:
        return self._decoded(self._request("GET", f"owners/{owner}"), list[Id])

    def forget(self, owner: Id, until: int) -> None:
        self._request("POST", f"owners/{owner}/erase", encode({"until": until}))

    def _decoded(self, body: bytes, type_: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=type_)
        except ValueError:
            raise unreachable(self.url, "it does not answer as a tine server") from None

    def _request(self, method: str, path: str, body: bytes = b"") -> bytes:
        """Send a request, with retries. Every request of this API can be repeated safely."""
        content_type = "application/json" if method == "POST" else "application/octet-stream"
        request = Request(method, f"{self._api}/{path}", [*self._headers, ("content-type", content_type)])
        pauses, waits = list(_PAUSES), 0
        while True:
            try:
                response, answer = http.fetch(request, body, timeout=_TIMEOUT_SECONDS, use_proxy=False)
            except ssl.SSLCertVerificationError as error:
                hint = "name the certificate of its authority in SSL_CERT_FILE"
                raise unreachable(self.url, error.verify_message, hint) from None
            except ValueError:
                raise _bad_address(self.url) from None
            except OSError as error:
                failure: TineError = unreachable(self.url, error.strerror or repr(error))
            else:
                if response.status < 300:
                    return answer
                failure = self._failure(response, answer)
                if response.status == 429 and waits < _MOST_WAITS:
                    waits += 1
                    time.sleep(1)
                    continue
                if response.status not in (408, 502, 503, 504):
                    raise failure
            if not pauses:
                raise failure
            time.sleep(pauses.pop(0))

    def _failure(self, response: Response, answer: bytes) -> TineError:
        try:
            body = msgspec.json.decode(answer, type=_ErrorBody)
        except ValueError:
            why = f"it answered {response.status} {response.reason}"
            return (
                unreachable(self.url, why, _RAISE_THE_LIMIT) if response.status == 413 else unreachable(self.url, why)
            )
        return _ERRORS.get(response.status, InputError)(f"{self.url}: {body.error}", body.hint)


def _bad_address(url: str) -> InputError:
    return InputError(f"{url!r} is not a server's address", "write https://HOST:PORT")
