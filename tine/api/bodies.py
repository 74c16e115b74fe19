"""How a step's bodies are shown. The terminal, the JSON documents, the audit and the viewer all go by this."""

from base64 import b64encode
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tine.history.contents import Contents
from tine.providers.base import Message


def is_binary(body: bytes) -> bool:
    return b"\0" in body[:8192]


def body_text(body: bytes) -> str:
    """Return the body for people, in which bytes that are not UTF-8 show as escapes."""
    return body.decode(errors="backslashreplace")


def lossless(body: bytes) -> tuple[str | None, str | None]:
    """Return the body for programs: its text if it is UTF-8, and else its base64. The other one is None."""
    try:
        return body.decode(), None
    except UnicodeDecodeError:
        return None, b64encode(body).decode()


@dataclass(frozen=True)
class NewMessages:
    """The messages of a model request that step `since` did not send."""

    messages: Sequence[Message]
    since: int | None = None
    same_settings: bool = False


def new_messages(step: Contents, earlier: Iterable[tuple[int, Contents]]) -> NewMessages:
    """Compare a request with earlier ones, which come latest first, and return the least that is new in it.

    Clients drop old turns and put the time in the system prompt, so any shared message counts.
    """
    best = NewMessages(step.messages)
    for n, known in earlier:
        new = list(_unseen(step.messages, known.messages))
        if len(new) < len(best.messages):
            best = NewMessages(new, since=n, same_settings=known.settings == step.settings)
        shared = len(step.messages) - len(new)
        if 2 * shared > len(known.messages):  # It is the same conversation, so read no more bodies.
            break
    return best


def failure_text(step: Contents) -> str | None:
    failure = step.response.failure
    return f"{failure.type}: {failure.message}".removesuffix(": ") if failure else None


def _unseen(messages: Sequence[Message], known: Sequence[Message]) -> Iterator[Message]:
    def key(message: Message) -> Hashable:
        return message.role, message.text, message.call_id, repr(message.tool_calls), *message.images, *message.files

    left = Counter(map(key, known))
    for message in messages:
        left[key(message)] -= 1
        if left[key(message)] < 0:
            yield message
