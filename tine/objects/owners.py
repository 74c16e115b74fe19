"""Sessions and users, as they are named where the name itself must not stand."""

from functools import lru_cache

from tine.objects.codec import escape_surrogates
from tine.objects.ids import Id, digest
from tine.objects.model import Identity

NAME_TAG = "tine.experiment"  # An experiment's name is a tag, so that a remote can find it.
_HIDDEN = "hidden-"


def pseudonym(value: str) -> str:
    """Return what stands for a credential or for redacted data. Whoever knows the value can find its runs."""
    return _HIDDEN + digest("key", b"identity ", escape_surrogates(value).encode()).hex()[:32]


@lru_cache
def stored_forms(value: str) -> tuple[str, str]:
    return escape_surrogates(value), pseudonym(value)


def owner(kind: str, value: str) -> Id:
    """Return the hash by which a remote knows a session, a user or a tag."""
    is_hidden = value.startswith(_HIDDEN) and len(value) == len(_HIDDEN) + 32
    return digest("key", f"{kind} {value if is_hidden else pseudonym(value)}".encode()).hex()


def quoting(subject: Id) -> Id:
    """Return the hash under which the experiments that quote a run, a session or a user are listed."""
    return digest("key", f"quotes {subject}".encode()).hex()


def owners_of(identity: Identity | None) -> list[Id]:
    identity = identity or Identity()
    named = [
        ("session", identity.session),
        ("user", identity.user),
        *((f"tag {k}", v) for k, v in identity.tags.items()),
    ]
    return [owner(kind, value) for kind, value in named if value]
