"""A harness runs for real when it is recorded, and afterwards in a confined copy of its folder as it was."""

import os
import shlex
import shutil
import stat
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import gettempdir

from msgspec.structs import replace

from tine import sandbox
from tine.engine.builder import RunBuilder
from tine.engine.engine import Engine
from tine.engine.events import Loosened
from tine.engine.files.base import SMALL_FILE_BYTES
from tine.engine.host import is_restorable
from tine.engine.plan import Plan
from tine.engine.surroundings import COMMIT, FOLDER, HOME, TEMPORARY
from tine.errors import RefusedError
from tine.objects.codec import escape_surrogates, unescape_surrogates
from tine.objects.ids import blob_id
from tine.objects.model import FIRST_RULES, Harness, Manifest
from tine.runtime import environment, launcher
from tine.runtime.check import of_any_machine
from tine.runtime.harness import checkout, nesting
from tine.runtime.harness.authority import Authority
from tine.runtime.harness.code import SOURCE, own_code
from tine.runtime.harness.execution import Execution
from tine.runtime.harness.folder import Listing, is_in_ci, lay_out, lend_ignored, listing, outer_rules, place_in
from tine.runtime.harness.home import STATE, changed_state, copy_state, make_home, users_entries
from tine.runtime.harness.proxy import Proxy
from tine.runtime.harness.translation import Translation, of_the_machine
from tine.runtime.harness.watch import Watch
from tine.runtime.launcher import Stream
from tine.runtime.program import Program
from tine.store.journal import JournalFile
from tine.store.source import ObjectSource

_FOLDERS_OF_STATE = ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
_EMPTIED = {"XDG_CACHE_HOME": ".cache", "XDG_STATE_HOME": ".local/state"}
_MAX_GIVEN_BYTES = 256 << 10


def record(plan: Plan, journal: JournalFile, command: Sequence[str], harness: Harness, output: Stream) -> RunBuilder:
    folder = Path.cwd()
    scan = partial(listing, folder, outer_rules(folder))
    with launcher.scratch_folder() as scratch, Proxy(os.environ, Authority(Path(scratch))) as proxy:
        run, before = Execution(plan, journal, proxy, folder), scan()
        run.engine.on_close.append(partial(_note_state, run.engine, os.stat(scratch).st_mtime))
        run.engine.surroundings.use(HOME)
        for kind, value in of_the_machine(folder).items():
            run.engine.recorder.describe("surroundings", kind, value)
        files = {escape_surrogates(name): _keep(run.engine, folder / name) for name in sorted(before.files)}
        executable = sorted(map(escape_surrogates, before.executable))
        links = {escape_surrogates(name): escape_surrogates(target) for name, target in before.links.items()}
        harness = replace(
            harness, folder=escape_surrogates(str(folder)), files=files, executable=executable, links=links
        )
        run.describe(command, os.environ, harness, "")
        launch = launcher.Launch(command, folder, os.environ, None, stdin=0 if _is_piped() else None, stdout=output)
        return run.execute(launch, before, scan)


class HarnessProgram(Program):
    def __init__(
        self, source: ObjectSource, manifest: Manifest, command: Sequence[str] | None, as_in_ci: bool = False
    ) -> None:
        """With `as_in_ci` it gets none of the user's variables, home folder or ignored files."""
        self._as_in_ci = as_in_ci
        prompt = manifest.harness and manifest.harness.prompt
        self._command = command and [word.replace("{prompt}", prompt) if prompt else word for word in command]
        self._source, self._manifest = source, manifest
        self.folder = Path.cwd()

    def refusal(self, name: str) -> RefusedError | None:
        if self._command:
            return None
        hint = f"give the harness yourself: --harness NAME, or -- {shlex.join(self._manifest.command)}"
        return RefusedError(f"{name} is a harness run, and the harness's own tools would really run again", hint)

    def execute(self, plan: Plan, journal: JournalFile, output: Stream) -> RunBuilder:
        harness, scratch = self._manifest.harness, Path(plan.scratch).resolve()
        assert harness and self._command
        copy, rules = scratch / "work" / (self.folder.name or "root"), outer_rules(self.folder)
        command = [word.replace(f"{self.folder}/", f"{copy}/") for word in self._command]
        variables = of_any_machine(os.environ) if self._as_in_ci else os.environ
        environ = environment.restored_environ(self._manifest, variables) | {"PWD": str(copy)}
        # The first rules recorded only the providers' traffic, and left the home folder where it was.
        is_whole = self._manifest.rules != FIRST_RULES
        with Proxy(environ, Authority(scratch) if is_whole else None) as proxy:
            run, level = Execution(plan, journal, proxy, copy), sandbox.level_with_port()
            lay_out(self._source, harness, copy)
            harness = self._take_from_today(run.engine, harness, listing(self.folder, rules), copy)
            run.describe(self._command, environ, replace(harness, volatile=plan.volatile), level)
            for name in self._state():  # A rerun's own replay needs a copy of it too.
                run.engine.recorder.describe("housekeeping", STATE, f"~/{name}")
            run.translation.add_folder(FOLDER, str(copy), unescape_surrogates(harness.folder))
            environ = environ | self._scratch_folders(run.translation, scratch, environ, is_whole)
            home, before = scratch / "home", listing(copy, rules)
            run.engine.on_close.append(partial(_note_new_files, run.engine, home, users_entries(home)))
            self._map_the_machine(run, copy, self._given(harness, copy, environ))
            nests = level == "kernel" and self._nests(run.engine, scratch)
            watch = Watch(proxy.server_port, scratch, nests) if level == "kernel" else None
            confine = partial(_confine, scratch, proxy.server_port, watch, nests)
            (scratch / "stdin").write_bytes(self._source.blob(self._manifest.stdin))
            with (scratch / "stdin").open("rb") as stdin:
                quiet = subprocess.DEVNULL if output == subprocess.DEVNULL else None
                launch = launcher.Launch(
                    command, copy, environ, None, stdin=stdin.fileno(), stdout=output, stderr=quiet
                )
                scan = partial(listing, copy, rules)
                return run.execute(launch, before, scan, confine if "kernel" in level else None, watch)

    def _nests(self, engine: Engine, scratch: Path) -> bool:
        """Return whether the harness will start a sandbox of its own, as it told the model."""
        requests = (self._source.blob(step.input) for step in engine.playback.steps if step.kind == "model")
        if not any(map(nesting.has_own_sandbox, islice(requests, 3))):
            return False
        if not nesting.is_possible(scratch):
            hint = "allow user namespaces, or record it with --sandbox danger-full-access"
            raise RefusedError("the harness has a sandbox of its own, and this machine allows no mount for it", hint)
        engine.recorder.note("the harness has a sandbox of its own, so read-only mounts guard the real files")
        return True

    def _state(self) -> list[str]:
        return [name.removeprefix("~/") for name, why in self._manifest.housekeeping.items() if why == STATE]

    def _recorded(self, kind: str) -> list[str]:
        return [unescape_surrogates(value) for value, found in self._manifest.surroundings.items() if found == kind]

    def _scratch_folders(
        self, translation: Translation, scratch: Path, environ: Mapping[str, str], with_home: bool
    ) -> dict[str, str]:
        """Make the folders that the harness may write to besides its own, and return the variables that name them."""
        real_home = Path(os.path.abspath(Path.home()))
        homes = self._recorded(HOME) or [str(real_home)]
        made = {name: scratch / name for name in ("TMPDIR", *_EMPTIED)}
        for folder in made.values():
            folder.mkdir()
        translation.add_folder(TEMPORARY, str(made["TMPDIR"]), gettempdir(), both_ways=False)
        for name, usual in _EMPTIED.items():
            translation.add_folder(HOME, str(made[name]), environ.get(name) or f"{homes[0]}/{usual}", both_ways=False)
        if with_home:
            made["HOME"] = scratch / "home"
            make_home(scratch / "empty" if self._as_in_ci else real_home, made["HOME"], self._state())
            for home in homes:
                translation.add_folder(HOME, str(made["HOME"]), home)
            for name in filter(environ.get, _FOLDERS_OF_STATE):
                made[name] = scratch / name
                copy_state(Path(environ[name]), made[name])
                translation.add_folder(HOME, str(made[name]), environ[name])
        return {name: str(folder) for name, folder in made.items()}

    def _given(self, harness: Harness, copy: Path, environ: Mapping[str, str]) -> tuple[bytes, bytes]:
        """Return the text that the harness is given: first its command, input, variables and code, then its files."""
        assert self._command and self._manifest.harness
        words = [*self._manifest.command, *self._command, *(environ[name] for name in environ if is_restorable(name))]
        direct = [*(word.encode(errors="replace") for word in words), self._source.blob(self._manifest.stdin)]
        recorded = self._manifest.harness.files
        for name in own_code(self._command, copy, harness.files):
            direct += (copy / name).read_bytes(), self._source.blob(recorded.get(name))
        paths = [*(copy / unescape_surrogates(name) for name in harness.files), *copy.glob(".env*")]
        small = (path for path in paths if path.is_file() and path.stat().st_size <= _MAX_GIVEN_BYTES)
        return b"\0".join(direct), b"\0".join(map(Path.read_bytes, small))

    def _map_the_machine(self, run: Execution, copy: Path, given: tuple[bytes, bytes]) -> None:
        playback = run.engine.playback
        playback.client_ids.given = b"\0".join(given)

        def is_meant(value: bytes) -> bool:
            bodies = (self._source.blob(blob) for step in playback.steps for blob in (step.input, step.output))
            return value in given[0] or any(value in body for body in bodies)

        for commit in self._recorded(COMMIT):
            checkout.rewind(copy, commit)
        for kind, value in of_the_machine(copy).items():
            for recorded in self._recorded(kind):
                run.translation.add_fact(kind, value, recorded, is_meant)

    def _take_from_today(self, engine: Engine, harness: Harness, today: Listing, copy: Path) -> Harness:
        """The harness's own code is what is under test. All else is as it was recorded."""
        assert self._command
        lend_ignored(self.folder, [*filter(is_in_ci, today.ignored)] if self._as_in_ci else today.ignored, copy)
        changed = {step.name.partition(" ")[2] for step in engine.playback.steps if step.kind == "file"}
        code = [name for name in own_code(self._command, self.folder, today.files) if name not in changed]
        for name in code:
            (place := place_in(copy, escape_surrogates(name))).unlink(missing_ok=True)
            shutil.copy(self.folder / name, place)
        harness = replace(
            harness, files=harness.files | {escape_surrogates(name): _keep(engine, copy / name) for name in code}
        )
        others = [name for name in harness.files if name in today.files and name not in changed and name not in code]
        if moved := [name for name in others if _keep(engine, self.folder / name, False) != harness.files[name]]:
            listed = ", ".join(moved[:5]) + (f" and {len(moved) - 5} more" if moved[5:] else "")
            engine.recorder.note(f"changed since the recording, and taken as recorded: {listed}")
            if any(map(SOURCE.fullmatch, moved)):  # The harness may run one in a way that no import shows.
                engine.recorder.append(Loosened(None, "source files as they were recorded"))
        return harness


def _confine(scratch: Path, port: int, watch: Watch | None, nests: bool) -> None:
    if nests:
        nesting.guard_files(scratch)
    writable = None if nests else [str(scratch), *sandbox.DEVICES]
    sandbox.confine_to_port(writable, port, watch.install if watch else None)


def _note_state(engine: Engine, since: float) -> None:
    for name in changed_state(Path.home(), since):
        engine.recorder.describe("housekeeping", STATE, f"~/{name}")


def _note_new_files(engine: Engine, home: Path, before: set[tuple[str, bool]]) -> None:
    for name, _ in sorted(before ^ users_entries(home)):
        engine.uncompared(f"a change to ~/{name}")


def _keep(engine: Engine, path: Path, stored: bool = True) -> str:
    content = path.read_bytes()
    engine.credentials.learn_from_file(str(path), content[:SMALL_FILE_BYTES], of_harness=True)
    content = engine.credentials.scrub(content)
    return engine.recorder.blob(content) if stored else blob_id(content)


def _is_piped() -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(mode := os.fstat(0).st_mode) or stat.S_ISREG(mode)
    return False
