"""Rewrites the earlier turns of a conversation in a request, as they went when they were rerun.

The program reads its history from a database or from its caller, and a rerun serves both as they were recorded. So the
new turns are put in on the way to the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tine.objects.codec import encode
from tine.providers.base import Provider
from tine.providers.wire import Json, mapping, objects

_SHORTEST_QUOTE = 16  # A shorter text could stand within another message by chance.

# Under `user`, `assistant`, `response_id` and `items`, a turn has what the recording had and what takes its place. The
# items are its tool calls and results, in the request's own form. A turn that the recording never had is `added`: what
# the user said, and the answer.
ChangedTurn = Mapping[str, Sequence[Any]]


def rewrite_turns(provider: Provider, request: Json, turns: Sequence[ChangedTurn]) -> bool:
    """Change a request in place, and return whether it held any of the turns."""
    before = encode(request)
    for turn in turns:
        if "items" in turn:
            _replace_items(conversation_of(provider, request), *turn["items"])
        if "response_id" in turn and request.get("previous_response_id") == turn["response_id"][0]:
            request["previous_response_id"] = turn["response_id"][1]
    messages = provider.turns(request)
    last_question = max((n for n, (message, _) in enumerate(messages) if message.role == "user"), default=0)
    # A long history may have lost its start, so like texts are paired from the end.
    pairs = [(role, *turn[role]) for turn in turns for role in ("user", "assistant") if role in turn]
    for n, (message, rewrite) in reversed(list(enumerate(messages))):
        text = message.text
        whole = next((pair for pair in reversed(pairs) if pair[:2] == (message.role, text.strip())), None)
        if whole and n < last_question:
            pairs.remove(whole)
            text = whole[2]
        elif n <= last_question and message.role != "tool":  # The program may have written its history into a prompt.
            for role, old, new in pairs:
                is_quote = len(old) >= _SHORTEST_QUOTE and (role, old) != ("user", text.strip())
                text = text.replace(old, new) if is_quote else text
        if rewrite and text != message.text:
            rewrite(text)
    for turn in turns:
        if "added" in turn:
            _add_turn(provider, request, *turn["added"])
    return encode(request) != before


def conversation_of(provider: Provider, request: Json) -> list[Any]:
    """Return the request's own list of messages, or an empty one if it has none."""
    found = request.get(provider.conversation_fields[0])
    return found if isinstance(found, list) else []


def _add_turn(provider: Provider, request: Json, question: str, answer: str) -> None:
    """Put a turn before the last question, in the form of that question."""
    if isinstance(text := request.get(name := provider.conversation_fields[0]), str):
        request[name] = [{"role": "user", "content": text}]
    items = conversation_of(provider, request)

    def is_question(item: Any) -> bool:
        return any(message.role == "user" for message in provider.messages({name: [item]}))

    n = max((n for n, item in enumerate(items) if is_question(item)), default=0)
    last = mapping(items[n]) if items else {}
    if "parts" in last:  # Gemini
        items[n:n] = [
            {"role": role, "parts": [{"text": said}]} for role, said in (("user", question), ("model", answer))
        ]
    else:
        in_blocks = any("type" not in block for block in objects(last.get("content")))  # Bedrock
        for role, said in (("assistant", answer), ("user", question)):
            items.insert(n, {"role": role, "content": [{"text": said}] if in_blocks else said})


def _replace_items(items: list[Any], old: Sequence[Any], new: Sequence[Any]) -> None:
    """A turn that called no tool leaves nothing to find. Its new calls are then left out, as most programs do."""
    spelled, wanted = [*map(encode, items)], [*map(encode, old)]
    start = next((n for n in range(len(items)) if wanted and spelled[n : n + len(wanted)] == wanted), None)
    if start is not None:
        items[start : start + len(old)] = new
