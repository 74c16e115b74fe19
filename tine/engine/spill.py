"""A live body as it arrives. A large one goes to the store in parts, so that memory stays bounded."""

from collections.abc import Callable

from msgspec.structs import replace

from tine.engine.call import Reply
from tine.objects.exchange import Response, header, with_length
from tine.objects.ids import hasher
from tine.objects.model import Gap, Origin
from tine.privacy.credentials import Credentials, StreamScrubber
from tine.providers.base import Provider
from tine.providers.streaming import AnswerReader, StreamingProvider
from tine.store.store import Batch

_PART_BYTES = 4 << 20
_MAX_COMPRESSED_BYTES = 32 << 20
_UNSEARCHED = Gap(
    "credentials",
    "a compressed answer over 32 MiB, which was stored without a search for credentials",
    "send `Accept-Encoding: identity`",
)


class LiveBody:
    """It is held whole until `may_spill` says otherwise."""

    def __init__(
        self, credentials: Credentials, write: Callable[[Callable[[Batch], None]], bool], gap: Callable[[Gap], None]
    ) -> None:
        self._credentials, self._write, self._gap = credentials, write, gap
        self._sizes: list[int] = []
        self._held = bytearray()
        self._limit: int | None = None
        self._scrubber: StreamScrubber | None = None
        self._reader: AnswerReader | None = None
        self._parts: list[bytes] = []
        self._hash = hasher("blob")
        self._count = self._stored_bytes = 0

    def may_spill(self, head: Response, provider: Provider | None) -> None:
        """Redaction needs a body whole. So do the search of a compressed one, and an answer that is one document."""
        if self._credentials.redactor:
            return
        is_plain = header(head.headers, "content-encoding").lower() in ("", "identity")
        if provider:
            is_events = header(head.headers, "content-type").startswith("text/event-stream")
            if not (is_plain and is_events and isinstance(provider, StreamingProvider)):
                return
            self._reader = AnswerReader(provider)
        if is_plain:
            self._limit, self._scrubber = _PART_BYTES, StreamScrubber(self._credentials, search_fields=not provider)
        else:
            self._limit = _MAX_COMPRESSED_BYTES

    def add(self, chunk: bytes) -> None:
        self._sizes.append(len(chunk))
        self._held += chunk
        if self._limit and len(self._held) >= self._limit:
            self._spill(is_last=False)

    def take(self, response: Response, origin: Origin) -> Reply:
        """Return the answer. A large body is stored by now, and the reply holds only its id."""
        response = replace(response, chunks=self._sizes[:-1])
        if not self._count:
            held, self._held = bytes(self._held), bytearray()
            return Reply(response, held, origin)
        self._spill(is_last=True)
        id_ = self._hash.hexdigest()
        self._write(lambda batch: batch.join_parts(id_, self._parts))
        if self._stored_bytes != sum(self._sizes):
            response = with_length(response, self._stored_bytes)
        return Reply(response, b"", origin, stored=id_, answer=self._reader.end(b"") if self._reader else None)

    def _spill(self, is_last: bool) -> None:
        part, count = bytes(self._held), self._count
        self._held.clear()
        self._count += 1
        if self._scrubber:
            part = self._scrubber.feed(part) + (self._scrubber.flush() if is_last else b"")
        else:
            self._gap(_UNSEARCHED)
        if self._reader:
            self._reader.feed(part)

        def put(batch: Batch) -> None:
            self._parts[count:] = [batch.put_part(part)]  # A transaction may run late, or twice.

        self._hash.update(part)
        self._stored_bytes += len(part)
        self._write(put)
