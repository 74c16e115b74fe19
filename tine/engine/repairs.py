"""Makes a rerun's live requests ones that the provider accepts, and that change no conversation there.

A step keeps the request as the program made it, with the fork's edits. Only what is sent is repaired, so a replay
needs none of this.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tine.engine.call import Call, Reply
from tine.errors import RefusedError
from tine.objects.codec import encode, parse_exact
from tine.objects.exchange import decoded, header
from tine.objects.model import Edit
from tine.providers import signed_reasoning
from tine.providers.base import Provider
from tine.providers.fitting import fit_request
from tine.providers.held_history import MADE_UP_RESPONSE, HeldHistory, is_about_conversation, names_made_up_response
from tine.providers.openai_chat import OpenAIChat
from tine.providers.openai_responses import OpenAIResponses
from tine.providers.translation import split_target
from tine.providers.wire import Json, mapping, string
from tine.store.delta import DeltaList


def _is_on_websocket(call: Call) -> bool:
    return header(call.request.headers, "via") == "websocket"


class Repairs:
    """A resume goes on with the real conversation, so it repairs only what a lost websocket held."""

    def __init__(self, note: Callable[[str], None], is_resume: bool, edits: Sequence[tuple[Edit, Any]]) -> None:
        self._note, self._is_resume = note, is_resume
        self.take_edits(edits)
        # Most reruns need no repair, and are spared the parsing. Each request waits as a delta of an earlier one.
        self._unread: list[tuple[int, Provider | None, str, Reply]] = []
        self._requests = DeltaList()
        self._history = HeldHistory()
        self._bindings = signed_reasoning.Bindings()

    def take_edits(self, edits: Sequence[tuple[Edit, Any]]) -> None:
        self._new_models = {split_target(value)[1] for edit, value in edits if edit.op == "model"}
        self._set_fields = {edit.name for edit, _ in edits if edit.op == "set"}

    def heard(self, call: Call, reply: Reply) -> None:
        """Remember a call with its edits, and its answer."""
        is_relevant = call.provider or is_about_conversation(call.request.method, call.request.target)
        if is_relevant and (_is_on_websocket(call) or not self._is_resume) and 200 <= reply.response.status < 300:
            self._unread.append((self._requests.add(call.outgoing[1]), call.provider, call.request.target, reply))

    def applied_to(self, call: Call) -> Call:
        """Return a model call with the body to send, or refuse it."""
        request, body = call.outgoing
        document = parse_exact(body)
        if not isinstance(document, dict):
            return call
        # What is not stored is kept only by the websocket that it was made on, and this run has opened another.
        is_lost = _is_on_websocket(call) and document.get("store") is False and "previous_response_id" in document
        if self._is_resume and not is_lost:
            return call
        before = encode(document, keep_order=True)
        if isinstance(call.provider, OpenAIResponses):
            self._catch_up()
            if self._history.make_self_contained(document, always=call.moves_provider or is_lost):
                self._note("the history that the provider holds was rebuilt from the record, and sent as input")
        interaction = string(document.get("previous_interaction_id"))
        if interaction.startswith(MADE_UP_RESPONSE) or (interaction and call.moves_provider):
            reason = "a live call would go on from a Gemini interaction that the provider it asks does not hold"
            raise RefusedError(reason, "send the history as `input`, in place of `previous_interaction_id`")
        if not call.moves_provider:
            self._mend_signatures(document, call.model or "")
            if isinstance(call.provider, OpenAIChat):
                signed_reasoning.fill_in_reasoning(document, call.model or "")
            if call.model and call.model in self._new_models:
                for name in fit_request(document, call.model, self._set_fields):
                    self._note(f"{name} was not sent, because {call.model} does not take it")
        after = encode(document, keep_order=True)
        return call if after == before else replace(call, outgoing=(request, after))

    def check_ids(self, call: Call) -> None:
        """Refuse a call that is no model's, and names an edited or translated response."""
        request, body = call.outgoing
        if not self._is_resume and names_made_up_response(request.target, body):
            reason = f"{call.name} would name a response that tine made up, which the provider does not hold"
            raise RefusedError(reason, "fork after that call")

    def _mend_signatures(self, document: Json, model: str) -> None:
        signed_reasoning.sign_foreign_calls(document, model)
        if signed_reasoning.has_bound_thinking(document):
            self._catch_up()
            if self._bindings.drop_unbound(document):
                self._note("thinking blocks were not sent, because what came before them has changed")

    def _catch_up(self) -> None:
        for n, provider, url, reply in self._unread:
            request, body = mapping(parse_exact(self._requests[n])), decoded(reply.response.headers, reply.body)
            if isinstance(provider, OpenAIResponses):
                self._history.answered(request, body, is_edited=reply.origin == "edited")
            elif provider:
                self._bindings.answered(request, body)
            else:
                self._history.conversation_changed(url, request, body)
        self._unread.clear()
