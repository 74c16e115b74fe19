"""The handles that users hold. The library prints nothing, and reads only the settings of privacy."""

from tine.api.experiments import Experiment
from tine.api.repo import Repo, open
from tine.api.results import Replay, RerunError
from tine.api.run import Diff, Run, diff
from tine.api.step import Step
from tine.signing.verify import Verification

__all__ = ["Diff", "Experiment", "Replay", "Repo", "RerunError", "Run", "Step", "Verification", "diff", "open"]
