"""How a recorded program is run again."""

import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from tine.engine.builder import RunBuilder
from tine.engine.plan import Plan
from tine.errors import RefusedError
from tine.objects.model import Checkout, Manifest
from tine.runtime import environment
from tine.runtime.code.checkout import checkout_of
from tine.runtime.launcher import Launch, Stream, run_to_end
from tine.runtime.planting import check_command
from tine.runtime.templates.pool import Templates
from tine.runtime.templates.template import NoCopyError
from tine.store.journal import JournalFile
from tine.store.source import ObjectSource


class CodeError(RefusedError):
    """The code that was asked for cannot be had."""


class Program(ABC):
    """Something that can be executed against a recorded run."""

    folder: Path
    is_launched = True  # It has a process of its own, and runs its own code between its steps.
    commit = ""  # Its code is taken from this commit, and not from the working tree.

    @property
    def working_folder(self) -> Path:
        """The user's own folder. `folder` may be a copy."""
        return self.folder

    def refusal(self, name: str) -> RefusedError | None:
        return None

    def checkout(self) -> Checkout | None:
        """Return what a new run is to note of its code."""
        return None

    def prepared(self, plan: Plan) -> AbstractContextManager[None]:
        """Provide the program's files, until what came of executing it has been explained."""
        return nullcontext()

    @abstractmethod
    def execute(self, plan: Plan, journal: JournalFile, output: Stream) -> RunBuilder: ...

    def execute_in_copy(self, plan: Plan, journal: JournalFile, templates: Templates) -> RunBuilder:
        """Execute it quietly in a copy of a process that has run the common part, or raise `NoCopyError`."""
        raise NoCopyError("it runs behind the proxy")


class PythonProgram(Program):
    """A Python command, which runs in a new process with an engine planted in it."""

    def __init__(
        self, source: ObjectSource, manifest: Manifest, project: Path, command: Sequence[str] | None, trusted: bool
    ) -> None:
        if command is not None:
            check_command(command)
        self._source, self._manifest, self._command, self._trusted = source, manifest, command, trusted
        self.folder = Path.cwd() if command else environment.working_folder(manifest, project)
        self._installed_in, self._variables = self.folder, dict(os.environ)

    @property
    def working_folder(self) -> Path:
        return self._installed_in

    def checkout(self) -> Checkout | None:
        return checkout_of(self.folder)

    def move(self, folder: Path, variables: dict[str, str]) -> None:
        """Run in another folder, with these variables in place of ours, and with the same interpreter."""
        self.folder, self._variables = folder, variables

    def refusal(self, name: str) -> RefusedError | None:
        if not self._manifest.launch and self._manifest.begins.startswith("agent"):
            hint = "use agent.bind(run) in Python, or make the Agent a global of its module"
            return RefusedError(f"{name} is of an Agent that no command can find", hint)
        if self._manifest.begins == "test":
            return RefusedError(f"{name} is the recording of a test", "run the test with pytest")
        if not self._manifest.launch:
            hint = "`tine verify` checks its bytes, and `tine show` reads it"
            return RefusedError(f"{name} has no Python program to replay: nothing was captured", hint)
        if not (self._trusted or self._command):
            hint = "pass --trust to run that, or give your own command after --"
            return RefusedError(
                f"{name} was not recorded here, and would run: {shlex.join(self._manifest.launch)}", hint
            )
        return None

    def execute(self, plan: Plan, journal: JournalFile, output: Stream) -> RunBuilder:
        manifest, command = self._manifest, self._words()
        quiet = subprocess.DEVNULL if output == subprocess.DEVNULL else None
        environ = environment.restored_environ(manifest, self._variables)
        with self._input(plan) as stdin:
            launch = Launch(command, self.folder, environ, manifest.hash_seed, stdin=stdin, stdout=output, stderr=quiet)
            builder = run_to_end(plan, launch, journal)
        if builder.enforcement is None and not builder.stopped:
            message = f"{os.path.basename(command[0])} started no Python program, so nothing was replayed"
            raise RefusedError(message, "give a command that runs the agent with Python")
        return builder

    def execute_in_copy(self, plan: Plan, journal: JournalFile, templates: Templates) -> RunBuilder:
        if self.folder != self._installed_in:
            raise NoCopyError("it runs in a copy of the project")
        environ, quiet = environment.restored_environ(self._manifest, self._variables), subprocess.DEVNULL
        launch = Launch(self._words(), self.folder, environ, self._manifest.hash_seed, stdout=quiet, stderr=quiet)
        return templates.execute(plan, launch, self._source, journal)

    def _words(self) -> list[str]:
        program, *arguments = self._command or environment.recorded_command(self._manifest, self._installed_in)
        is_moved = self.folder != self._installed_in and os.sep in program
        return [str(self._installed_in / program) if is_moved else program, *arguments]

    @contextmanager
    def _input(self, plan: Plan) -> Iterator[Stream]:
        """Give the recorded input. A resumed program that had not read to its end then gets ours."""
        path = Path(plan.scratch, "stdin")
        path.write_bytes(self._source.blob(self._manifest.stdin))
        if plan.mode != "resume" or self._manifest.stdin_ended:
            with path.open("rb") as file:
                yield file
        elif not self._manifest.stdin:
            yield None
        else:
            with subprocess.Popen(["cat", path, "-"], stdout=subprocess.PIPE) as both:
                try:
                    yield both.stdout
                finally:
                    both.kill()
