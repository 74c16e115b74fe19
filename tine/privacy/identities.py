"""The session, user and tags of a run, as they are stored."""

from tine.objects.codec import escape_surrogates
from tine.objects.model import Identity
from tine.objects.owners import pseudonym
from tine.privacy.credentials import Credentials


def storable(identity: Identity, credentials: Credentials) -> Identity:
    def stored(value: str) -> str:
        return escape_surrogates(value) if credentials.text(value) == value else pseudonym(value)

    tags = {escape_surrogates(name): stored(value) for name, value in identity.tags.items()}
    return Identity(identity.session and stored(identity.session), identity.user and stored(identity.user), tags)
