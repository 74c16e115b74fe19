"""A live model call that a fork has moved to another provider.

tine sends it itself, since the program's client is connected elsewhere. The step keeps the request and the answer in
the program's own format, so a replay translates nothing. The usage is the provider's own.
"""

import _thread
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tine import http
from tine.engine import lanes
from tine.engine.call import Call, Reply
from tine.engine.failures import failure_of
from tine.engine.waiting import Wait
from tine.errors import RefusedError
from tine.objects.codec import encode, parse_exact
from tine.objects.exchange import Request, Response, decoded
from tine.privacy.credentials import PLACEHOLDER
from tine.providers import provider_of, recognise
from tine.providers.base import Answer
from tine.providers.endings import early_ending
from tine.providers.fitting import before_stop
from tine.providers.question import question_of
from tine.providers.translation import leaves_host, moves, split_target
from tine.store.store import now

_TIMEOUT_SECONDS = 600
# Frameworks take two messages with one id for the same message, and keep only one.
_MADE_UP_ID = re.compile(rb'"(item_)?id": "(resp_|msg_|chatcmpl-)tine(?=")')
_OF_A_REFUSAL = re.compile("content-type|retry-after(-ms)?|x-should-retry", re.IGNORECASE)


class TranslatedCall:
    """`notes` name what the other provider is not told."""

    def __init__(self, call: Call) -> None:
        target, model = split_target(call.model or "")
        assert target and call.provider
        self._call, self._asked_in = call, call.provider
        question = question_of(call.provider, parse_exact(call.outgoing[1]))
        if not question.messages:
            raise RefusedError(f"tine cannot translate this {call.provider.api} request", "name a model of its own API")
        self._stops = question.stop
        path, document = target.write(question, model)
        self._answered_in = recognise(Request("POST", path), document, frozenset())
        self.notes = [f"not carried over to {target.endpoint.name}: {what}" for what in question.left_out]
        self._model, self._body = model, encode(document, keep_order=True)
        self._request = target.access(first_set).request(path, self._body, now() / 1e6)

    def send(self, number: int) -> Wait[Reply]:
        """`number` makes the ids in the answer unique."""
        result = yield from fetched(self._request, self._body)
        if isinstance(result, Exception):
            return Reply(Response(failure=failure_of(result, str)), b"", "live")
        return self._reply(*result, number)

    def _reply(self, head: Response, body: bytes, number: int) -> Reply:
        assert self._answered_in
        body = decoded(head.headers, body)
        answer = self._answered_in.read_answer(body)
        if head.status != 200 or answer.error or answer == Answer():
            # The program cannot read the other format, so a failure must show in the status.
            status = head.status if head.status >= 400 else 502
            headers = [pair for pair in head.headers if _OF_A_REFUSAL.fullmatch(pair[0])]
            return self._with_head(status, head.reason, headers, body, answer)
        finish = early_ending(answer.finish)
        calls = [replace(c, id=c.id or f"call_tine_{number}_{n}") for n, c in enumerate(answer.tool_calls)]
        if finish and calls:  # A call that was cut off may still parse, with an argument missing.
            self.notes.append(f"the model stopped early ({answer.finish}), so its tool calls were not passed on")
        elif finish:
            self.notes.append(f"the model stopped early ({answer.finish})")
        text = before_stop(answer.text, self._stops)
        if text != answer.text:  # Nothing after a stop sequence would have been written.
            calls, finish = [], None
        model = answer.model or self._model  # Bedrock does not name it.
        shown = Answer(text, [] if finish else calls, model=model, finish=finish, usage=answer.usage)
        request = self._call.request.target, parse_exact(self._call.body)
        content_type, body = self._asked_in.write_answer(shown, *request)
        body = _MADE_UP_ID.sub(rb"\g<0>_%d" % number, body)
        return self._with_head(200, "OK", [("content-type", content_type)], body, answer)

    def _with_head(self, status: int, reason: str, headers: list[tuple[str, str]], body: bytes, read: Answer) -> Reply:
        headers += [("content-length", str(len(body))), ("x-tine-translated-from", self._request.target)]
        return Reply(Response(status, reason, "HTTP/1.1", headers), body, "live", usage=read.usage)


def fetched(request: Request, body: bytes) -> Wait[tuple[Response, bytes] | Exception]:
    """Send a request of tine's own on another thread, so that the program's tasks go on."""
    results: list[tuple[Response, bytes] | Exception] = []

    def fetch() -> None:
        with lanes.suppress_capture(lanes.LIVE_CALL):
            try:
                results.append(http.fetch(request, body, timeout=_TIMEOUT_SECONDS))
            except Exception as error:
                results.append(error)

    _thread.start_new_thread(fetch, ())
    while not results:
        yield
    return results[0]


def check_key(model: str, calls: Iterable[tuple[str, str]]) -> None:
    """Refuse a model that would take one of these calls, each an API and a URL, to a provider that has no key."""
    target, _ = split_target(model)
    if target is None:
        return
    for api, url in set(calls):
        provider = provider_of(api)
        if provider and (moves(provider, model) or leaves_host(url, model, first_set)):
            target.access(first_set)


def first_set(variables: Sequence[str]) -> str | None:
    """A key that the recording had and this machine lacks is set to a placeholder."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return next((value for value in values if value and PLACEHOLDER not in value), None)
