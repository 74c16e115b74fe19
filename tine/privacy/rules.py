"""Chooses how a run is scrubbed, by the rules that it names."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from tine.objects.model import FIRST_RULES
from tine.privacy.credentials import Credentials


def credentials_under(rules: int, environ: Mapping[str, str], secret_variables: Iterable[str] = ()) -> Credentials:
    return _learned(rules, tuple(environ.items()), tuple(secret_variables)).copy()


@lru_cache(maxsize=4)
def _learned(rules: int, variables: tuple[tuple[str, str], ...], secret_variables: tuple[str, ...]) -> Credentials:
    """A service begins a run for each request, and searching its variables would be a fifth of that."""
    if rules == FIRST_RULES:
        from tine.privacy.first_rules import FirstCredentials  # It compiles patterns that no other run needs.

        return FirstCredentials(dict(variables), secret_variables)
    return Credentials(dict(variables), secret_variables)
