"""The session, user and tags of a run, as they are stored."""

from tine.objects.codec import escape_surrogates
from tine.objects.ids import digest
from tine.objects.model import Identity
from tine.privacy.credentials import Credentials


def pseudonym(value: str) -> str:
    """Return what stands for a credential or for redacted data. Whoever knows the value can find its runs."""
    return "hidden-" + digest("key", b"identity ", value.encode(errors="surrogatepass")).hex()[:32]


def storable(identity: Identity, credentials: Credentials) -> Identity:
    def stored(value: str) -> str:
        return escape_surrogates(value) if credentials.text(value) == value else pseudonym(value)

    tags = {escape_surrogates(name): stored(value) for name, value in identity.tags.items()}
    return Identity(identity.session and stored(identity.session), identity.user and stored(identity.user), tags)
