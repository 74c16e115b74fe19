"""Knows a settings file and a key file by its name, and finds the credentials in it."""

import json
import os
import re

from tine.privacy.documents import Scrubber
from tine.privacy.known_values import PLACEHOLDER, KnownValues, all_spellings
from tine.privacy.secret_patterns import UUID, is_suggestive, judge, looks_random

_SETTINGS = (
    r"(?:\.env.*|credentials|config|\.(?:envrc|git-credentials|npmrc|pgpass|pypirc|s3cfg|boto)|[._]netrc"
    r"|.*\.(?:cfg|cnf|conf|env|ini|json|properties|tfvars|toml|ya?ml))(?:\.(?:bak|local|new|old|orig|tmp)|~)?"
)
_KEYS = r"id_(?:rsa|dsa|ecdsa|ed25519)|.*\.(?:der|jks|keystore|p12|p8|pem|pfx)"
MAX_KEY_BYTES = 16_384
# These two formats give a password its place, and no "=".
_BY_POSITION = {"netrc": r"(\bpassword[ \t]+)(\S+)", "pgpass": r"(?m)^((?:(?:[^:\\\n]|\\.)*:){4})([^\r\n]+)"}
# Python has two more ways to give a name its value: with an annotation, and as the default of a variable.
_NAMED_LITERAL = r"""(?:\b(\w+): ?[\w|\[\] ]+= ?|(?:getenv|environ\.\w+)\(\s*["'](\w+)["'],\s*)["']([^"'\s]+)["']"""
_ADDRESS_LITERAL = r"""(?<=["'])[\w+]+://[^"'\s{}%@/:]*:[^"'\s{}@]+@[\w.-]+"""


def may_hold_credentials(path: str) -> bool:
    name = os.path.basename(path)
    return bool(re.fullmatch(f"{_SETTINGS}|{_KEYS}", name)) or is_suggestive(_label(name))


def scrub_file(path: str, content: bytes, scrubber: Scrubber) -> bytes:
    name = os.path.basename(path)
    if 0 < len(content) <= MAX_KEY_BYTES:
        try:
            text = content.decode()
        except UnicodeDecodeError:
            return PLACEHOLDER.encode() if _is_a_binary_key(name, content) else content
        if pattern := _BY_POSITION.get(name.lstrip("._")):
            return re.sub(pattern, lambda found: found[1] + scrubber.field("password", found[2]), text).encode()
        if (clean := scrub_lone_value(_label(name), text, scrubber, is_setting=True)) != text:
            return clean.encode()
    return scrubber.document(content, is_settings=bool(re.fullmatch(_SETTINGS, name)))


def without_credentials(path: str, content: bytes) -> bytes:
    """Scrub a module or a file on its own. A run learns nothing from this search, which its replay does not make."""
    scrubber = Scrubber(known := KnownValues(all_spellings))

    def hide(found: re.Match[str]) -> str:
        clean = scrubber.field(found[1] or found[2], found[3])
        return found[0][: found.start(3) - found.start()] + clean + found[0][-1]

    if path.endswith(".py"):
        text = re.sub(_NAMED_LITERAL, hide, content.decode("latin-1"))
        content = re.sub(_ADDRESS_LITERAL, lambda found: scrubber.url(found[0]), text).encode("latin-1")
    return known.replaced(scrub_file(path, content, scrubber))


def scrub_lone_value(label: str, text: str, scrubber: Scrubber, *, is_setting: bool = False) -> str:
    """Scrub a text that is one word, such as the content of `secret.key` or the result of `get_token`."""
    word = text.strip()
    name, is_assigned, _ = word.rstrip("=").partition("=")
    if (
        not re.fullmatch(r"[^\s{<\"]\S*", word)
        or "://" in word
        or (is_assigned and (name.isupper() or is_suggestive(name)))
    ):
        return text
    verdict = judge(label, word, is_setting=is_setting and looks_random(word))
    return text.replace(word, scrubber.value(label, word, verdict))


def with_credentials_of(current: bytes, recorded: bytes) -> bytes:
    """Fill each placeholder of a recorded file from the same place in the file as it is now.

    The place is known by the text before it. A name that several sections repeat is taken in its turn.
    """
    now, text = current.decode("latin-1"), recorded.decode("latin-1")

    def fill(found: re.Match[str]) -> str:
        line = text[: found.start()].rpartition("\n")[2].rpartition(PLACEHOLDER)[2]
        name = re.search(r"[\w-]*\W*$", line[-200:])[0]  # type: ignore[index]
        after = text[found.end() : found.end() + 1]
        value = r"[^\r\n]*" if after in "\r\n" else rf"(?:[^{re.escape(after)}\\\r\n]|\\.)*"
        place = rf"(?<![\w-]){re.escape(name)}"
        turn = len(re.findall(place, text[: found.start()])) - 1
        values = re.findall(f"{place}({value})", now) if name else []
        return str(values[turn]) if 0 <= turn < len(values) else found[0]

    return re.sub(rf"{PLACEHOLDER}(-[a-p]{{8}}\b)?", fill, text).encode("latin-1")


def without_random_words(content: bytes) -> bytes | None:
    """Blank whatever a machine may have drawn, since a secret can have a bland name. Return None if it is no text."""

    def blank(found: re.Match[str]) -> str:
        if PLACEHOLDER in found[0] or not looks_random(found[0]):
            return found[0]
        return "00000000-0000-4000-8000-000000000000" if UUID.fullmatch(found[0]) else PLACEHOLDER

    try:
        text = content.decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else re.sub(r"[\w+/.-]{16,}", blank, text).encode()


def with_throwaway_key(shape: bytes) -> bytes:
    """Give a service account a new private key, since a library parses the key and signs with it."""
    place = re.search(rb'("private_key"\s*:\s*)"%b"' % PLACEHOLDER.encode(), shape)
    if place is None:
        return shape
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return shape.replace(place[0], place[1] + json.dumps(key.decode()).encode())


def _label(name: str) -> str:
    return re.sub(r"\.(?:bin|dat|txt)$", "", name)


def _is_a_binary_key(name: str, content: bytes) -> bool:
    is_raw_key = 16 <= len(content) <= 128 and is_suggestive(_label(name))
    return is_raw_key or bool(re.fullmatch(r".*\.(?:jks|keystore|p12|pfx)|.*key\.der", name))
