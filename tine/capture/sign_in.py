"""Checks of a caller's credential. A service's run holds neither that nor the key, so it holds how each check ended.

A replay makes the check too. If it ends otherwise for want of a credential, the program gets the recorded ending, and
the replay is not exact.
"""

import re
import sys
from functools import partial
from operator import attrgetter
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames, lanes
from tine.engine.session import Session, current_recorded
from tine.privacy.credentials import PLACEHOLDER

_DIGEST_LENGTH = 16  # Nothing shorter is taken to be computed from a credential.
_TOKEN_LENGTH = 40  # A shorter random word may be an id, which is data.


def _as_recorded(session: Session, has_passed: bool, compared: tuple[Any, ...] = ()) -> bool:
    library = frames.caller("hmac", "secrets")
    checker = library or "the program"
    recorded = bool(session.read("credential check", lambda: int(has_passed), checker))
    if recorded == has_passed or (compared and not library and _is_conclusive(session, has_passed, compared)):
        return has_passed
    session.uncompared(f"a check of a credential by {checker}, which was given its recorded result")
    return recorded


def _is_conclusive(session: Session, has_passed: bool, compared: tuple[Any, ...]) -> bool:
    """Return whether the program's own comparison had all that it needs, so that its result is the code's doing."""
    texts = [value if isinstance(value, str) else bytes(value).decode("latin-1") for value in compared]
    if any(re.search(rf"{PLACEHOLDER}(?!-[a-p]{{8}})", text) for text in texts):
        return False
    if PLACEHOLDER in "".join(texts):  # It has the hash of a token, and is equal to no other.
        return has_passed
    return all(len(text) < _DIGEST_LENGTH or session.credentials.known.in_text(text) != text for text in texts)


def _returning(original: Function, *, compares: bool) -> Function:
    def check(*arguments: Any, **options: Any) -> Any:
        session = current_recorded()
        if not (session and session.is_warm):
            return original(*arguments, **options)
        with lanes.suppress_capture():
            has_passed = bool(original(*arguments, **options))
        return _as_recorded(session, has_passed, arguments if compares else ())

    return check


def _raising(failures: tuple[type[Exception], ...], success: object, original: Function) -> Function:
    def check(*arguments: Any, **options: Any) -> Any:
        session = current_recorded()
        if not (session and session.is_warm):
            return original(*arguments, **options)
        failure = None
        try:
            with lanes.suppress_capture():
                original(*arguments, **options)
        except failures as error:
            failure = error
        if not _as_recorded(session, failure is None):
            raise failure or failures[0]("Signature verification failed")
        return success

    return check


def _issuing(shortest: int, original: Function) -> Function:
    """A new session's token is mostly saved before it is sent as a cookie, which would be too late to hide it."""

    def issue(*arguments: Any, **options: Any) -> Any:
        token, session = original(*arguments, **options), current_recorded()
        if session and session.is_warm and len(token) >= shortest:
            with session.locked():
                session.credentials.hide(token)
        return token

    return issue


def _issuers(shortest: int, names: tuple[str, ...], module: Any) -> list[Patch]:
    return [Patch(module, name, partial(_issuing, shortest)) for name in names]


def _of_pyjwt(module: Any) -> list[Patch]:
    failures = attrgetter("InvalidSignatureError", "InvalidKeyError")(sys.modules["jwt.exceptions"])
    return [Patch(module.PyJWS, "_verify_signature", partial(_raising, failures, None))]


def _of_argon2(module: Any) -> list[Patch]:
    failures = (module.exceptions.VerifyMismatchError,)
    return [Patch(module.PasswordHasher, "verify", partial(_raising, failures, True))]


def _function(name: str, module: Any) -> list[Patch]:
    return [Patch(module, name, partial(_returning, compares=name == "compare_digest"))]


BOUNDARIES = [
    Boundary("sign-in", "hmac", partial(_function, "compare_digest")),
    Boundary("sign-in", "bcrypt", partial(_function, "checkpw")),
    Boundary("sign-in", "jose.jws", partial(_function, "_sig_matches_keys")),
    Boundary("sign-in", "jwt.api_jws", _of_pyjwt),
    Boundary("sign-in", "argon2", _of_argon2),
    Boundary("sign-in", "secrets", partial(_issuers, _TOKEN_LENGTH, ("token_urlsafe", "token_hex"))),
    Boundary("sign-in", "django.contrib.sessions.backends.base", partial(_issuers, 0, ("get_random_string",))),
]
