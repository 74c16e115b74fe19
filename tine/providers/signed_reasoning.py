"""Claude, Gemini and DeepSeek reject a history in which an edit has broken or left out their reasoning."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from tine.objects.codec import encode
from tine.providers.parts import is_reasoning
from tine.providers.wire import Json, as_text, mapping, objects

_NOT_FROM_GEMINI = "skip_thought_signature_validator"  # Google accepts this for a call that its model did not make.
_SIGNATURE = re.compile(r'"(?:signature|data)": ?"([^"]+)"')  # A redacted block has its own under `data`.
_SIGNING_GEMINI = re.compile(r"gemini-(?![12]\b)")
_THINKING_DEEPSEEK = re.compile(r"deepseek-(?!r1|coder)[\w.-]+$")  # Other hosts put a folder or a tag in the name.


def has_bound_thinking(request: Json) -> bool:
    """Return whether a request holds thinking that may be bound to all that came before it.

    The older models that are given a budget bind nothing, and need their thinking back.
    """
    settings = mapping(request.get("additionalModelRequestFields")) or request
    blocks = (block for message in objects(request.get("messages")) for block in objects(message.get("content")))
    return mapping(settings.get("thinking")).get("type") != "enabled" and any(map(is_reasoning, blocks))


class Bindings:
    """The beginning of a conversation that each thinking block is bound to, as a hash."""

    def __init__(self) -> None:
        self._by_signature: dict[str, bytes] = {}
        self._accepted: set[bytes] = set()  # A block from before the run is good after one of these.

    def answered(self, request: Json, body: bytes) -> None:
        """Follow a successful call. If a rerun made it, it was sent without the blocks that were unbound by then."""
        if has_bound_thinking(request):
            self._drop(request, lambda prefix: True)
        prefix = _start(request)
        for message in objects(request.get("messages")):
            prefix = _extended(prefix, message)
            self._accepted.add(prefix)
        self._by_signature |= dict.fromkeys(_SIGNATURE.findall(body.decode(errors="replace")), prefix)

    def drop_unbound(self, request: Json) -> bool:
        """Remove the thinking whose beginning has changed. Return whether there was any."""
        return self._drop(request, self._accepted.__contains__)

    def _drop(self, request: Json, fits_older_block: Callable[[bytes], bool]) -> bool:
        def fits(block: Json) -> bool:
            bound = (self._by_signature.get(signature) for signature in _SIGNATURE.findall(as_text(block)))
            origin = next(filter(None, bound), None)
            return origin == prefix if origin else fits_older_block(prefix)

        prefix, kept, dropped = _start(request), [], False
        for message in objects(request.get("messages")):
            blocks = objects(message.get("content"))
            if not all(map(fits, filter(is_reasoning, blocks))):
                message["content"], dropped = [block for block in blocks if not is_reasoning(block)], True
                if not message["content"]:
                    continue
            kept.append(message)
            prefix = _extended(prefix, message)
        request["messages"] = kept
        return dropped


def sign_foreign_calls(request: Json, model: str) -> None:
    """Mark the tool calls that Gemini did not make. It checks only the first call of each of its turns."""
    if not _SIGNING_GEMINI.search(model):
        return
    for content in objects(request.get("contents")):
        calls = [part for part in objects(content.get("parts")) if part.keys() & {"functionCall", "function_call"}]
        if calls and not (calls[0].get("thoughtSignature") or calls[0].get("thought_signature")):
            calls[0]["thoughtSignature"] = _NOT_FROM_GEMINI
    for message in objects(request.get("messages")):
        for call in objects(message.get("tool_calls"))[:1]:
            call.setdefault("extra_content", {"google": {"thought_signature": _NOT_FROM_GEMINI}})


def fill_in_reasoning(request: Json, model: str) -> None:
    """Give DeepSeek an empty reasoning for each turn that it did not make. It rejects a tool loop that has none."""
    if _THINKING_DEEPSEEK.match(model) and request.get("tools"):
        for message in objects(request.get("messages")):
            if message.get("role") == "assistant" and message.get("reasoning_content") is None:
                message["reasoning_content"] = ""


def _start(request: Json) -> bytes:
    return _extended(b"", [request.get(name) for name in ("system", "tools", "toolConfig")])


def _extended(prefix: bytes, value: Any) -> bytes:
    return hashlib.sha256(prefix + encode(_content(value))).digest()


def _content(value: Any) -> Any:
    """Programs move their cache markers from turn to turn, and write text in two ways. Neither is a change."""
    if isinstance(value, list):
        return [_content(item) for item in value if "cachePoint" not in mapping(item)]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("content"), str):
        value = value | {"content": [{"type": "text", "text": value["content"]}]}
    return {name: _content(inner) for name, inner in value.items() if name != "cache_control"}
