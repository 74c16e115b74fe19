"""The edits in force at each step, applied to the program's model requests."""

import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace

from tine.engine.call import Call, Reply
from tine.engine.translated import first_set
from tine.objects.codec import encode, parse_exact
from tine.objects.exchange import Request, decoded
from tine.objects.model import Edit
from tine.providers.base import ToolCall
from tine.providers.edits import apply_edit, prompts
from tine.providers.translation import leaves_host, moves
from tine.store.source import ObjectSource

EVERY_STEP = range(1, sys.maxsize)
_ANSWERS = ("result", "tool")  # These edits replace an answer, and leave requests alone.


class Editor:
    def __init__(
        self, source: ObjectSource, edits: Sequence[Edit], make_call: Callable[[Request, bytes], Call]
    ) -> None:
        self._source = source
        self.take(edits)
        self.hears_all = False  # Edits that come later may need the tool calls.
        self.applied: set[int] = set()
        self.tool_calls: list[ToolCall] = []
        self._make_call = make_call

    def take(self, edits: Sequence[Edit]) -> None:
        self.edits: list[tuple[Edit, Any]] = [(edit, self._source.edit_value(edit)) for edit in edits]

    def heard(self, call: Call, reply: Reply) -> None:
        """Remember an answer's tool calls. Where the provider keeps the history, a result names only its call's id."""
        if call.provider and (self.hears_all or any(edit.op == "tool-result" for edit, _ in self.edits)):
            self.tool_calls += call.provider.read_answer(decoded(reply.response.headers, reply.body)).tool_calls

    def epochs(self, call: Call) -> list[range]:
        """Return the ranges of step numbers within which the call is edited in the same way."""
        starts = sorted({1, *(edit.at for edit, _ in self.edits if call.provider and edit.op not in _ANSWERS)})
        return list(map(range, starts, [*starts[1:], EVERY_STEP.stop]))

    def apply(self, call: Call, n: int, earlier_calls: Sequence[ToolCall]) -> Call:
        in_force = [
            (k, edit, value) for k, (edit, value) in enumerate(self.edits) if edit.at <= n and edit.op not in _ANSWERS
        ]
        if not (call.provider and in_force):
            return call
        request, body = call.outgoing
        url, document = request.target, parse_exact(body)
        for k, edit, value in in_force:
            if edit.op == "prompt" and call.body != body:  # The edit names the prompt as it was stored, scrubbed.
                names = ([name for name, _ in prompts(call.provider, parse_exact(data))] for data in (call.body, body))
                edit = replace(edit, name=dict(zip(*names, strict=False)).get(edit.name, edit.name))
            # The value is copied, because a later edit may write into it.
            if edited_url := apply_edit(call.provider, url, document, edit, deepcopy(value), earlier_calls):
                url = edited_url
                self.applied.add(k)
        edited = self._make_call(Request(request.method, url, request.headers), encode(document, keep_order=True))
        models = [value for _, edit, value in in_force if edit.op == "model"]
        if models and moves(call.provider, models[-1]):
            return with_fields(edited, moves_provider=True)
        if models and leaves_host(url, models[-1], first_set):  # The request and its key do not depend on the machine.
            return with_fields(edited, moves_provider=True, name=models[-1], model=models[-1])
        return edited
