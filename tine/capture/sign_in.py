"""Checks of a caller's credential. A service's run holds neither that nor the key, so it holds how each check ended.

A replay makes the check too. If it ends otherwise, the program gets the recorded ending, and the replay is not exact.
"""

import sys
from functools import partial
from operator import attrgetter
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames, lanes
from tine.engine.session import Session, current_recorded


def _as_recorded(session: Session, has_passed: bool) -> bool:
    checker = frames.caller("hmac", "secrets") or "the program"
    recorded = bool(session.read("credential check", lambda: int(has_passed), checker))
    if recorded != has_passed:
        session.uncompared(f"a check of a credential by {checker}, which was given its recorded result")
    return recorded


def _returning(original: Function) -> Function:
    def check(*arguments: Any, **options: Any) -> Any:
        session = current_recorded()
        if not (session and session.is_warm):
            return original(*arguments, **options)
        with lanes.suppress_capture():
            has_passed = bool(original(*arguments, **options))
        return _as_recorded(session, has_passed)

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


def _of_pyjwt(module: Any) -> list[Patch]:
    failures = attrgetter("InvalidSignatureError", "InvalidKeyError")(sys.modules["jwt.exceptions"])
    return [Patch(module.PyJWS, "_verify_signature", partial(_raising, failures, None))]


def _of_argon2(module: Any) -> list[Patch]:
    failures = (module.exceptions.VerifyMismatchError,)
    return [Patch(module.PasswordHasher, "verify", partial(_raising, failures, True))]


def _function(name: str, module: Any) -> list[Patch]:
    return [Patch(module, name, _returning)]


BOUNDARIES = [
    Boundary("sign-in", "hmac", partial(_function, "compare_digest")),
    Boundary("sign-in", "bcrypt", partial(_function, "checkpw")),
    Boundary("sign-in", "jose.jws", partial(_function, "_sig_matches_keys")),
    Boundary("sign-in", "jwt.api_jws", _of_pyjwt),
    Boundary("sign-in", "argon2", _of_argon2),
]
