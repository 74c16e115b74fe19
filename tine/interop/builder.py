"""Builds an imported run, whose steps are scrubbed and keyed as a recording's are.

Nothing here reads a clock or a file's name, so the same content always gives the same id.
"""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from tine.engine.call import Call, http_call, local_call
from tine.engine.recorder import answered
from tine.engine.telemetry import is_telemetry
from tine.history.context import CONTINUES, REBUILT
from tine.interop.forms import chat_response, json_bytes, microseconds
from tine.objects.codec import encode, escape_surrogates
from tine.objects.exchange import Failure, Request, Response, without
from tine.objects.ids import Id, ObjectType, object_id
from tine.objects.model import (
    CURRENT_RULES,
    FIRST_RULES,
    UNKNOWN_MODEL,
    Gap,
    Identity,
    Manifest,
    ModelCall,
    Outcome,
    RunRecord,
    Status,
    Step,
)
from tine.objects.prefix_cache import PrefixCache
from tine.objects.root import merkle_root, outcome_leaf, step_leaf, tree_hash
from tine.privacy.identities import storable
from tine.privacy.rules import credentials_under
from tine.privacy.secret_patterns import is_a_known_key
from tine.providers.base import Answer, Message, ToolCall
from tine.providers.openai_chat import chat_message
from tine.providers.wire import Json

Put = Callable[[ObjectType, Id, bytes], None]
Time = datetime | str | float | None

ATTACHMENT = re.compile(r"^\[(?:input_)?(?:image|image_url|file|document|audio|data|blob|uri)\]$", re.MULTILINE)
CALL_ID = "call-id"  # A header of a tool's response, where it does not make two runs differ.
_MAYBE_A_KEY = re.compile(rb"\b[\w.-]{20,}")
_COOKIES = ("cookie", "set-cookie")


@dataclass(frozen=True)
class Place:
    """Where a step stands in its run."""

    lane: str = "main"
    started: int = 0
    ended: int = 0
    beside: bool = False  # it ran side by side with the step before it in its lane


@dataclass
class _Lane:
    tips: list[Id]
    before: list[Id] = field(default_factory=list)


class ImportBuilder:
    """A run that is being imported. A plugin uses only `add_model_call`, `add_tool_call`, `identify` and `skip`.

    Steps are added in order. A time is a `datetime`, ISO 8601 text or a Unix time. Credentials are removed.
    """

    def __init__(self, format_: str, put: Put, rules: int = CURRENT_RULES) -> None:
        self.format = format_
        self.skipped: Counter[str] = Counter()
        self.steps: list[Id] = []
        self.status: Status = "complete"
        self.app: str | None = None
        self._identity = Identity()
        self.label: Any = None
        self.result: Any = None
        self.credentials = credentials_under(rules, os.environ)
        self._prefixes = PrefixCache()
        self._put = put
        self._leaves: list[bytes] = []
        self._lanes: dict[str, _Lane] = {}
        self._created = 0
        self._ends_in_failure = False  # No step has succeeded since a model call failed, or at all.

    def add_model_call(
        self,
        messages: Sequence[Message],
        answer: Answer,
        *,
        model: str | None = None,
        continues: bool = False,
        started: Time = None,
        ended: Time = None,
    ) -> None:
        """Add a model call. `messages` is all that the model saw or, with `continues`, all since its last answer."""
        place = Place(started=microseconds(started), ended=microseconds(ended))
        self.model(model, messages, {}, answer, place, continues=continues, head=failed(answer.error))

    def add_tool_call(
        self, call: ToolCall, result: Any, *, error: str | None = None, started: Time = None, ended: Time = None
    ) -> None:
        """Add a call of a tool, with its result as text or JSON data, or with its error. It counts as an effect."""
        place = Place(started=microseconds(started), ended=microseconds(ended))
        self.tool(call.name, call.arguments, result, place, call_id=call.id, head=failed(error))

    def identify(self, session: object = None, user: object = None, tags: Mapping[str, object] | None = None) -> None:
        """Say whose run it is, as far as the file tells. What was said first stands."""
        named = [str(value) if isinstance(value, str | int) and value != "" else None for value in (session, user)]
        self._identity = Identity(named[0], named[1], {k: str(v) for k, v in (tags or {}).items()}) | self._identity

    def skip(self, what: str, n: int = 1) -> None:
        """Count something in the file that is left out of the run. `what` is a noun phrase in the singular."""
        if n:
            self.skipped[what[:120]] += n

    def exchange(self, request: Request, sent: bytes, response: Response, received: bytes, place: Place) -> None:
        """Add an HTTP exchange as it was on the wire."""
        if is_telemetry(request, sent, self.credentials.rules):
            return self.skip("request that sends telemetry")
        request = replace(request, headers=without(request.headers, *_COOKIES))
        call = http_call(request, sent, self.credentials, (), cache=self._prefixes)
        response, received = self.credentials.response(response, received, not call.provider, call.name)
        self._add(call, replace(response, headers=without(response.headers, *_COOKIES)), received, place)

    def model(
        self,
        model: str | None,
        messages: Sequence[Message],
        settings: Json,
        answer: Answer,
        place: Place,
        *,
        continues: bool = False,
        head: Response | None = None,
    ) -> Id:
        """Add a model call from its messages and answer. `head` is the response of one that failed."""
        attachments = sum(len(ATTACHMENT.findall(message.text)) for message in messages)
        self.skip("image or file, of which only the type is kept", attachments)
        for tool in answer.tool_calls:  # Learn any password among the arguments.
            self.credentials.body((), json_bytes(tool.arguments), search_fields=True)
        model = model or answer.model
        named = {"model": model} if model else {}
        sent = self._learn(json_bytes(named | {"messages": [*map(chat_message, messages)]} | settings))
        received = self._learn(json_bytes(chat_response(answer)))
        request = Request("POST", REBUILT, [CONTINUES] if continues else [])
        call = http_call(request, sent, self.credentials, (), cache=self._prefixes)
        call = dataclasses.replace(call, name=self._text(model or "unknown model"))
        return self._add(call, head or Response(200), self.credentials.scrub(received), place)

    def tool(
        self,
        name: str,
        arguments: Any,
        result: Any,
        place: Place,
        *,
        kind: str = "tool",
        call_id: str = "",
        effect: bool | None = None,
        head: Response | None = None,
    ) -> None:
        """Add any step but a model call. A tool is an effect unless the file says that it only reads."""
        name, head = name or "unknown", head or Response(200)
        sent, received = self._learn(json_bytes(arguments)), self._learn(json_bytes(result))
        effect = kind == "tool" if effect is None else effect
        call = local_call(kind, name, Request("call", name), sent, effect, self.credentials)
        head = replace(head, headers=[(CALL_ID, escape_surrogates(call_id))] if call_id else ())
        self._add(call, head, self.credentials.body((), received, search_fields=True), place)

    def go_back(self, lane: str, step: Id) -> None:
        """Make the lane's next step follow an earlier one, because the user took back what came after it."""
        self._lanes[lane] = _Lane([step])

    def follow(self, ids: Sequence[Id], steps: Sequence[Step], replaced: Step) -> None:
        """Begin with another run's steps. The next one takes the place of the step that came after them."""
        self.steps, self._leaves = list(ids), [*map(step_leaf, steps)]
        self._lanes[replaced.lane] = _Lane(list(replaced.parents))

    def record(self) -> RunRecord:
        outcome = Outcome(label=self._declared(self.label), result=self._declared(self.result))
        root = merkle_root([*self._leaves, outcome_leaf(outcome)], tree_hash).hex()
        detail = f"imported from {self.format}, without the code or anything else that the file leaves out"
        gaps = [Gap("import", detail, "`tine record` captures all of a run")]
        for what, n in sorted(self.skipped.items()):
            gaps.append(Gap("import", self._text(f"skipped {n:,} \u00d7 {what}"), "it is still in the file"))
        app = self._text(self.app)[:200] if self.app else None
        manifest = Manifest(imported=self.format, rules=self.credentials.rules)
        has_failed = self._ends_in_failure and self.status == "complete" and self.credentials.rules != FIRST_RULES
        record = RunRecord("failed" if has_failed else self.status, self._created, manifest, self.steps)
        is_known = self._identity != Identity() and self.credentials.rules != FIRST_RULES
        identity = storable(self._identity, self.credentials) if is_known else None
        return replace(record, outcome=outcome, root=root, gaps=gaps, app=app, identity=identity)

    def _add(self, call: Call, response: Response, body: bytes, place: Place) -> Id:
        if failure := response.failure:
            response = replace(response, failure=Failure(self._text(failure.type), self._text(failure.message)))
        summary = ModelCall(call.provider.api, call.model) if call.provider else None
        if place.lane not in self._lanes:
            outer = self._lanes.get(place.lane.rpartition("/")[0])
            self._lanes[place.lane] = _Lane(list(outer.tips if outer else ()))
        lane = self._lanes[place.lane]
        asked = self._object(encode(call.request)), self._object(call.body)
        step = Step(call.kind, call.name, call.key, *asked, self._object(encode(response)), self._object(body))
        duration = max(place.ended - place.started, 0) if place.started else 0
        step = replace(step, lane=self._text(place.lane), effect=call.effect, started=place.started, duration=duration)
        step = answered(
            replace(step, call=summary, boundary=UNKNOWN_MODEL if call.asks_unknown_api else None), response, body
        )
        data = encode(replace(step, parents=sorted(lane.before)))
        # Two steps that are alike in everything would have one id, so the second follows the first.
        if not (place.beside and lane.tips) or object_id("step", data) in lane.tips:
            lane.before, lane.tips = lane.tips, []
            data = encode(replace(step, parents=sorted(lane.before)))
        id_ = self._object(data, "step")
        lane.tips.append(id_)
        self._ends_in_failure = step.failed and bool(step.call or self._ends_in_failure or not self.steps)
        self.steps.append(id_)
        self._leaves.append(step_leaf(step))
        self._created = self._created or place.started
        return id_

    def _declared(self, value: Any) -> Id | None:
        return None if value is None else self._object(self.credentials.scrub(self._learn(json_bytes(value))))

    def _object(self, data: bytes, type_: ObjectType = "blob") -> Id:
        id_ = object_id(type_, data)
        self._put(type_, id_, data)
        return id_

    def _text(self, text: str) -> str:
        return escape_surrogates(self.credentials.text(text))

    def _learn(self, data: bytes) -> bytes:
        """Learn the API keys in a body by their shape, since a log has no headers that give them away."""
        for found in _MAYBE_A_KEY.findall(data.replace(b"\\n", b" ")):
            word = found.decode().rstrip(".")
            if is_a_known_key(word) and re.search(r"\d", word):
                self.credentials.hide(word)
        return data


def failed(error: str | None, message: str = "", status: int = 0) -> Response | None:
    """Return the response head of a step that failed, or None if it did not."""
    if error:
        return Response(status, failure=Failure(error[:200], message))
    return Response(status) if status >= 400 else None
