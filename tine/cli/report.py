"""The modules of `tine.report`, each imported when a command first uses it, so that `tine --help` loads none."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tine.report import actions as actions
    from tine.report import audit as audit
    from tine.report import documents as documents
    from tine.report import experiment_files as experiment_files
    from tine.report import experiments as experiments
    from tine.report import kept_experiments as kept_experiments
    from tine.report import pages as pages
    from tine.report import runs as runs
    from tine.report import text as text
    from tine.report import transfers as transfers
    from tine.report import verdicts as verdicts
    from tine.report import verification as verification
else:

    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module(f"tine.report.{name}")
