"""Asks a model for one answer, with the retries that the providers ask for."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tine import http
from tine.agent.transport import send
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.session import current
from tine.errors import AgentError, InputError
from tine.objects.codec import encode
from tine.objects.exchange import Request, Response, header
from tine.objects.model import ModelCall
from tine.providers.base import Answer, Message
from tine.providers.dialects import DIALECTS, Dialect, split_model
from tine.providers.prices import price
from tine.providers.wire import Json
from tine.store.store import now

OnText = Callable[[str], object]

_PASSING = (408, 409, 429)  # These may pass, as may every status from 500 on.
_LONGEST_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Heard:
    """A model's answer, the body that it came in, and whether it came from the provider just now."""

    answer: Answer
    body: bytes
    was_live: bool


@dataclass(frozen=True)
class Model:
    name: str
    dialect: Dialect
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    fields: Mapping[str, Any] = field(default_factory=dict)
    retries: int = 2

    @classmethod
    def named(cls, model: str, **options: Any) -> "Model":
        dialect, name = split_model(model)
        if not name.strip():
            raise InputError("the model's name is empty", 'write "gpt-4o", or "anthropic:NAME"')
        is_claude = name.startswith("claude") and not options.get("base_url")
        return cls(name, dialect or DIALECTS["anthropic" if is_claude else "openai"], **options)

    def in_force(self) -> "Model":
        """Return the model after a fork's edits. If they move to another provider, that is not sent this one's key."""
        model, engine = self, Engine.current()
        for edit, value in engine.playback.edits_in_force() if engine else ():
            if edit.op == "model":
                dialect, name = split_model(value)
                moved = Model(name, dialect or model.dialect, fields=self.fields, retries=self.retries)
                model = replace(self, name=name) if moved.dialect is self.dialect else moved
        return model

    @property
    def url(self) -> str:
        base = self.base_url or _variable(self.dialect.endpoint.url_variables[0]) or self.dialect.endpoint.url
        if not base.startswith(("http://", "https://")):
            raise InputError(f"{base!r} is no base URL", "start it with http:// or https://")
        return base.rstrip("/") + self.dialect.path

    @property
    def family(self) -> str:
        """Models of one family, such as `claude` or `gemini`, read one another's reasoning. Others may refuse it."""
        return f"{self.dialect.provider.api} {re.split('[^a-z]', self.name.lower().rpartition('/')[2])[0]}"

    def ask(self, messages: Sequence[Message], tools: Sequence[Json], on_text: OnText | None) -> Heard:
        # A local server needs no key. The header is sent anyway, so that a replay matches with or without one.
        key_variable = self.dialect.endpoint.key_variables[0]
        key = self.api_key or _variable(key_variable) or "none"
        request = Request("POST", self.url, [("content-type", "application/json"), *self.dialect.headers(key)])
        readable = [each if each.carried_for == self.family else uncarried(each) for each in messages]
        body = self.dialect.body(readable, tools, on_text is not None)
        document = {"model": self.name, **self.fields, **body, **self.fields}  # The growing history comes last.
        for attempt in range(self.retries + 1):
            sent, received = encode(document, keep_order=True), bytearray()
            head, answer, was_live, has_spoken = self._attempt(request, sent, received, on_text)
            if 200 <= head.status < 300 and not answer.error:
                return Heard(answer, bytes(received), was_live)
            if has_spoken or attempt == self.retries or not _may_pass(head, answer):
                break
            if was_live:
                with lanes.suppress_capture():
                    time.sleep(_delay(head, attempt))
        told = " ".join(filter(None, [str(head.status or ""), answer.error or head.reason]))
        hint = f"check {key_variable}" if head.status in (401, 403) else f"check {self.name} at {self.url}"
        raise AgentError(f"the model call failed: {told}", hint, head.status or None)

    def cost(self, answer: Answer) -> float | None:
        url = self.url
        with lanes.suppress_capture():
            return price(ModelCall("", self.name, answer.model, usage=answer.usage), url, now())

    def _attempt(
        self, request: Request, body: bytes, received: bytearray, on_text: OnText | None
    ) -> tuple[Response, Answer, bool, bool]:
        read, told = self.dialect.provider.read_answer, 0
        session, engine = current(), Engine.current()
        was_live, has_spoken, listening = not (engine and engine.is_strict), False, False
        try:
            with send(session, request, body) as (head, chunks, was_live):
                for chunk in chunks:
                    received += chunk.replace(b"\r", b"")
                    if on_text and (end := received.rfind(b"\n\n", told) + 2) > told + 1:
                        text, told = read(bytes(received[told:end])).text, end
                        if text:
                            has_spoken = listening = True
                            on_text(text)
                            listening = False
        except OSError as error:
            if listening:  # It is the listener's own error.
                raise
            return Response(), Answer(error=f"{type(error).__name__}: {error}"), was_live, has_spoken
        answer = read(bytes(received))
        if head.status < 300 and not (answer.error or answer.finish or answer.text or answer.tool_calls):
            answer.error = "the answer is not in the provider's format"
        elif told and head.status < 300 and not (answer.error or answer.finish):
            answer.error = "the stream ended before the answer did"
        elif on_text and answer.text and not has_spoken:  # This server does not stream.
            on_text(answer.text)
        return head, answer, was_live, has_spoken


def uncarried(message: Message) -> Message:
    """Return a message without its reasoning and signatures. They are no fields, so a copy lacks them."""
    return replace(message) if message.carried else message


def _variable(name: str) -> str | None:
    """Return a variable. One that is unset has its recorded value, as in any replay."""
    engine = Engine.current()
    return os.environ.get(name) or (engine.recorded.variables.get(name) if engine else None)


def _may_pass(head: Response, answer: Answer) -> bool:
    if advice := header(head.headers, "x-should-retry"):
        return advice == "true"
    if head.status == 429 and "exceeded your current quota" in (answer.error or ""):  # Waiting buys no credit.
        return False
    return head.status in _PASSING or not 300 <= head.status < 500


def _delay(head: Response, attempt: int) -> float:
    milliseconds = header(head.headers, "retry-after-ms")
    asked = float(milliseconds) / 1000 if milliseconds.replace(".", "", 1).isdecimal() else http.retry_after(head)
    return http.backoff(attempt) if asked is None else min(asked, _LONGEST_WAIT_SECONDS)
