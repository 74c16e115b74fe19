"""Judges whether a value is a credential, by its name and its shape.

A wrong no stores a credential, and a wrong yes makes two different requests match. So there is a third answer, for a
value that could be either: it is kept out of the record, and is still compared.

What a name means is told by its last word. `access_token` is a token, and `token_amount` is an amount.
"""

import re
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise


class Verdict(Enum):
    DATA = auto()
    DOUBTFUL = auto()
    CREDENTIAL = auto()


class _Name(Enum):
    PLAIN = auto()
    CREDENTIAL = auto()  # password, client_secret, access_token
    PASSWORD = auto()  # pass, pwd, secret: these also name a ticket, a folder and an entry of a vault.
    TOKEN = auto()  # token, authorization: these also name a coin and a payment.
    KEY = auto()  # key: this also names an issue or an object.
    SIGNATURE = auto()
    MENTION = auto()  # secret_key_base, github_token_acme: the last word is unknown.


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


# Each name that can hold a credential in a body has one of these in it.
NAME_PARTS = (b"key", b"token", b"secret", b"pass", b"pwd", b"auth", b"bearer", b"jwt", b"credential", b"cookie")

_FILLERS = _words(
    "again b64 base64 confirm confirmation dev hex json live new old pem plain prod production raw staging str string "
    "test value"
)
_QUESTIONS = _words("allow ask forgot generate has include is needs no require requires show skip use with")
_GRANTS_ACCESS = _words("access api auth authentication authorization bearer bot id oauth refresh security session")
_SECRET_KEYS = _words("access api decryption encryption fernet hmac priv private secret secretaccess signing")
_LIKELY_KEYS = _words("account application auth client consumer master role ssh subscription")
_SECRETS = _words("access api app client consumer jwt key oauth session shared signing token webhook")
# These stand before "token", "key" or "pass" in the name of something else.
_OTHER_KINDS = _words(
    "affinity base boarding bos buy by cache card collateral continuation cursor day device eos first foreign from "
    "idempotency in input issue last max next object out output pad page pagination partition payment per primary "
    "prior pub public publishable push quote render resume reward routing row s3 season second sell sort source stop "
    "sync target to websocket"
)
# These end the name of something that is only about a credential.
_ATTRIBUTES = _words(
    "account address algorithm amount arn at balance budget code contract count cursor date decimals dir domain email "
    "enabled endpoint expiry field file format hint host id ids index label length limit method mint mode name number "
    "path policy port price prompt provider ref reference region scope sock status stdin symbol ttl type uri url usage "
    "user username version"
)
_SECRET_WORD = re.compile(r"authorization|bearer|credentials?|jwt|.*(?:apikey|passphrase|passwd|password|secret|token)")
_COMPOUND = re.compile(r"(.+?)(token|secret|key)")

_PREFIXES = (
    r"sk-|[rs]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|AKIA|ASIA|AIza|ya29\.|GOCSPX-"
    r"|hf_|gsk_|xai-|pplx-|r8_|tvly-|lsv2_|npm_|pypi-AgE|SG\.|shp(?:at|ca|pa|ss)_|do[opr]_v1_|hv[bs]\.|AGE-SECRET-KEY-1"
)
KNOWN_KEY = rf"(?:{_PREFIXES})[\w.-]{{16,}}+|eyJ[\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w.-]{{8,}}+"
# Recordings depend on this, through the first rules and the redaction of `key`, so it must not change.
FIRST_KNOWN_KEY = r"(sk-|[rs]k_(live|test)_|gh[pousr]_|github_pat_|xox[abprs]-|AKIA|AIza|hf_|gsk_|eyJ)[\w.-]{16,}"
PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----(?:[^-\x22]|-(?!----)){16,20000}+"
    r"-----END [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
)

_NOTHING = re.compile(r"|true|false|yes|no|on|off|none|null|read|write|string|str|[*.]+", re.IGNORECASE)
_MASK = re.compile(r"[<\[]?(?:FILTERED|REDACTED|DUMMY)[>\]]?")  # Another recorder has removed a credential here.
_SCHEME = re.compile(r"(?:Bearer|Basic) [^ ]+", re.IGNORECASE)
_PROSE = re.compile(r"(?=.* ).*\b(?:be|cannot|invalid|is|must|password|required|should|too|your)\b.*", re.I | re.S)
_PATH = r"(?:~|\.\.?|/[a-z]+)(?:/[\w.-]+)+/?"
# A number, a date, an address on a blockchain, a URL, a path, an e-mail address and a file name.
_DATA = re.compile(
    r"[-+\d.,]+|\d{4}-\d\d-\d\d[\dT :.+Z-]*|0x[\da-fA-F]{40}|\w+://.*|arn:.*"
    rf"|{_PATH}|[\w.+-]+@[\w-]+\.[a-z.]+|[\w/ -]+\.[a-z]{{2,4}}"
)
_REFERENCE = r"\$(?:[A-Z_]+|\d|[{(].*)|\{[\w!:.{} ]*\}|%\(\w+\)s|%s|<[\w -]+>|!\w+ .*|[|>][-+]?|~|\[[\w ,]*\]"
_TICKER = re.compile("[A-Z]{2,5}")
_HASH_OR_UUID = re.compile(r"[\da-fA-F-]+")
UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_SESSION_COOKIE = re.compile(r"sess(?:ion)?_?(?:id)?$|sid$|[cx]srf|auth|token$|jwt|login|remember", re.IGNORECASE)


def judge(name: str, value: str, *, is_setting: bool = False) -> Verdict:
    """A setting is a variable or a header, where a name such as `X_TOKEN` seldom means anything but a credential."""
    kind = _kind_of(name)
    if kind is _Name.PLAIN:
        return Verdict.DOUBTFUL if is_a_known_key(value) else Verdict.DATA
    if _MASK.fullmatch(value):
        return Verdict.CREDENTIAL
    if _NOTHING.fullmatch(value) or (not is_setting and (_PROSE.fullmatch(value) or is_a_reference(value))):
        return Verdict.DATA
    if kind is _Name.CREDENTIAL:
        is_label = value == name.title()
        return Verdict.DATA if is_label or re.fullmatch(_PATH, value) else Verdict.CREDENTIAL
    if is_a_known_key(value) or _SCHEME.fullmatch(value):
        return Verdict.CREDENTIAL
    if _DATA.fullmatch(value) or _TICKER.fullmatch(value):
        return Verdict.DATA
    if kind in (_Name.PASSWORD, _Name.TOKEN):
        if is_setting or (kind is _Name.PASSWORD and _has_punctuation(value)):
            return Verdict.CREDENTIAL
        if kind is _Name.PASSWORD and len(value) < 16 and value.isalnum() and looks_chosen(value):
            return Verdict.CREDENTIAL
        return Verdict.DOUBTFUL if len(value) >= 12 and " " not in value else Verdict.DATA
    if kind is _Name.MENTION and "passw" in name.lower() and looks_chosen(value):
        return Verdict.CREDENTIAL if is_setting else Verdict.DOUBTFUL
    if not looks_random(value):
        return Verdict.DATA
    if kind is _Name.SIGNATURE or (kind is _Name.KEY and is_setting):
        return Verdict.CREDENTIAL
    return Verdict.DOUBTFUL


def judge_field(name: str, value: str) -> Verdict:
    """In a document, a signature is what the program checks, and a hash or a UUID under `key` names a record."""
    kind = _kind_of(name)
    names_a_record = UUID.fullmatch(value) or (name.lower() == "key" and _HASH_OR_UUID.fullmatch(value))
    return Verdict.DATA if kind is _Name.SIGNATURE or (kind is _Name.KEY and names_a_record) else judge(name, value)


def judge_cookie(name: str, value: str) -> Verdict:
    if _NOTHING.fullmatch(value) or value in ("0", "1"):
        return Verdict.DATA
    if _SESSION_COOKIE.search(name) or _kind_of(name) is _Name.CREDENTIAL:
        return Verdict.CREDENTIAL
    return (
        Verdict.DOUBTFUL
        if len(value) >= 16 and not re.fullmatch(r"[A-Z]?[a-z]+([\W_]\w[a-z]+)+", value)
        else Verdict.DATA
    )


def names_a_credential(name: str) -> bool:
    """Return whether a name leaves no doubt, as `x-api-key` does."""
    return _kind_of(name) is _Name.CREDENTIAL


def is_a_reference(value: str) -> bool:
    """Return whether the value only says where a credential comes from, as `${DB_PASSWORD}` does."""
    variable = re.fullmatch(r"\$(\w+)|([A-Z]+(?:_[A-Z]+)+)", value)
    return bool(variable and is_suggestive(variable[1] or variable[2])) or re.fullmatch(_REFERENCE, value) is not None


def is_suggestive(name: str) -> bool:
    """Return whether a name makes a credential of some values."""
    return _kind_of(name) is not _Name.PLAIN


def is_a_known_key(value: str) -> bool:
    """A prefix alone is not enough, since `hf_dataset_for_training` has one too."""
    return len(value) > 18 and re.fullmatch(KNOWN_KEY, value) is not None and looks_random(value)


def looks_random(value: str) -> bool:
    """Return whether a machine may have drawn the value: it is long, and is not made of words."""
    if len(value) < 16 or re.search(r"\s", value):
        return False
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", value)
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    is_mixed = any(not run.isalpha() and not run.isdigit() for run in runs)
    is_choppy = len(pieces) >= 8 and sum(map(len, pieces)) < 3 * len(pieces)
    return is_mixed or is_choppy or (len(pieces) == 1 and len(value) >= 24) or UUID.fullmatch(value) is not None


def looks_chosen(value: str) -> bool:
    """Return whether the value is like a password that a person chose: letters, with digits or punctuation."""
    has_digit = re.search(r"\d", value) is not None
    return (
        len(value) >= 6
        and " " not in value
        and value.lower() != value.upper()
        and (has_digit or _has_punctuation(value))
    )


def _has_punctuation(value: str) -> bool:
    return " " not in value and re.search(r"[!#$%&*+=?@^~]", value) is not None and value.lower() != value.upper()


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Name:
    words = re.findall("s3|b(?:ase)?64|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    while len(words) > 1 and words[-1] in _FILLERS:
        words.pop()
    if not words or name in ("PWD", "OLDPWD"):
        return _Name.PLAIN
    *earlier, last = words
    if words[-2:] == ["secret", "id"]:  # It is half of a sign-in at Vault, and a secret's name at AWS.
        return _Name.MENTION
    if last in _ATTRIBUTES:
        return _Name.PLAIN
    if earlier and earlier[0] in _QUESTIONS:
        return _Name.MENTION if any(map(_SECRET_WORD.fullmatch, words)) or last == "key" else _Name.PLAIN
    kind = _kind_of_last_word(earlier[-1] if earlier else "", last)
    if kind is None:
        has_key = any(word == "key" and before in _SECRET_KEYS for before, word in pairwise(words))
        return _Name.MENTION if has_key or any(map(_SECRET_WORD.fullmatch, earlier)) else _Name.PLAIN
    return kind


def _kind_of_last_word(before: str, last: str) -> _Name | None:
    if before in _SECRET_KEYS | _GRANTS_ACCESS and last in ("keys", "tokens"):
        last = last[:-1]
    compound = _COMPOUND.fullmatch(last)
    if compound and (
        compound[2] != "key" or compound[1] in _SECRET_KEYS | _LIKELY_KEYS
    ):  # apikey and accesstoken, but not monkey
        before, last = compound.groups()
    if last.endswith(("password", "passwords", "passwd", "passphrase")) or last == "passcode":
        return _Name.CREDENTIAL
    if (last == "token" and before in _GRANTS_ACCESS) or (last == "key" and before in _SECRET_KEYS):
        return _Name.CREDENTIAL
    if last == "secret":
        return _Name.CREDENTIAL if before in _SECRETS else _Name.PASSWORD
    if last == "key" and before in _LIKELY_KEYS:
        return _Name.TOKEN
    if before in _OTHER_KINDS and last in ("token", "key", "pass", "authorization", "auth"):
        return _Name.PLAIN
    if last in ("pass", "pwd", "pw"):
        return _Name.PASSWORD
    if last in ("token", "authorization", "bearer", "credential", "credentials", "jwt", "cookie", "cookies"):
        return _Name.TOKEN
    if last in ("key", "auth", "pat"):
        return _Name.KEY
    return _Name.SIGNATURE if last in ("sig", "signature", "appid", "assertion") else None
