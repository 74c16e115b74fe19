"""Git for AI agent runs: record, replay, fork, rerun and diff.

This file names the whole public API. It loads on first use, so that `import tine` costs nothing, unless the program
records its requests.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from tine import start_up
from tine.errors import AgentError, InputError, IntegrityError, Paused, RefusedError, StoreError, TineError
from tine.version import __version__

if TYPE_CHECKING:
    from tine.actions.approvals import Approval
    from tine.actions.governance import Actions
    from tine.api import Diff, Experiment, Replay, Repo, RerunError, Run, Step, Verification, diff, open
    from tine.api.agent import Agent, AgentResult
    from tine.api.interop import Import
    from tine.api.production import ASGIMiddleware, WSGIMiddleware, entry, record
    from tine.api.setting_up import init
    from tine.assistant.server import mcp
    from tine.capture.tools import identify, outcome, retrieval, state, tool
    from tine.engine.values import register
    from tine.experiments.acceptance import accept
    from tine.experiments.blame import blame
    from tine.experiments.datasets import dataset
    from tine.experiments.eval import ab, evaluate
    from tine.experiments.fuzz import fuzz
    from tine.experiments.gate import gate, promote
    from tine.experiments.matrix import matrix
    from tine.experiments.monitor import monitor
    from tine.experiments.scheduler import estimate, warm
    from tine.experiments.scoring import Assertion, Judge
    from tine.privacy.redaction import redact
    from tine.report.keeping import keep
    from tine.report.textconv import textconv
    from tine.report.viewer.standalone import html
    from tine.signing.keys import PrivateKey, keygen
    from tine.web.server import asgi_app, serve
    from tine.web.viewer.ui import ui

__all__ = [
    "ASGIMiddleware",
    "Actions",
    "Agent",
    "AgentError",
    "AgentResult",
    "Approval",
    "Assertion",
    "Diff",
    "Experiment",
    "Import",
    "InputError",
    "IntegrityError",
    "Judge",
    "Paused",
    "PrivateKey",
    "RefusedError",
    "Replay",
    "Repo",
    "RerunError",
    "Run",
    "Step",
    "StoreError",
    "TineError",
    "Verification",
    "WSGIMiddleware",
    "__version__",
    "ab",
    "accept",
    "asgi_app",
    "blame",
    "dataset",
    "diff",
    "entry",
    "estimate",
    "evaluate",
    "fuzz",
    "gate",
    "html",
    "identify",
    "init",
    "keep",
    "keygen",
    "matrix",
    "mcp",
    "monitor",
    "open",
    "outcome",
    "promote",
    "record",
    "redact",
    "register",
    "retrieval",
    "serve",
    "state",
    "textconv",
    "tool",
    "ui",
    "warm",
]


_HOMES = {
    **dict.fromkeys(("Agent", "AgentResult"), "tine.api.agent"),
    **dict.fromkeys(("ASGIMiddleware", "WSGIMiddleware", "entry", "record"), "tine.api.production"),
    **dict.fromkeys(("identify", "outcome", "retrieval", "state", "tool"), "tine.capture.tools"),
    **dict.fromkeys(("PrivateKey", "keygen"), "tine.signing.keys"),
    "Actions": "tine.actions.governance",
    "Approval": "tine.actions.approvals",
    "Import": "tine.api.interop",
    "accept": "tine.experiments.acceptance",
    **dict.fromkeys(("gate", "promote"), "tine.experiments.gate"),
    **dict.fromkeys(("ab", "evaluate"), "tine.experiments.eval"),
    "dataset": "tine.experiments.datasets",
    "fuzz": "tine.experiments.fuzz",
    "matrix": "tine.experiments.matrix",
    "blame": "tine.experiments.blame",
    "monitor": "tine.experiments.monitor",
    **dict.fromkeys(("estimate", "warm"), "tine.experiments.scheduler"),
    **dict.fromkeys(("Assertion", "Judge"), "tine.experiments.scoring"),
    **dict.fromkeys(("asgi_app", "serve"), "tine.web.server"),
    "redact": "tine.privacy.redaction",
    "ui": "tine.web.viewer.ui",
    "mcp": "tine.assistant.server",
    "init": "tine.api.setting_up",
    "textconv": "tine.report.textconv",
    "keep": "tine.report.keeping",
    "html": "tine.report.viewer.standalone",
    "register": "tine.engine.values",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tine' has no attribute {name!r}")
    if sys.platform == "win32":
        refusal = _refusing(InputError("tine does not run on Windows", "use WSL"))
        return getattr(import_module("tine.inert"), name, refusal)
    if name.endswith("Middleware"):  # Another module may have been the first to import tine.
        _watch_start_up()
    try:
        value = globals()[name] = getattr(import_module(_HOMES.get(name, "tine.api")), name)
    except InputError as missing_extra:
        return _refusing(missing_extra)
    return value


def _refusing(error: InputError) -> object:
    """Put the error off until the function is called, because tools read every name of every module."""

    def refuse(*arguments: object, **options: object) -> None:
        raise error

    return refuse


def __dir__() -> list[str]:
    # freezegun reads each name as it starts. That would load all of tine, and with a frozen clock in its modules.
    if sys._getframe(1).f_globals.get("__name__") == "freezegun.api":
        return [name for name in __all__ if name in globals()]
    return __all__


def _watch_start_up() -> None:
    if sys.platform != "win32" and (found := start_up.recording_module()):
        import_module("tine.runtime.warm").process().watch_start_up(found[0], until_imported=found[1])


_watch_start_up()
