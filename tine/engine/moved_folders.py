"""Puts a replay's folders in place of the recording's in an answer, since the program may open what that names."""

import json
import re
from dataclasses import replace

from tine.engine.call import Call, Reply
from tine.engine.surroundings import Surroundings, whole_word
from tine.objects.exchange import decoded
from tine.providers.aws_events import with_text_changed


def in_answer(call: Call, reply: Reply, surroundings: Surroundings) -> tuple[Reply, list[str]]:
    """Return the answer to serve, and the kinds of folder that it named.

    Only a model, a tool or a child process speaks of this machine's files. A folder is left as it is if JSON would
    have to escape it, because an answer may hold JSON at any depth.
    """
    moved = {old: pair for old, pair in surroundings.moved().items() if not _needs_escaping(old + pair[1])}
    if not moved or not (call.kind in ("model", "mcp", "process") or (call.kind == "tool" and not call.boundary)):
        return reply, []
    from tine.privacy.redaction import rejoined, rewritten, spliced

    # One folder is often within another, so the longest that is known decides, whether or not it has moved.
    folders = sorted({*moved, *(value for value in surroundings.known if value.startswith("/"))}, key=len, reverse=True)
    pattern = re.compile("|".join(map(whole_word, folders)))
    kinds: set[str] = set()

    def replacements(text: str) -> list[tuple[int, int, str]]:
        found = [match for match in pattern.finditer(text) if match[0] in moved]
        kinds.update(moved[match[0]][0] for match in found)
        return [(*match.span(), moved[match[0]][1]) for match in found]

    def changed(body: bytes) -> bytes:
        text = body.decode(errors="surrogateescape")
        if call.provider:  # A model streams a path in pieces.
            text = rejoined(text, replacements, may_be_array=True)
        return spliced(text, replacements(text)).encode(errors="surrogateescape")

    plain = decoded(reply.response.headers, reply.body)
    new = with_text_changed(plain, changed)
    if new == plain:
        return reply, []
    response, body = rewritten(reply.response, plain, new, plain is not reply.body)
    return replace(reply, response=response, body=body), sorted(kinds)


def _needs_escaping(text: str) -> bool:
    return json.dumps(text, ensure_ascii=False) != f'"{text}"'
