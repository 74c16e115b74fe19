"""`Run`, a handle on one run in a store or a file, with the primitives that work on it, and the `Diff` of two.

Most imports here are inside methods, so that a command which only reads does not load the engine.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypedDict, Unpack

from msgspec import UNSET, structs

from tine.api import results
from tine.api.background import take_background
from tine.api.experiments import Experiment
from tine.api.results import Check, Coverage, Edit, Outcome, Receipt, Replay, RerunError
from tine.api.step import Step, numbered, total_cost
from tine.errors import InputError, IntegrityError, RefusedError, StoreError
from tine.history.background import with_fetched_usage
from tine.history.changes import Change
from tine.history.diff import Comparison, StepDiff
from tine.history.fork import Edits, fork
from tine.history.said import title_of
from tine.objects.codec import encode
from tine.objects.ids import short
from tine.objects.model import Identity, Manifest, Note, Source, Status, Usage, total_usage
from tine.providers.wire import decode_json
from tine.signing.verify import Verification, verify_runs
from tine.store.notes import add_note, notes_of
from tine.store.pack import write_pack
from tine.store.retention import PROMOTED
from tine.store.source import ObjectSource
from tine.store.store import Store, now
from tine.store.text_files import read_text

if TYPE_CHECKING:
    from tine.actions.approvals import Answer, Approval
    from tine.api.audit.account import Audit
    from tine.api.audit.actions import ActionsReplay, Escalation
    from tine.engine.plan import Debugging
    from tine.engine.session import Session
    from tine.runtime.program import Program
    from tine.runtime.replay import Attempt, Replayer
    from tine.signing.keys import PrivateKey
    from tine.signing.verification import Signature

File = str | os.PathLike[str]
Command = Sequence[File]
Keys = Iterable[File] | File

_DISCARD = -3  # This is subprocess.DEVNULL, without the import.


@dataclass(frozen=True)
class RunOptions:
    """What a handle passes on to the forks and reruns that are made from it."""

    moves_head: bool = True
    program: "Callable[[], Program] | None" = None  # It runs in place of the recorded command.
    binding: str = ""  # It tells that program apart from others.
    debugging: "Debugging | None" = None  # A replay stops where this says.


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of `Run.replay`."""

    volatile: Sequence[str]
    timeout: float | None
    trust: bool
    output: IO[Any] | None
    code: str | None


class RerunOptions(ReplayOptions, total=False):
    """The keyword arguments of `Run.rerun`."""

    allow_effects: Sequence[str]
    max_cost: float | None
    stubs: Mapping[str, Any] | None
    read_only: Sequence[str]
    name: str | None


class Run:
    """One run of an agent, in a store or in a `.tine` file. `Repo.get` and `Repo.record` return one.

    `id` names the stored run, and `root` is the hash of what it did. `status`, `created`, `app` and `manifest` say how
    and when it was recorded, and `session`, `user` and `tags` whose it is. A fork or a rerun has a `parent` and the
    step that it was `forked_at`. `rerun_of` is the fork that a rerun executed, and `resumed` marks the result of a
    resume. Its forks and reruns are written to the store at `store_path`.
    """

    def __init__(self, store: Store, objects: ObjectSource, id_: str, options: RunOptions | None = None) -> None:
        self._record = record = objects.run(id_)
        self._store, self._objects = store, objects.readable(id_, record)
        self._options = options or RunOptions()
        self._attempt: Attempt | None = None
        lineage = record.lineage
        self.id = id_
        self.store_path: Path = store.path
        self.status: Status = record.status
        self.root: str | None = record.root
        self.app: str | None = record.app
        identity = record.identity or Identity()
        self.session: str | None = identity.session
        self.user: str | None = identity.user
        self.tags: dict[str, str] = identity.tags
        self.manifest: Manifest = record.manifest
        self.created = datetime.fromtimestamp(record.created / 1e6, UTC)
        self.parent: str | None = lineage.parent if lineage else None
        self.forked_at: int | None = lineage.at if lineage else None
        self.rerun_of: str | None = lineage.via if lineage else None
        self.resumed = bool(lineage and lineage.resumed)

    def __repr__(self) -> str:
        return f"<Run {short(self.id)} {self.status}, {len(self)} steps>"

    def __len__(self) -> int:
        return len(self._record.steps)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    # What the run holds

    @cached_property
    def steps(self) -> list[Step]:
        """All of its steps, in order."""
        return [self.step(n) for n in range(1, len(self) + 1)]

    @property
    def step_ids(self) -> list[str]:
        """The ids of its steps, in order. No step is read for this."""
        return list(self._record.steps)

    def step(self, n: int) -> Step:
        """Return step `n`, counting from 1."""
        if not 1 <= n <= len(self):
            hint = f"choose from 1 to {len(self)}" if len(self) else "`tine show` says why it has none"
            raise InputError(f"run {short(self.id)} has no step {n}", hint)
        id_, lineage = self._record.steps[n - 1], self._record.lineage
        kept_from = None
        if lineage and n < lineage.at:
            kept_from = Source(lineage.parent, lineage.kept[n - 1] if lineage.kept else n)
        record = with_fetched_usage(self._objects, self._objects.step(id_), self._record.steps, n)
        return numbered(self._objects, n, id_, record, kept_from)

    @property
    def usage(self) -> Usage:
        """The tokens of all its model steps."""
        return total_usage([step._record for step in self.steps])

    @property
    def cost(self) -> float | None:
        """The US dollars for all its steps, whichever run paid for them, or None if any price is unknown."""
        return total_cost(self.steps)

    @cached_property
    def coverage(self) -> Coverage:
        """What was captured, and what was not."""
        return results.read_coverage(self._objects, self._record, self.steps)

    @cached_property
    def outcome(self) -> Outcome:
        """How the program ended."""
        return results.read_outcome(self._objects, self._record)

    @cached_property
    def title(self) -> str:
        """What the user said last before its first model call, or else its request or its arguments, or nothing."""
        return title_of(self._objects, self._objects.run(self._record.base) if self._record.base else self._record)

    @cached_property
    def arguments(self) -> Any:
        """What its entry was called with, by name, or its request. Any other run has None."""
        return decode_json(self._objects.text(self.manifest.arguments)) if self.manifest.arguments else None

    @property
    def result(self) -> Any:
        """What its entry returned, or its response. Any other run has None."""
        return self.outcome.result

    @property
    def edits(self) -> list[Edit]:
        """The edits that it was forked with, including those of earlier forks."""
        return results.read_edits(self._objects, self._record)

    @cached_property
    def receipt(self) -> Receipt | None:
        """Where the answers of a rerun or a resume came from. Any other run has None."""
        if not self.forked_at or self.status == "forked":
            return None
        receipt, attempt = Receipt(self.steps, kept=self.forked_at - 1), self._attempt
        if attempt is None:
            return receipt
        return replace(receipt, enforcement=attempt.enforcement, notes=attempt.notes, afresh=attempt.afresh)

    @property
    def background(self) -> list[str]:
        """What it carries of all that its process had seen before it. It gets that when it is packed or pushed."""
        if not self.manifest.warm:
            return []
        from tine.engine.background import listed

        return listed(self._objects, self.id)

    @property
    def experiments(self) -> list[Experiment]:
        """The experiments in its store that tried it or made it, newest first."""
        try:
            return [Experiment(self._store, id_) for id_ in reversed(self._store.experiments_on(self.id))]
        except (InputError, IntegrityError, StoreError):
            if self._objects.plain is self._store:
                raise
            return []  # A file can be read, whatever is wrong with the store beside it.

    @property
    def trusted(self) -> bool:
        """Whether it was made or trusted in this store, so that its command runs without consent."""
        return self._store.is_trusted(self.id)

    @property
    def labels(self) -> dict[str, Any]:
        """The latest value that `label` gave to each key."""
        return {key: value for note in notes_of(self._objects, self.id, "label") for key, value in note.body.items()}

    def label(self, /, **labels: Any) -> None:
        """Attach labels to the run, in its store or its file."""
        self._add_note(Note(self.id, "label", now(), _as_json(labels)))

    def changed(self) -> list[str]:
        """List the source files, the files that it read and the variables that are no longer as it recorded them."""
        from tine.runtime import environment

        folder = environment.working_folder(self.manifest, self.store_path.parent)
        steps = self.steps if self.manifest.harness else ()
        files = (step.name.partition(" ")[2] for step in steps if step.kind == "file")
        return environment.changed_files(self.manifest, folder, files) + environment.changed_variables(self.manifest)

    def save(self, path: File, *, promote: bool = False) -> None:
        """Write the run to a `.tine` file. With `promote`, gc also spares its copy in the store from now on."""
        self._take_background()
        write_pack([(self._objects, self.id)], Path(path))
        if promote and self._store.has_run(self.id):
            self._store.write(lambda batch: batch.point([PROMOTED + short(self.id)], self.id, f"promoted to {path}"))

    def _take_background(self) -> None:
        if self.manifest.warm and self._objects is self._store and self.trusted:
            if self._record.base:
                return self.related(self._record.base)._take_background()
            take_background(self._store, self.id, self._replayer)

    # Other handles

    @property
    def binding(self) -> str:
        """A description of the agent that `Agent.bind` gave it. It is empty if a replay launches the command."""
        return self._options.binding

    def detached(self) -> "Run":
        """Return a handle on the same run whose forks and reruns, and theirs, leave HEAD where it is."""
        return Run(self._store, self._objects, self.id, replace(self._options, moves_head=False))

    def related(self, id_: str) -> "Run":
        """Return a fork's parent or any run of the store by its whole id, bound and detached as this handle is."""
        return Run(self._store, self._objects if id_ == self._record.base else self._store, id_, self._options)

    def remember(self, key: str) -> None:
        """File this run under a key in its store, as the result of work that should not be paid for twice."""
        self._store.write(lambda batch: batch.remember(key, self.id))

    def recall(self, key: str) -> "Run | None":
        """Return the run that `remember` filed under the key in this run's store, unless gc has removed it."""
        id_ = self._store.remembered(key)
        return self.related(id_) if id_ else None

    # Running it again

    def fork(
        self,
        at: int,
        *,
        result: Any = UNSET,
        tool_results: Mapping[str, Any] | None = None,
        model: str | None = None,
        system: str | None = None,
        prompt: str | None = None,
        fields: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> "Run":
        """Return a fork that keeps steps 1 to `at` - 1, with each edit in force from step `at` on. Nothing runs."""
        return self._fork(at, Edits(result, tool_results or {}, model, system, prompt, fields or {}), name)

    def _fork(self, at: int, edits: Edits, name: str | None = None) -> "Run":
        return self.related(fork(self._store, self._objects, self.id, at, edits, name, self._options.moves_head))

    def replay(
        self,
        command: Command | None = None,
        *,
        volatile: Sequence[str] = (),
        timeout: float | None = None,
        trust: bool = False,
        output: IO[Any] | None = None,
        code: str | None = None,
    ) -> Replay:
        """Run the program against the record, offline. What it prints goes to `output`, a real file, or nowhere.

        `code` is "recorded" or a git revision. That code then runs in a scratch folder, in place of the working tree's.
        """
        from tine.engine.plan import Plan

        plan = Plan("replay", str(self.store_path), volatile=patterns(volatile), timeout=timeout)
        plan = structs.replace(plan, debugging=self._options.debugging)
        return self._replayed(self._replayer(command, trust, code=code).replay(plan, output or _DISCARD))

    async def areplay(self, command: Command | None = None, **options: Unpack[ReplayOptions]) -> Replay:
        """Replay without blocking the event loop. Cancelling the task ends the program."""
        from tine.runtime.cancellation import cancellable

        return await cancellable(lambda: self.replay(command, **options))

    def check(self, command: Command | None = None, *, volatile: Sequence[str] = (), trust: bool = False) -> Check:
        """Replay as CI would: in a copy of the project, with another home folder and no keys.

        A harness needs its `command`, as in `replay`.
        """
        from tine.engine.plan import Plan
        from tine.runtime.check import elsewhere, proposed_settings
        from tine.runtime.replay import Replayer

        self._check_hooks(trust)
        plan = Plan("replay", str(self.store_path), volatile=patterns(volatile))
        if self.manifest.imported:
            replay = self.replay(command, volatile=volatile, trust=trust)
        elif self.manifest.harness:
            replay = self._replayed(self._replayer(command, trust, as_in_ci=True).replay(plan, _DISCARD))
        elif command is not None:
            raise InputError("a Python program is checked with its recorded command", "leave out the command")
        else:
            with elsewhere(self._objects, self.manifest, self.store_path.parent, trust or self.trusted) as program:
                replayer = Replayer(self._store, self._objects, self.id, program, move_head=False)
                replay = self._replayed(replayer.replay(plan, _DISCARD))
        return Check(replay, proposed_settings(self._record, replay.divergence))

    def _under(self, debugging: "Debugging") -> "Run":
        return Run(self._store, self._objects, self.id, replace(self._options, debugging=debugging))

    def _replayed(self, attempt: "Attempt") -> Replay:
        steps = []
        for n, entry in enumerate(attempt.entries, 1):
            kept_from = Source(self._record.base or self.id, entry.kept) if entry.kept else None
            steps.append(numbered(self._objects, entry.kept or n, entry.id, entry.step, kept_from))
        return Replay(
            verdict=attempt.verdict,
            root=attempt.root,
            steps=steps,
            divergence=attempt.divergence,
            refusal=attempt.refusal,
            enforcement=attempt.enforcement,
            notes=attempt.notes,
            run=self.id,
            code=attempt.code,
            findings=attempt.findings,
            commit=attempt.commit or None,
            afresh=attempt.afresh,
        )

    def rerun(
        self,
        command: Command | None = None,
        *,
        allow_effects: Sequence[str] = (),
        max_cost: float | None = None,
        stubs: Mapping[str, Any] | None = None,
        simulate_tools: str | None = None,
        read_only: Sequence[str] = (),
        volatile: Sequence[str] = (),
        timeout: float | None = None,
        name: str | None = None,
        trust: bool = False,
        output: IO[Any] | None = None,
        code: str | None = None,
    ) -> "Run":
        """Return a new run that is served up to the fork point or the first difference, and is live after it.

        Only the effects that match `allow_effects` are performed. The model `simulate_tools` answers those that have
        no stub and no recorded answer of their own. A rerun that stops early raises `RerunError`. `code` is as in
        `replay`.
        """
        from tine.engine.plan import Plan

        check_budget(max_cost)
        plan = Plan(
            "rerun",
            str(self.store_path),
            read_only=patterns(read_only),
            allow_effects=patterns(allow_effects),
            stubs=_as_json(dict(stubs or {})),
            simulator=simulate_tools,
            max_cost=max_cost,
            volatile=patterns(volatile),
            timeout=timeout,
        )
        attempt = self._replayer(command, trust, code=code).rerun(plan, name, output or _DISCARD)
        run = self._saved_by(attempt)
        if attempt.refusal:
            raise RerunError(attempt.refusal.message, attempt.refusal.hint, run=run)
        if found := attempt.divergence:
            hint = found.hint or f"fork at step {found.step} or earlier"
            raise RerunError(f"the rerun stopped at step {found.step}: {found.reason}", hint, found, run)
        assert run
        return run

    async def arerun(self, command: Command | None = None, **options: Unpack[RerunOptions]) -> "Run":
        """Rerun without blocking the event loop. Cancelling the task ends the program, and keeps what was paid for."""
        from tine.runtime.cancellation import cancellable

        return await cancellable(lambda: self.rerun(command, **options))

    def resume(
        self,
        *,
        retry: Sequence[int] = (),
        results: Mapping[int, Any] | None = None,
        name: str | None = None,
        trust: bool = False,
        output: IO[Any] | None = None,
    ) -> "Run":
        """Continue an interrupted or paused run for real. Each effect in doubt must be in `retry` or in `results`."""
        from tine.engine.plan import Plan
        from tine.runtime.resume import FORK_INSTEAD

        given = {n: _as_json(value) for n, value in (results or {}).items()}
        plan = Plan("resume", str(self.store_path), retry=list(retry), results=given)
        attempt = self._replayer(None, trust).resume(plan, name, output)
        if found := attempt.divergence:
            differences = "".join(f"; {change.path}: {change}" for change in found.diff[:3])
            raise RefusedError(f"the resume stopped at step {found.step}: {found.reason}{differences}", FORK_INSTEAD)
        if attempt.refusal:
            raise attempt.refusal
        run = self._saved_by(attempt)
        assert run
        return run

    def _saved_by(self, attempt: "Attempt") -> "Run | None":
        if not attempt.run:
            return None
        run = self.related(attempt.run)
        run._attempt = attempt
        return run

    def _replayer(
        self, command: Command | None = None, trust: bool = False, as_in_ci: bool = False, code: str | None = None
    ) -> "Replayer":
        from tine.runtime.program import PythonProgram
        from tine.runtime.replay import Replayer

        self._check_hooks(trust)
        given = None if command is None else words(command)
        if code is not None and (self.manifest.imported or self.manifest.harness):
            kind = "an import" if self.manifest.imported else "of a harness"
            raise InputError(f"run {short(self.id)} is {kind}, and --code is for Python programs", "leave out --code")
        if self.manifest.imported:
            from tine.runtime.imported import ImportReplayer

            return ImportReplayer(self._store, self._objects, self.id, given, self._options.moves_head)
        program: Program
        if code is not None:
            from tine.runtime.code.program import EarlierProgram

            base, project = self._objects.run(self._record.base or self.id), self.store_path.parent
            program = EarlierProgram(self._objects, base, project, given, trust or self.trusted, code)
        elif self._options.program and given is None:
            program = self._options.program()
        elif self.manifest.harness:
            from tine.runtime.harness.program import HarnessProgram

            program = HarnessProgram(self._objects, self.manifest, given, as_in_ci)
        else:
            program = PythonProgram(self._objects, self.manifest, self.store_path.parent, given, trust or self.trusted)
        return Replayer(self._store, self._objects, self.id, program, self._options.moves_head)

    def _check_hooks(self, trust: bool) -> None:
        """Refuse to call a redaction hook that an untrusted run names. Giving a command is no consent to that."""
        manifest = self._objects.run(self._record.base).manifest if self._record.base else self.manifest
        hooks = [rule for rule in manifest.redact if rule.startswith("hook:")]
        if hooks and not (trust or self.trusted):
            message = f"run {short(self.id)} was not recorded here, and would call {', '.join(hooks)} to redact"
            raise RefusedError(message, "pass --trust to allow that")

    # The run as evidence

    def verify(self, keys: Keys = ()) -> Verification:
        """Check every byte and signature. If `keys` names files of public keys, one of them must have signed."""
        return verify_runs(self._objects, [self.id], key_ids(keys))

    def sign(self, key: "PrivateKey | File", *, envelope: File | None = None) -> "Signature":
        """Add a signature to the run, in its store or its file. All of its signatures are written to `envelope`."""
        from tine.signing import documents, keys, signatures

        private = keys.private_key(key)
        self._check_intact()
        if envelope:
            documents.check_writable(Path(envelope))
        note = signatures.signed_note(self._objects, self.id, signatures.run_statement(self._objects, self.id), private)
        self._add_note(note)
        if envelope and (joint := signatures.joint_envelope(self._objects, self.id)):
            documents.write_document(joint, Path(envelope))
        return signatures.check_note(self._objects, encode(note), [private.id])[0]

    def attest(self, replay: Replay, key: "PrivateKey | File", path: File) -> "Signature":
        """Write a signed statement that an exact replay reproduced the root. A run in a store keeps it as a note."""
        from tine.runtime.code.checkout import is_installed_script
        from tine.runtime.code.versions import commit_of
        from tine.runtime.environment import working_folder
        from tine.signing import documents, keys, signatures

        if replay.verdict != "exact" or replay.root is None or replay.run != self.id:
            raise RefusedError(f"this is no exact replay of run {short(self.id)}", "only that can be attested")
        private = keys.private_key(key)
        folder = working_folder(self.manifest, self.store_path.parent)
        ran = {name: hash_ for name, hash_ in replay.code.items() if not is_installed_script(name)}
        origin = commit_of(ran, folder, replay.commit or "HEAD")
        statement = signatures.replay_statement(
            self._objects, self.id, replay.root, len(replay.steps), replay.code, replay.enforcement or "", origin
        )
        note = signatures.signed_note(self._objects, self.id, statement, private)
        documents.write_document(signatures.envelope_of(note), Path(path))
        if self._objects is self._store:
            self._add_note(note)
        return signatures.check_note(self._objects, encode(note), [private.id])[0]

    def prove(self, step: int, path: File) -> Verification:
        """Write one step with its inclusion proof and the run's signatures, and return what a reader will see."""
        from tine.signing import documents, proofs

        if self.step(step).erased:
            raise RefusedError(f"step {step} is erased, so there is nothing to disclose", "prove another step")
        self._check_intact()
        documents.write_document(proofs.prove(self._objects, self.id, step), Path(path))
        return documents.verify_document(Path(path), ())

    def audit(self, step: int | str | None = None, *, keys: Keys = ()) -> "Audit":
        """Return an account of the run, or of one step, by number or id, and its action. Nothing runs."""
        from tine.api.audit.account import audit, is_step_id

        verification, focus = self.verify(keys), None
        if step is not None:
            if isinstance(step, str) and is_step_id(step):
                found = [n for n, id_ in enumerate(self.step_ids, 1) if id_.startswith(step)]
            else:
                found = [self.step(int(step)).n] if str(step).isdecimal() else []
            if len(found) != 1:
                hint = "give its number, or 8 digits of its id"
                raise InputError(f"run {short(self.id)} has no one step {step!r}", hint)
            [focus] = found
        return audit(self._objects, self.id, self.steps, focus=focus, verification=verification)

    def replay_actions(
        self,
        policy: File | None = None,
        *,
        policy_text: str | None = None,
        code: bool = True,
        trust: bool = False,
        output: IO[Any] | None = None,
        timeout: float | None = None,
    ) -> "ActionsReplay":
        """Decide each governed action again, and with `code` run its handler to derive its events and state.

        With another policy, this shows which decisions it would change. `timeout` is in seconds, for all decisions.
        """
        from tine.actions.policy import Policy
        from tine.api.audit.actions import GovernedRun

        text = policy_text if policy is None else read_text(Path(policy))
        other = None if text is None else Policy(text, os.fspath(policy or "the policy"))
        governed = GovernedRun(self._objects, self.id)
        result = governed.decide_again(other, timeout)
        if other or result.refusal:
            return result
        if code and (trust or self.trusted):
            return governed.derive_again(result, self._store, output or _DISCARD)
        why = "the run was not recorded here, and --trust lets its code run" if code else "no code was to be run"
        return replace(result, notes=[f"only the decisions were checked: {why}"])

    def escalation(self, step: int | None = None) -> "Escalation":
        """Return the action for which a paused run awaits approval. `step` chooses one if several wait."""
        from tine.api.audit.actions import GovernedRun

        return GovernedRun(self._objects, self.id).escalation(step)

    def approve(self, approval: "Approval", step: int | None = None) -> "Answer":
        """Answer the escalation at which the run paused, so that `resume` can go on."""
        from tine.api.audit.actions import GovernedRun

        answer, note = GovernedRun(self._objects, self.id).answer(approval, step)
        self._add_note(note)
        return answer

    def _add_note(self, note: Note) -> None:
        self._objects = add_note(self._objects, note)

    def _check_intact(self) -> None:
        if problems := self.verify().problems:
            raise IntegrityError(problems[0])


class Diff:
    """How run `b` differs from run `a`. No body is read for `same`, `shared` or `first_difference`."""

    def __init__(self, a: Run, b: Run) -> None:
        self.a, self.b = a, b
        self._comparison = Comparison((a._objects, a._record), (b._objects, b._record))
        self.same: bool = self._comparison.same
        self.shared: int = self._comparison.shared
        self.first_difference: int | None = self._comparison.first_difference

    def __repr__(self) -> str:
        return f"<Diff same={self.same} first_difference={self.first_difference}>"

    @property
    def steps(self) -> list[StepDiff]:
        """The steps after the shared ones, aligned, with their changes."""
        return self._comparison.steps

    @property
    def outcome(self) -> list[Change]:
        """The changes in how the runs ended."""
        return self._comparison.outcome

    def walk(self) -> Iterator[StepDiff]:
        """Yield what `steps` holds, and read each step's bodies only when it is reached."""
        return self._comparison.walk()


def diff(a: Run, b: Run) -> Diff:
    """Compare two runs."""
    return Diff(a, b)


def in_process(run: Run, body: "Callable[[Session], None]", *, enforcement: str, binding: str = "") -> Run:
    """Return a handle whose replays, reruns and resumes call `body` in this process, and launch no command.

    `enforcement` is what they report as their confinement. `binding` becomes `Run.binding`, and must change with
    whatever changes the behaviour of `body`, because experiments reuse trials by it.
    """
    from tine.runtime.in_process import InProcessProgram

    program = partial(InProcessProgram, run._store, body, enforcement)
    return Run(run._store, run._objects, run.id, replace(run._options, program=program, binding=binding))


def check_budget(dollars: float | None) -> None:
    if dollars is not None and not (math.isfinite(dollars) and dollars >= 0):
        raise InputError(f"{dollars} is no budget", "give US dollars, such as 0.50")


def words(command: Command) -> list[str]:
    if isinstance(command, str):
        raise InputError("a command is a list of words", 'write ["python", "agent.py"]')
    return [os.fspath(word) for word in command]


def patterns(given: Sequence[str]) -> list[str]:
    """Treat one string as one pattern. Taken letter by letter, its `*` would match everything."""
    return [given] if isinstance(given, str) else list(given)


def key_ids(keys: Keys) -> list[str]:
    if keys == ():
        return []
    from tine.signing.keys import public_keys

    return public_keys(keys)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
