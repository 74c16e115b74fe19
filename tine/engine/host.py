"""The environment of this process, and which of its variables belong to the host and not to a run."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# These set up the machine, the interpreter and the loader. A recording must not choose what code is loaded, or whom
# TLS trusts, so they are never restored.
_HOST = re.compile(
    r"(PYTHON|LD_|DYLD_|SSL_|OPENSSL_|XDG_|LC_|UV_|PIP_|CONDA|PYENV|TINE_|COV_|PYTEST|BASH_|PERL|RUBY|JAVA|_).*"
    r"|.*(_PROXY|_CA_BUNDLE)|PATH|HOME|PWD|OLDPWD|SHELL|ENV_FILE|IFS|TMPDIR|TMP|TEMP|TZ|LANG|LANGUAGE|VIRTUAL_ENV"
    r"|GIT_(SSH|EXEC|DIR|CONFIG|ASKPASS|SSL).*|NODE_(OPTIONS|PATH|EXTRA_CA_CERTS)|COVERAGE_(PROCESS_START|RCFILE|FILE)"
    r"|SSLKEYLOGFILE|GCONV_PATH|GLIBC_TUNABLES|LOCPATH|HOSTALIASES|NETRC|BROWSER|EDITOR|VISUAL|PAGER",
    re.IGNORECASE,
)


def environment() -> Mapping[str, str]:
    """Return the variables as they are now. A service asks for each request, and decoding them is slow."""
    return _decoded(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _decoded(variables: tuple[tuple[Any, Any], ...]) -> Mapping[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables}


@lru_cache(maxsize=1024)
def is_restorable(name: str) -> bool:
    return bool(name) and "=" not in name and not _HOST.fullmatch(name)
