"""The history that OpenAI keeps for its Responses API, rebuilt from the calls of a run.

A rerun must not name a real conversation: the provider would put its later turns before the input, and store the new
turn in it. Nor may it name a response or an item that tine made up.
"""

import re
from urllib.parse import urlsplit

from tine.errors import RefusedError
from tine.objects.codec import encode
from tine.providers.wire import Json, events, mapping, objects, string

MADE_UP_RESPONSE = "resp_tine"
_CONVERSATION = re.compile(r"/conversations(?:/([^/]+)/items(/[^/]+)?)?/?$")
_REFERENCES = ("conversation", "previous_response_id")


def is_about_conversation(method: str, url: str) -> bool:
    return method in ("POST", "DELETE") and _CONVERSATION.search(urlsplit(url).path) is not None


def names_made_up_response(url: str, body: bytes) -> bool:
    """Return whether a call fetches, cancels, compacts or counts the tokens of a response that tine made up."""
    _, found, rest = urlsplit(url).path.partition("/responses/")
    previous = string(next(events(body), {}).get("previous_response_id")) if found else ""
    return rest.startswith(MADE_UP_RESPONSE) or previous.startswith(MADE_UP_RESPONSE)


class HeldHistory:
    def __init__(self) -> None:
        self._items: dict[str, list[Json] | None] = {}  # What a conversation or a response stands for, if known.
        self._made_up: set[str] = set()  # The provider does not hold these as the program saw them.
        self._inputs: dict[bytes, Json] = {}  # A program that sends its whole history repeats each item.

    def conversation_changed(self, url: str, request: Json, body: bytes) -> None:
        """Follow a successful call that creates a conversation, adds items to it, or deletes one."""
        found = _CONVERSATION.search(urlsplit(url).path)
        id_, deleted = found.groups() if found else (None, None)
        added = objects(request.get("items"))
        if id_ is None:
            self._items[string(next(events(body), {}).get("id"))] = added
        else:
            earlier = self._items.get(id_)
            self._items[id_] = None if deleted or earlier is None else earlier + added

    def answered(self, request: Json, body: bytes, is_edited: bool) -> None:
        """Follow a successful model call."""
        responses = [mapping(event.get("response")) if "type" in event else event for event in events(body)]
        response = next(filter(None, reversed(responses)), {})
        id_, output = string(response.get("id")), objects(response.get("output"))
        if is_edited or id_.startswith(MADE_UP_RESPONSE):
            self._made_up |= {id_, *(string(item.get("id")) for item in output)}
        earlier = self._earlier(request)
        is_whole = response.get("status") not in ("queued", "in_progress")
        inputs = [self._inputs.setdefault(encode(item, keep_order=True), item) for item in _input_of(request)]
        self._items[id_] = earlier + inputs + output if earlier is not None and is_whole else None
        if conversation := _id(request.get("conversation")):
            self._items[conversation] = self._items[id_]

    def make_self_contained(self, request: Json, *, always: bool) -> bool:
        """Put the history into a request that must not name it, or with `always` into any. Return whether it did."""
        named = _named(request)
        is_rebuilt = bool(named and (always or request.get("conversation") or named in self._made_up))
        if is_rebuilt:
            earlier = self._earlier(request)
            if earlier is None:
                reason = f"a live call would go on from {named}, whose history is at the provider and not in this run"
                raise RefusedError(reason, "record a run that begins the conversation, or send the history as `input`")
            request["input"] = earlier + _input_of(request)
            for name in _REFERENCES:
                request.pop(name, None)
        for item in objects(request.get("input")):
            if string(item.get("id")) in self._made_up:
                item.pop("id", None)
        return is_rebuilt

    def _earlier(self, request: Json) -> list[Json] | None:
        named = _named(request)
        return self._items.get(named) if named else []


def _named(request: Json) -> str:
    return next(filter(None, (_id(request.get(name)) for name in _REFERENCES)), "")


def _id(reference: object) -> str:
    return string(mapping(reference).get("id", reference))


def _input_of(request: Json) -> list[Json]:
    given = request.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)
