"""What is stored of the bytes that a connection sends, whose protocol tine does not know."""

import hashlib
import re

from tine.privacy.credentials import PLACEHOLDER, Credentials

_HANDSHAKE_SENDS = 4
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
_FLAGS = re.IGNORECASE | re.MULTILINE
_MECHANISM = "(?:PLAIN|LOGIN|XOAUTH2|OAUTHBEARER)"
# Each of these has what comes before a credential, and then the credential.
_SIGN_INS = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        rf"^((?:AUTHINFO PASS|(?:\w+ )?AUTH(?:ENTICATE)? {_MECHANISM}) )([^\r\n]+)",  # NNTP and SASL
        r'^(\w+ LOGIN \S+ )("[^\r\n]+")',  # IMAP
        r"^((?:(?:proxy-)?authorization|passcode): ?)([^\r\n]+)",  # HTTP and STOMP
        r'^(CONNECT \{.*"(?:pass|auth_token|jwt)": ?")([^"]+)',  # NATS
    )
]
_PASSWORD = re.compile(r"^(PASS )([^\r\n]+)", _FLAGS)  # FTP and POP3 send it after USER.
# In another protocol these may be data, as in "AUTH 500" to a till, so a change in them must still show.
_DOUBTFUL = re.compile(
    r"^((?:PASS|AUTH|\w+ LOGIN \S+) |(?:cookie|password|secret|[\w-]*(?:api-?key|token)): ?)([^\r\n]+)", _FLAGS
)
_REDIS_SIGN_IN = re.compile(r"(\$4\r\nAUTH\r\n)((?:\$\d+\r\n[^\r]*\r\n){1,2})", re.IGNORECASE)
_STARTS_SASL = re.compile(rf"(\w+ )?AUTH(ENTICATE)? {_MECHANISM}\s*\Z", re.IGNORECASE)
_SASL_ANSWER = re.compile(r"(?![A-Z]{4}\s*$)([A-Za-z0-9+/=]{4})+\s*")
_MYSQL_GREETING = re.compile(rb"...\x00\x0a\d+\.\d+[ -~]*\x00", re.DOTALL)
_MYSQL_USER = re.compile(rb"(....).{28}([^\x00]*)\x00(.)", re.DOTALL)  # The flags, the user, and the proof's length.
_MYSQL_NAMES_DATABASE = 8
_POSTGRES_START = re.compile(rb"\x00\x00..\x00\x03\x00.user\x00", re.DOTALL)
_POSTGRES_CHALLENGE = re.compile(rb"R(....)\x00\x00\x00[\x03\x05\x0a\x0b\x0c]", re.DOTALL)
_POSTGRES_SIGNED_IN = b"R\0\0\0\x08\0\0\0\0"
_MONGODB_HELLO = re.compile(rb".{8}\x00{4}[\xd4\xdd]\x07\x00\x00.*\x10(hello|is[mM]aster)\x00", re.DOTALL)
_AMQP_SIGN_IN = re.compile(rb"\x01\x00\x00(....)\x00\x0a\x00\x0b.*\x05PLAIN....\x00([^\x00]*)\x00.*\xce", re.DOTALL)


class Handshake:
    """Follows one connection's turns, and keeps its sign-in out of them.

    Where a binary protocol is known, what proves the password is left out whole. So a replay needs no password.
    """

    def __init__(self) -> None:
        self._sends = 0
        self._is_in_sasl = self._has_named_user = False
        self._signing_in_to: str | None = None

    def heard(self, data: bytes) -> bytes:
        """Return what is stored of a receive. PostgreSQL's challenges are not, so a replay is let in at once."""
        if not self._sends and _MYSQL_GREETING.match(data):
            self._signing_in_to = "mysql"
        if self._signing_in_to == "postgres":
            challenge = _POSTGRES_CHALLENGE.match(data)
            if challenge and (end := 1 + int.from_bytes(challenge[1])) <= len(data):
                data = data[end:]
            if data:
                self._signing_in_to = None
                self._sends += _HANDSHAKE_SENDS if data.startswith(_POSTGRES_SIGNED_IN) else 0
        return data

    def _binary_sign_in(self, data: bytes) -> str | None:
        """Return who signs in, if these bytes do only that."""
        if self._signing_in_to == "mysql" and len(data) == 4 + int.from_bytes(data[:3], "little") and data[3]:
            return _mysql_user(data[4:])  # A command has the number 0.
        if self._signing_in_to == "amqp" and (found := _AMQP_SIGN_IN.fullmatch(data)):
            return found[2].decode(errors="replace") if len(data) == 8 + int.from_bytes(found[1]) else None
        return None

    def cannot_be_replayed(self, data: bytes, credentials: Credentials) -> bool:
        """Return whether these bytes hold a nonce, or a credential whose length the protocol may spell out.

        MongoDB's clients number their requests in native code, and watch the server on timers of their own.
        """
        if self._binary_sign_in(data) is not None:
            return False
        if self._sends < _HANDSHAKE_SENDS and (b"SCRAM-SHA-" in data or data.startswith((b"\x16\x03", b"SSH-"))):
            return True
        if not self._sends and _MONGODB_HELLO.match(data):
            return True
        return _is_binary(data) and credentials.known.replaced(data) != data

    def stored(self, data: bytes, credentials: Credentials) -> str | bytes:
        if (who := self._binary_sign_in(data)) is not None:
            self._sends += _HANDSHAKE_SENDS if self._signing_in_to == "amqp" else 1
            return f"(sign-in {who})"
        if self._signing_in_to == "mysql" and data[3:4] == b"\0":
            self._sends += _HANDSHAKE_SENDS
        self._sends += 1
        self._signing_in_to = _protocol_begun_by(data) if self._sends <= _HANDSHAKE_SENDS else None
        if _is_binary(data):
            return data if self._sends > _HANDSHAKE_SENDS else _hashed(data)  # A password could be anywhere in it.
        text = data.decode()
        if self._is_in_sasl and _SASL_ANSWER.fullmatch(text):
            return credentials.hide(text)
        if text.strip():
            self._is_in_sasl = _STARTS_SASL.match(text) is not None
        text = _REDIS_SIGN_IN.sub(lambda found: found[1] + credentials.hide(found[2].split("\r\n")[-2]) + "\r\n", text)
        for pattern in (*_SIGN_INS, _PASSWORD) if self._has_named_user else _SIGN_INS:
            text = pattern.sub(lambda found: found[1] + PLACEHOLDER, text)
        self._has_named_user = text.upper().startswith("USER ")
        return _DOUBTFUL.sub(lambda found: found[1] + _hashed(found[2].encode()), credentials.known.in_text(text))


def _protocol_begun_by(data: bytes) -> str | None:
    return "amqp" if data == b"AMQP\0\0\x09\x01" else "postgres" if _POSTGRES_START.match(data) else None


def _mysql_user(packet: bytes) -> str:
    """One packet of a sign-in says who it is. It is known by its run of reserved zeros."""
    found = _MYSQL_USER.match(packet)
    if found is None or any(packet[9:28]):
        return "goes on"
    rest = packet[found.end() + found[3][0] :]
    database = rest.partition(b"\0")[0] if found[1][0] & _MYSQL_NAMES_DATABASE else b""
    return f"{found[2].decode(errors='replace')}@{database.decode(errors='replace')} with the flags {found[1].hex()}"


def _hashed(data: bytes) -> str:
    """The hash is a slow one, since a password can be guessed."""
    return f"(hash {hashlib.pbkdf2_hmac('sha256', data, b'tine', 20_000, dklen=16).hex()})"


def readable(data: bytes) -> str | bytes:
    return data if _is_binary(data) else data.decode()


def _is_binary(data: bytes) -> bool:
    return _BINARY.search(data.decode(errors="replace")) is not None
