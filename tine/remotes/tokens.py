"""A server's bearer tokens. Each is 256 random bits, so a plain hash keeps it as safe as a slow one would."""

import hashlib
import re
import secrets
from collections.abc import Sequence

from tine.errors import InputError
from tine.objects.codec import Value, decode, encode
from tine.store.batch import Batch
from tine.store.store import Store, now

SCOPES = ("read", "write")
_HASHED, _REVOKED = "token/", "token-revoked"


class Token(Value, frozen=True):
    """A token lets its holder read from a server or write to it. The store keeps only a hash of its secret."""

    name: str
    scopes: Sequence[str]
    created: int


def add_token(store: Store, name: str, scopes: Sequence[str]) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,99}", name, re.ASCII):
        raise InputError(f"{name[:80]!r} cannot be the name of a token", "use letters, digits and . _ - @")
    if not scopes or not set(scopes) <= set(SCOPES):
        raise InputError(f"{','.join(scopes)!r} are not scopes", "give read, write or both")
    if any(token.name == name for token in tokens(store)):
        raise InputError(f"there is a token named {name}", f"first run `tine token revoke {name}`")
    secret, token = f"tine_{secrets.token_urlsafe(32)}", Token(name, sorted(set(scopes)), now())
    store.write(lambda batch: batch.set_fact(_key(secret), encode(token).decode()))
    return secret


def tokens(store: Store) -> list[Token]:
    return sorted(_by_hash(store).values(), key=lambda token: token.name)


def revoke_token(store: Store, name: str) -> None:
    hash_ = next((hash_ for hash_, token in _by_hash(store).items() if token.name == name), None)
    if hash_ is None:
        raise InputError(f"no token is named {name[:80]!r}", "`tine token list` lists them")

    def revoke(batch: Batch) -> None:
        batch.set_fact(_HASHED + hash_, None)
        batch.set_fact(f"{_REVOKED}/{hash_}", "")

    store.write(revoke)


def has_had_token(store: Store) -> bool:
    # In this order, the last token cannot be revoked unseen between the two reads.
    return bool(store.facts(_HASHED) or store.facts(_REVOKED))


def is_revoked(store: Store, secret: str) -> bool:
    return bool(store.facts(f"{_REVOKED}/{_hash(secret)}"))


def find_token(store: Store, secret: str) -> Token | None:
    stored = store.facts(_key(secret)).get("")
    return decode(stored.encode(), Token) if stored else None


def _by_hash(store: Store) -> dict[str, Token]:
    return {hash_: decode(stored.encode(), Token) for hash_, stored in store.facts(_HASHED).items()}


def _key(secret: str) -> str:
    return _HASHED + _hash(secret)


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
