"""Runs a program on other code than that of the working tree: the recorded code, or that of a commit."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import to_builtins

from tine import git
from tine.engine import frames
from tine.engine.builder import RunBuilder
from tine.engine.events import Stopped
from tine.engine.files.base import is_within
from tine.engine.plan import Plan
from tine.errors import InputError, RefusedError
from tine.objects.codec import escape_surrogates, unescape_surrogates
from tine.objects.model import KEPT, Checkout, Layout, RunRecord
from tine.runtime.code import packages
from tine.runtime.code.checkout import is_dotenv, is_installed_script, used_files
from tine.runtime.code.tree import Tree, hash_of
from tine.runtime.launcher import Stream, scratch_folder
from tine.runtime.program import CodeError, PythonProgram
from tine.store.journal import JournalFile
from tine.store.source import ObjectSource

RECORDED = "recorded"


class EarlierProgram(PythonProgram):
    """A recorded file counts only if it has the recorded hash, or is the run's own scrubbed copy, which a note says."""

    def __init__(
        self,
        source: ObjectSource,
        run: RunRecord,
        project: Path,
        command: Sequence[str] | None,
        trusted: bool,
        code: str,
    ) -> None:
        super().__init__(source, run.manifest, project, command, trusted)
        self._run, self._is_recorded = run, code == RECORDED
        self._layout, checkout = run.manifest.layout or Layout(), run.manifest.checkout
        here = self.working_folder
        self._top = git.top(here) or here
        self._within = checkout.folder if checkout else escape_surrogates(os.path.relpath(here, self._top))
        if self._is_recorded:
            self.commit = git.commit(here, checkout.commit) if checkout and git.is_id(checkout.commit) else ""
        elif commit := git.commit(here, code):
            self.commit = commit
        else:
            hint = f"give `{RECORDED}`, or a commit, branch or tag of the git repository that holds {here}"
            raise InputError(f"git knows no commit {code[:80]!r}", hint)
        self._notes: list[str] = []
        self._scrubbed: list[str] = []
        self._differing: list[str] = []  # These packages are not as they were.

    def refusal(self, name: str) -> RefusedError | None:
        if self._is_recorded and self._manifest.launch and not self._trusted:  # A command is no consent to this.
            message = f"{name} was not recorded here, and would run the code that it holds or names"
            return RefusedError(message, "pass --trust to allow that; `tine audit` lists the files")
        return super().refusal(name)

    def checkout(self) -> Checkout | None:
        return self._manifest.checkout if self._is_recorded else Checkout(self.commit, False, self._within)

    @contextmanager
    def prepared(self, plan: Plan) -> Iterator[None]:
        with scratch_folder() as root:
            self._notes, self._scrubbed = [], []
            try:
                self._tree = tree = Tree(root, self._layout, self._within)
                tree.fill_from(self.working_folder, self.commit)
                tree.folder.mkdir(parents=True, exist_ok=True)
                (self._add_recorded_files if self._is_recorded else self._add_untracked_files)()
                imports = [str(tree.place(name)) for name in self._layout.imports]
            except OSError as error:
                raise CodeError(f"the code cannot be put in a scratch folder: {error}", "check TMPDIR") from None
            except RefusedError as error:
                raise CodeError(error.message, error.hint) from None
            if self._scrubbed and plan.allow_effects:
                message = f"{_listed(self._scrubbed)} was scrubbed, so a real effect could be sent a placeholder"
                raise CodeError(message, "leave out --allow-effects, or give a commit as --code")
            # The project may be installed for editing, which leads an import to the working tree.
            imports += map(self._moved, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
            self.move(tree.folder, dict(os.environ, PWD=str(tree.folder), PYTHONPATH=os.pathsep.join(imports)))
            yield

    def execute(self, plan: Plan, journal: JournalFile, output: Stream) -> RunBuilder:
        builder = super().execute(plan, journal, output)
        ran, read = builder.manifest.code, builder.manifest.files
        builder.amend({"code": self._unmoved(ran), "files": self._unmoved(read)})
        builder.amend({"folder": self._manifest.folder, "layout": to_builtins(self._manifest.layout)})
        builder.amend({} if self._command else {"launch": self._manifest.launch, "command": self._manifest.command})
        if foreign := [name for name, hash_ in ran.items() if self._is_foreign(name, hash_)]:
            reason = f"the program loaded {_listed(foreign)} as it is today, and not from the code that was asked for"
            builder.stopped = Stopped("refused", reason, hint="have it find its modules by relative paths")
        builder.notes += [*self._notes, *self._doubts(builder)]
        if plan.allow_effects:
            builder.notes.append("an allowed write to one of the project's files went to the scratch folder")
        return builder

    def _words(self) -> list[str]:
        words = super()._words()
        first = os.path.normpath((self._command or self._manifest.launch)[0])
        name = frames.relative(first, unescape_surrogates(self._layout.folder))
        if name in self._manifest.code and not is_installed_script(name):  # The script names its own interpreter.
            words[0] = str(self._tree.place(name))
            with suppress(OSError):
                os.chmod(words[0], 0o755)
        elif not (self._command or shutil.which(words[0])):  # The project's own command is not installed here.
            for script, id_ in self._run.kept_code.items():
                if self._is_recorded and is_installed_script(script) and script.endswith(f"/{os.path.basename(first)}"):
                    self._tree.write(self._tree.place(script), self._source.blob(id_))
                    words[:1] = sys.executable, str(self._tree.place(script))
                    break
            else:
                raise CodeError(f"the command {first} is not installed", packages.remedy(self._manifest))
        differing = packages.differences(self._manifest, words[0])
        is_python = os.path.basename(words[0]).startswith("python") and not self._command
        if is_python and len(ours := packages.differences(self._manifest, sys.executable)) < len(differing):
            words[0], differing = sys.executable, ours  # The user has built a matching environment.
        self._differing = differing
        return [words[0], *map(self._moved, words[1:])]

    def _add_recorded_files(self) -> None:
        tree, missing = self._tree, []
        origins: dict[str, list[str]] = {"git": [], "the run": [], "the working tree": []}
        for name, hash_ in used_files(self._manifest).items():
            place, today, kept = tree.place(name), self._today(name), self._run.links.get(KEPT + name)
            if not (kept or name in self._manifest.code or self._is_of_project(place)):
                continue
            if is_dotenv(name):  # The run has its variables, and a rerun needs today's keys.
                if os.path.isfile(today):
                    tree.copy(today, place)
            elif hash_of(place) == hash_:
                origins["git"].append(name)
            elif kept != hash_ and hash_of(today) == hash_:
                tree.copy(today, place)
                origins["the working tree"].append(name)
            elif kept:
                tree.write(place, self._source.blob(kept))
                origins["the run"].append(name)
                self._scrubbed += [name] * (kept != hash_)
            elif name not in self._manifest.carried:
                missing.append(name)
        if missing:
            raise self._lacks(missing)
        commit = f"commit {self.commit[:12]}"
        counts = (
            f"{len(names)} from {commit if where == 'git' else where}" for where, names in origins.items() if names
        )
        self._notes.append(f"ran on the recorded files: {', '.join(counts) or 'it has none'}")
        if unchanged := origins["the working tree"]:
            self._notes.append(f"git cannot give {_listed(unchanged)}, which the working tree still has unchanged")
        if self._scrubbed:
            self._notes.append(f"ran with placeholders for what was scrubbed from {_listed(self._scrubbed)}")

    def _lacks(self, names: Sequence[str]) -> RefusedError:
        checkout, hint = self._manifest.checkout, "record with --keep-code, which stores these files"
        if not checkout:
            why = "the run names no commit"
        elif not self.commit:
            why = f"commit {checkout.commit[:12]} is not here"
            hint = "fetch that commit, and replay in the repository"
        else:
            why = "the tree was dirty" if checkout.dirty else f"commit {self.commit[:12]} has no such version"
            hint = f"`--code {self.commit[:12]}` runs the commit as it is; next time, {hint}"
        return RefusedError(f"git cannot give the recorded {_listed(names)}: {why}, and the run keeps no copy", hint)

    def _add_untracked_files(self) -> None:
        """No commit has the data and the settings that git ignores."""
        names = [name for name in used_files(self._manifest) if name not in self._manifest.code]
        tracked = {str(self._top / entry.path) for entry in git.entries(self._top, git.commit(self._top))}
        taken = []
        for name in names:
            place, today = self._tree.place(name), self._today(name)
            if self._is_of_project(place) and not (place.exists() or today in tracked) and os.path.isfile(today):
                self._tree.copy(today, place)
                taken.append(name)
        self._notes.append(f"ran on the code of commit {self.commit[:12]}")
        if taken:
            self._notes.append(f"git does not track {_listed(taken)}, so that came from the working tree")

    def _is_foreign(self, name: str, hash_: str) -> bool:
        """Return whether a module came from outside the scratch folder, and is not known to be the right one."""
        path = frames.absolute(name, str(self.folder))
        if is_within(path, self._tree.root) or is_installed_script(name):
            return False
        return hash_ not in self._manifest.code.values() if self._is_recorded else is_within(path, str(self._top))

    def _doubts(self, builder: RunBuilder) -> Iterator[str]:
        then, now = self._manifest, builder.manifest
        if self._is_recorded:
            if new := [name for name in now.code if name not in then.code and not is_installed_script(name)]:
                yield f"the recording did not load {_listed(new)}, so that is not known to be as it was"
            explained = {*self._scrubbed, *then.before}
            differing = (name for name, hash_ in now.files.items() if then.files.get(name, hash_) != hash_)
            if changed := [name for name in differing if not (name in explained or is_dotenv(name))]:
                yield f"read as it is today, which is not as it was recorded: {_listed(changed)}"
        python = [f"Python {then.python} → {now.python}"] if now.python and now.python != then.python else []
        if self._differing or python:
            yield f"not as recorded: {', '.join([*python, *self._differing])}"
            yield packages.remedy(then)

    def _is_of_project(self, place: Path) -> bool:
        return any(map(place.is_relative_to, [self._tree.top, *map(self._tree.place, self._layout.imports)]))

    def _today(self, name: str) -> str:
        """Return where the working tree has a file. It may have moved since."""
        return os.path.normpath(self.working_folder / os.path.relpath(self._tree.place(name), self._tree.folder))

    def _moved(self, word: str) -> str:
        """Point a whole path in the project, as it was or as it is today, at the scratch folder, if that has it."""
        if not os.path.isabs(word) or is_installed_script(word):
            return word
        path, tree = os.path.normpath(word), self._tree
        places = [tree.root + path]
        if is_within(path, str(self._top)):
            places.append(os.path.normpath(tree.folder / os.path.relpath(path, self.working_folder)))
        return next((place for place in places if self._is_of_project(Path(place)) and os.path.exists(place)), word)

    def _unmoved(self, hashes: dict[str, str]) -> dict[str, str]:
        """Give files the names that the recording has for them."""
        known = {str(self._tree.place(name)): name for name in used_files(self._manifest)}
        return {known.get(name, name): hash_ for name, hash_ in hashes.items()}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(sorted(names))
